"""The table of matrices, and the two things done with it: following a path, and scoring every way forward.

Row i of the table is an affine map, stored as (r + 1, d): [y, 1] @ row. Own edges come first, then one row a node.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad
from torch.utils.checkpoint import checkpoint
from transformers import initialization as init

from .backend import kernels_for
from .links import Links

STEPS_PER_GATHER = 256


def chunk_size(tensor: Tensor, numbers_per_item: int) -> int:
    """How many items to work on at once: what stays in a CPU's cache, or keeps an accelerator busy."""
    return max(1, (2**19 if tensor.is_cpu else 2**26) // numbers_per_item)


class EdgeTable(nn.Module):
    """`scale` is 1, except in a file whose `weight` is stored in 8 bits."""

    scale: Tensor

    def __init__(self, rows: int, rank: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, rank + 1, width))
        self.register_buffer("scale", torch.empty(rows, 1, 1))

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        init.ones_(self.scale)

    def forward(self, dtype: torch.dtype) -> Tensor:
        """The table. Reading it through a call lets PEFT's `target_parameters` add its update."""
        return self.weight.to(dtype)

    @torch.no_grad()
    def quantized(self) -> dict[str, Tensor]:
        """A few rows at a time, as the table of a converted model takes gigabytes."""
        codes, scale = torch.empty_like(self.weight, dtype=torch.int8), torch.empty_like(self.scale, dtype=torch.float)
        size = chunk_size(self.weight, self.weight.shape[1:].numel())
        for rows, row_codes, row_scale in zip(*(part.split(size) for part in (self.weight, codes, scale)), strict=True):
            row_scale.copy_(rows.abs().amax((1, 2), keepdim=True)).div_(127).clamp_(min=1e-12)
            row_codes.copy_((rows / row_scale).round())
        return {"weight": codes, "scale": scale}

    @torch.no_grad()
    def absorb_scale(self) -> None:
        self.weight.mul_(self.scale)
        self.scale.fill_(1)


def gather(table: Tensor, rows: Tensor) -> Tensor:
    """The sum of the rows named along the last axis, where -1 names none: (..., R) -> (..., r + 1, d)."""
    if len(table) == 0:
        return table.new_zeros(*rows.shape[:-1], *table.shape[1:])
    flat = rows.flatten(0, -2)
    summed = nn.functional.embedding_bag(
        flat.clamp(min=0), table.flatten(1), mode="sum", per_sample_weights=(flat >= 0).to(table.dtype)
    )
    return summed.view(*rows.shape[:-1], *table.shape[1:])


def affine(matrices: Tensor, signals: Tensor) -> Tensor:
    return torch.baddbmm(matrices[:, -1:], signals[:, None], matrices[:, :-1])[:, 0]


class FrozenProduct(torch.autograd.Function):
    """`affine(gather(table, rows), signals)` for a table that takes no gradient, without keeping the matrices."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, signals: Tensor) -> Tensor:
        ctx.save_for_backward(table, rows)
        if kernels := kernels_for(table):
            return kernels.product(table, rows, signals)
        size = chunk_size(table, table.shape[1:].numel())
        return torch.cat(
            [affine(gather(table, r), z) for r, z in zip(rows.split(size), signals.split(size), strict=True)]
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        table, rows = ctx.saved_tensors
        if kernels := kernels_for(table):
            return None, None, kernels.transposed_product(table, rows, gradients[0])
        size = chunk_size(table, table.shape[1:].numel())
        parts = zip(rows.split(size), gradients[0].split(size), strict=True)
        return None, None, torch.cat([(gather(table, r)[:, :-1] * g[:, None]).sum(2) for r, g in parts])


def is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def product(table: Tensor, rows: Tensor, signals: Tensor) -> Tensor:
    """Σ_r [y, 1] @ table[rows[:, r]]: (N, R), (N, rank) -> (N, d)."""
    if is_trained(table):
        return affine(gather(table, rows), signals)
    if not is_trained(signals) and (kernels := kernels_for(table)):
        return kernels.product(table, rows, signals)
    return FrozenProduct.apply(table, rows, signals)


def path_maps(table: Tensor, rows: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Each step's map from signal to drive, for rows of shape (B, T, R)."""
    if is_trained(table):
        # Every gather costs a dense gradient of the whole table, so there is one for many steps.
        for block in rows.split(STEPS_PER_GATHER, dim=1):
            yield from (partial(affine, matrices) for matrices in gather(table, block).unbind(1))
    else:
        yield from (partial(product, table, step) for step in rows.unbind(1))


def strength(drive: Tensor) -> Tensor:
    """‖GeLU(drive)‖ over the last axis."""
    return torch.linalg.vector_norm(gelu(drive), dim=-1)


def _shared_strengths(drives: Tensor, target_bias: Tensor) -> Tensor:
    return strength(drives[:, None] + target_bias)


def all_strengths(
    table: Tensor, edges: Links, target_bias: Tensor, sources: Tensor, signals: Tensor, drives: Tensor
) -> Tensor:
    """‖E_v‖ for every v after each source, given the part of the drive that all targets share: (N, V)."""
    trained = any(map(is_trained, (table, target_bias, drives)))
    if not trained and (kernels := kernels_for(table)):
        return kernels.all_strengths(table, edges, target_bias, sources, signals, drives)

    # Recomputing in the backward pass keeps (N, V) numbers alive instead of (N, V, d).
    shared = partial(checkpoint, _shared_strengths, use_reentrant=False) if trained else _shared_strengths
    strengths = torch.cat([shared(part, target_bias) for part in drives.split(chunk_size(table, target_bias.numel()))])

    # A source's own edges are adjacent rows, so all its tokens go through them in one product.
    nodes, sizes = sources.unique(return_counts=True)
    blocks = table[: len(edges.keys) - 1].split(edges.starts.diff().tolist()) if is_trained(table) else None
    inputs, places, values = pad(signals, (0, 1), value=1.0), [], []
    spans = zip(nodes.tolist(), edges.starts[nodes].tolist(), edges.starts[nodes + 1].tolist(), strict=True)
    for (node, start, end), tokens in zip(spans, sources.argsort().split(sizes.tolist()), strict=True):
        if start < end:
            targets = edges.targets[start:end, None]
            edge_drives = inputs[tokens] @ (blocks[node] if blocks else table[start:end])  # (edges, tokens, d)
            values.append(strength(edge_drives + drives[tokens] + target_bias[targets]).flatten())
            places.append((tokens * len(target_bias) + targets).flatten())
    if not values:
        return strengths
    return strengths.flatten().scatter(0, torch.cat(places), torch.cat(values).to(strengths.dtype)).view_as(strengths)
