"""Attention over ragged cells. Every page is scored by its owner's queries alone, and one softmax joins the pages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .pages import HIDDEN, Pages

STEP_TOKENS = 96


@dataclass(frozen=True)
class Reading:
    """Who reads a layer's pages in one pass.

    Attributes:
        readers: (..., readers), for each page the queries that read it, as token × kv heads + head. One past the last
            query pads.
        bias: (..., 1 or readers × group, cells), added to their logits.
    """

    pages: Pages
    readers: Tensor
    bias: Tensor


def attend(query: Tensor, scale: float, own: Reading, shared: Sequence[Reading], cap: float | None = None) -> Tensor:
    """What each of (tokens, heads, head size) queries reads from its row's `own` tokens and from `shared` pages."""
    kv_heads = own.pages.keys.shape[1]
    queries = F.pad(query.reshape(len(query) * kv_heads, -1, query.shape[-1]), (0, 0, 0, 0, 0, 1))  # (.., group, size)
    outputs = _joined(queries, scale, cap, [own, *shared]) if shared or cap else _fused(queries, scale, own)
    return outputs[:-1].to(query.dtype).reshape(len(query), -1)


def _joined(queries: Tensor, scale: float, cap: float | None, readings: list[Reading]) -> Tensor:
    """Each page's softmax, unnormalised, then their sum by query at a common peak. Logits are float32 throughout."""
    group, size = queries.shape[1:]
    sums, totals, peaks = [], [], []
    with torch.autocast(queries.device.type, enabled=False):
        for reading in readings:
            keys, values = reading.pages.keys, reading.pages.values
            logits = _logits(_gather(queries, reading), keys)
            logits = torch.add(reading.bias, (logits * (scale / cap)).tanh() if cap else logits, alpha=cap or scale)
            peak = logits.detach().amax(dim=-1, keepdim=True)
            weights = logits.sub_(peak).exp_()
            total = weights.sum(dim=-1, keepdim=True)
            if values.dtype is torch.float32:
                read = weights @ values
            else:  # a mean cannot overflow, as a sum can
                read = ((weights / total).to(values.dtype) @ values) * total
            sums.append(read.view(-1, group, size))
            totals.append(total.view(-1, group, 1))
            peaks.append(peak.view(-1, group, 1))
        readers, peak = torch.cat([reading.readers.flatten() for reading in readings]), torch.cat(peaks)
        common = peak.new_full((len(queries), group, 1), HIDDEN)
        common.scatter_reduce_(0, readers[:, None, None].expand_as(peak), peak, "amax")
        shares = (peak - common.index_select(0, readers)).exp_()
        total = torch.zeros_like(common).index_add_(0, readers, shares * torch.cat(totals))
        shares = shares / total.index_select(0, readers)
        return shares.new_zeros(queries.shape).index_add_(0, readers, shares * torch.cat(sums))


def _logits(queries: Tensor, keys: Tensor) -> Tensor:
    """Large key biases, such as Qwen2's, take a product past float16, and drown it in bfloat16."""
    if keys.is_cuda and keys.dtype is not torch.float32 and not torch.is_grad_enabled():
        flat = torch.bmm(queries.flatten(0, -3), keys.flatten(0, -3).mT, out_dtype=torch.float32)
        return flat.unflatten(0, keys.shape[:-2])
    return queries.float() @ keys.float().mT


def _fused(queries: Tensor, scale: float, own: Reading) -> Tensor:
    """Where a head has one page there is nothing to join, and PyTorch's kernel serves. It scores in float32 too."""
    rows, keys, values = _gather(queries, own), own.pages.keys.to(queries), own.pages.values.to(queries)
    bias = own.bias.clamp(min=torch.finfo(rows.dtype).min).to(rows.dtype) if rows.dtype != own.bias.dtype else own.bias
    group, width = queries.shape[1], own.readers.shape[-1]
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
    return read.new_empty(queries.shape).index_copy_(0, own.readers.flatten(), read)


def _gather(queries: Tensor, reading: Reading) -> Tensor:
    """(..., readers × group, head size): a group's heads are folded into the length, so that no key is repeated."""
    *pages, readers = reading.readers.shape
    return queries.index_select(0, reading.readers.flatten()).view(*pages, readers * queries.shape[1], queries.shape[2])
