"""Attention over ragged cells. Every page is scored by its owner's queries alone, and one softmax joins the pages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .architecture import AttentionLayer
from .flash import read_pages
from .pages import HIDDEN, Pages

STEP_TOKENS = 96
WIDENED_TOKENS = 8


@dataclass(frozen=True)
class PageQueries:
    """Who reads a layer's pages in one pass.

    Attributes:
        readers: (..., readers), for each page the queries that read it, as token × kv heads + head. One past the last
            query pads.
        bias: (..., 1 or readers × group, cells), added to their logits.
        lengths: the pages' own, where flash attention is to read them: `bias` then hides only their padding.
    """

    pages: Pages
    readers: Tensor
    bias: Tensor
    lengths: Tensor | None = None


def attend(query: Tensor, layer: AttentionLayer, row_tokens: PageQueries, shared: Sequence[PageQueries]) -> Tensor:
    """What each of (tokens, heads, head size) queries reads from its row's own tokens and from `shared` pages."""
    queries = F.pad(query.reshape(-1, layer.group, query.shape[2]), (0, 0, 0, 0, 0, 1))  # (.., group, size)
    if not (shared or layer.cap or layer.sinks is not None):
        outputs = _fused(queries, layer.scale, row_tokens)
    elif torch.is_autocast_enabled(query.device.type):
        with torch.autocast(query.device.type, enabled=False):
            outputs = _joined(queries, layer, [row_tokens, *shared])
    else:
        outputs = _joined(queries, layer, [row_tokens, *shared])
    return outputs[:-1].to(query.dtype).view(query.shape)


def _joined(queries: Tensor, layer: AttentionLayer, sources: list[PageQueries]) -> Tensor:
    """Each page's softmax, unnormalised, then their sum by query at a common peak. Logits are float32 throughout."""
    scale, cap = layer.scale, layer.cap
    count, group, size = queries.shape
    partials = []
    for source in sources:
        rows, keys, values = _gather(queries, source), source.pages.keys, source.pages.values
        if source.lengths is not None:
            read, peak = read_pages(rows, keys, values, source.lengths, scale)
            total = torch.ones_like(peak)  # with the log-sum-exp for its peak, a page's weights add up to 1
        else:
            logits = _logits(rows, keys)
            logits = torch.add(source.bias, (logits * (scale / cap)).tanh() if cap else logits, alpha=cap or scale)
            peak = logits.detach().amax(dim=-1, keepdim=True)
            weights = logits.sub_(peak).exp_()
            total = weights.sum(dim=-1, keepdim=True)
            # In 16 bits a sum could overflow, and a mean cannot.
            is_wide = values.dtype is torch.float32
            read = weights @ values if is_wide else ((weights / total).to(values) @ values) * total
        partials.append((torch.cat([read, total], dim=-1).view(-1, group, size + 1), peak.view(-1, group, 1)))
    sums, peaks = map(torch.cat, zip(*partials, strict=True))
    readers = torch.cat([source.readers.flatten() for source in sources])
    common = peaks.new_full((count, group, 1), HIDDEN)
    if layer.sinks is not None:
        sinks = layer.sinks.float().view(-1, group, 1).repeat(count // layer.kv_heads + 1, 1, 1)[:count]
        common.copy_(sinks)
    common.scatter_reduce_(0, readers.view(-1, 1, 1).expand_as(peaks), peaks, "amax")
    sums = sums * (peaks - common.index_select(0, readers)).exp_()
    read, total = sums.new_zeros(count, group, size + 1).index_add_(0, readers, sums).split_with_sizes([size, 1], -1)
    if layer.sinks is not None:
        total = total + (sinks - common).exp()
    return read / total.clamp(min=1)  # only the padding's can be less


def _logits(queries: Tensor, keys: Tensor) -> Tensor:
    """Large key biases, such as Qwen2's, take a product past float16, and drown it in bfloat16."""
    if keys.is_cuda and keys.dtype is not torch.float32 and not torch.is_grad_enabled():
        flat = torch.bmm(queries.flatten(0, -3), keys.flatten(0, -3).mT, out_dtype=torch.float32)
        return flat.unflatten(0, keys.shape[:-2])
    return queries.float() @ keys.float().mT


def _fused(queries: Tensor, scale: float, source: PageQueries) -> Tensor:
    """Where a head has one page there is nothing to join, and PyTorch's kernel serves. It scores in float32 too."""
    # In 16 bits, a CPU's kernel is compiled anew for each shape, and is then no quicker.
    queries = queries.float() if queries.is_cpu and source.readers.shape[-1] >= WIDENED_TOKENS else queries
    rows, keys, values = _gather(queries, source), source.pages.keys.to(queries), source.pages.values.to(queries)
    bias = (
        source.bias.clamp(min=torch.finfo(rows.dtype).min).to(rows.dtype)
        if rows.dtype != source.bias.dtype
        else source.bias
    )
    group, width = queries.shape[1], source.readers.shape[-1]
    past = keys.shape[2] - width
    # On a CPU the kernel computes what the mask hides. Steps of queries spare most of that triangle.
    steps = -(-width // max(STEP_TOKENS, past // 2)) if rows.is_cpu else 1
    outputs = []
    for step in range(steps):
        first, last = width * step // steps, width * (step + 1) // steps
        asking, seen = slice(first * group, last * group), slice(past + last)
        outputs.append(
            F.scaled_dot_product_attention(
                rows[:, :, asking], keys[:, :, seen], values[:, :, seen], bias[:, :, asking, seen], scale=scale
            )
        )
    read = torch.cat(outputs, dim=2).reshape(-1, *queries.shape[1:])
    return read.new_empty(queries.shape).index_copy_(0, source.readers.flatten(), read)


def _gather(queries: Tensor, source: PageQueries) -> Tensor:
    """(..., readers × group, head size): a group's heads are folded into the length, so that no key is repeated."""
    *pages, readers = source.readers.shape
    return queries.index_select(0, source.readers.flatten()).view(*pages, readers * queries.shape[1], queries.shape[2])
