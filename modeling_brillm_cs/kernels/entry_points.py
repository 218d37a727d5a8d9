"""The kernels as functions of CPU tensors."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..graph import Links
from ..heavy_hitters import NUM_EXPERTS, Counts
from . import counts as count_kernels
from . import edges as edge_kernels


def _arrays(tensors: Iterable[Tensor]) -> tuple[np.ndarray, ...]:
    """Views of contiguous tensors, and copies of others: kernels address memory directly."""
    return tuple(np.ascontiguousarray(tensor.numpy(force=True)) for tensor in tensors)


def _lanes(table: Tensor) -> tuple[int, ...]:
    return (0,) * table.shape[2]


def product(table: Tensor, rows: Tensor, signals: Tensor) -> Tensor:
    out = table.new_empty(signals.shape)
    edge_kernels.product(*_arrays([table, rows, signals.float(), out]), _lanes(table))
    return out


def transposed_product(table: Tensor, rows: Tensor, gradients: Tensor) -> Tensor:
    out = table.new_empty(gradients.shape)
    edge_kernels.transposed_product(*_arrays([table, rows, gradients.float(), out]), _lanes(table))
    return out


def all_strengths(
    table: Tensor, edges: Links, target_bias: Tensor, sources: Tensor, signals: Tensor, drives: Tensor
) -> Tensor:
    out = table.new_empty(len(sources), len(target_bias))
    tensors = (
        table,
        edges.starts,
        edges.targets,
        target_bias,
        sources,
        sources.argsort(),
        signals.float(),
        drives.float(),
    )
    edge_kernels.all_strengths(*_arrays([*tensors, out]), _lanes(table))
    return out.sqrt_()


def contrast(
    table: Tensor, target_bias: Tensor, signals: Tensor, drives: Tensor, scale: float, groups: Tensor,
    true: tuple[Tensor, ...], rivals: tuple[Tensor, ...],
) -> tuple[Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]:  # fmt: skip
    gradients = tuple(table.new_zeros(tensor.shape) for tensor in (target_bias, signals, drives))
    room = int(((rivals[1] >= 0) & (rivals[2] > -torch.inf)).sum(1)[groups].sum()) + len(groups)
    pairs = groups.new_empty(room), groups.new_empty(room), table.new_empty(room, table.shape[2])
    loss, used = edge_kernels.contrast(
        *_arrays([table, target_bias, signals, drives]), np.float32(scale), *_arrays([groups.argsort(), groups]),
        _arrays(true), _arrays(rivals), _arrays(gradients), _arrays(pairs), _lanes(table),
    )  # fmt: skip
    return torch.tensor(loss), gradients, tuple(tensor[:used] for tensor in pairs)


def update_rows(table: Tensor, squares: Tensor, factors: tuple[Tensor, ...], rate: float, decay: float) -> None:
    edge_kernels.update_rows(table.detach().numpy(), squares.numpy(), *_arrays(factors), rate, decay, _lanes(table))


def advance_counts(counts: Counts, tokens: Tensor, mask: Tensor, read: bool) -> Tensor:
    out = torch.empty(len(tokens), tokens.shape[1] * read, NUM_EXPERTS, counts.unigrams.shape[1], dtype=torch.float32)
    count_kernels.advance(tuple(tensor.numpy() for tensor in counts), *_arrays([tokens, mask, out]))
    return out
