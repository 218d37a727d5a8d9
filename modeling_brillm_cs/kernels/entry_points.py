"""The kernels as functions of CPU tensors. The model calls them, so they know its tuples only by their fields."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..experts import NUM_EXPERTS, NUM_SKETCH_FEATURES, SKETCH_VIEWS
from . import counts as count_kernels
from . import edges as edge_kernels
from . import sketch as sketch_kernels
from .decoding import decode as decode
from .stepper import Stepper as Stepper
from .stepper import sketch_arrays


def _arrays(tensors: Iterable[Tensor]) -> tuple[np.ndarray, ...]:
    """Views of contiguous tensors, and copies of others: kernels address memory directly."""
    return tuple([np.ascontiguousarray((t.detach() if t.requires_grad else t).numpy()) for t in tensors])


def _empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)


def _lanes(table: Tensor) -> tuple[int, ...]:
    return (0,) * table.shape[2]


def product(table: Tensor, rows: Tensor, signals: Tensor) -> Tensor:
    out = _empty(len(signals), table.shape[2])
    edge_kernels.product(*_arrays([table, rows, signals.float()]), out, _lanes(table))
    return torch.from_numpy(out)


def transposed_product(table: Tensor, rows: Tensor, gradients: Tensor) -> Tensor:
    out = _empty(len(gradients), table.shape[1] - 1)
    edge_kernels.transposed_product(*_arrays([table, rows, gradients.float()]), out, _lanes(table))
    return torch.from_numpy(out)


def all_strengths(
    table: Tensor, edges: Any, target_bias: Tensor, sources: Tensor, signals: Tensor, drives: Tensor
) -> Tensor:
    out = _empty(sources.shape[0], target_bias.shape[0])
    arrays = _arrays([table, edges.starts, edges.targets, target_bias, sources, signals.float(), drives.float()])
    edge_kernels.all_strengths(*arrays, out, _lanes(table))
    return torch.from_numpy(out)


def contrast(
    table: Tensor, target_bias: Tensor, signals: Tensor, drives: Tensor, scale: float, sources: Tensor,
    candidates: tuple[Tensor, Tensor, Tensor],
) -> tuple[Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]:  # fmt: skip
    _, rows, weights = candidates
    gradients = tuple(table.new_zeros(tensor.shape) for tensor in (target_bias, signals, drives, weights))
    room = int(((rows >= 0) & (weights > 0)).count_nonzero()) + len(rows)
    pairs = rows.new_empty(room), rows.new_empty(room), table.new_empty(room, table.shape[2])
    loss, used = edge_kernels.contrast(
        *_arrays([table, target_bias, signals.float(), drives.float()]), np.float32(scale), sources.argsort().numpy(),
        _arrays(candidates), _arrays(gradients), _arrays(pairs), _lanes(table),
    )  # fmt: skip
    return torch.tensor(loss), gradients, tuple(tensor[:used] for tensor in pairs)


def update_rows(table: Tensor, squares: Tensor, factors: tuple[Tensor, ...], rate: float, decay: float) -> None:
    edge_kernels.update_rows(table.detach().numpy(), squares.numpy(), *_arrays(factors), rate, decay, _lanes(table))


def search(ordered: Tensor, low: Tensor, high: Tensor, values: Tensor) -> Tensor:
    out = torch.empty(values.shape, dtype=torch.long)
    columns = (tensor.expand_as(values).flatten() for tensor in (low, high, values))
    count_kernels.search(*_arrays([ordered, *columns]), out.view(-1).numpy())
    return out


def advance_counts(counts: Any, tokens: Tensor, mask: Tensor, read: bool) -> Tensor:
    out = _empty(tokens.shape[0], tokens.shape[1] * read, NUM_EXPERTS, counts.unigrams.shape[1])
    count_kernels.advance(tuple([tensor.numpy() for tensor in counts]), *_arrays([tokens, mask]), out)
    return torch.from_numpy(out)


def describe(
    probabilities: Tensor, counts: Tensor, rarity: Tensor, frequencies: Tensor, features: int, totals: int
) -> tuple[Tensor, ...]:
    out = _empty(len(counts), features), _empty(len(counts), totals)
    count_kernels.describe(*_arrays([probabilities, counts, rarity, frequencies]), *out)
    return tuple(map(torch.from_numpy, out))


def advance_sketch(sketch: Any, tokens: Tensor, mask: Tensor, read: bool) -> Tensor:
    out = _empty(tokens.shape[0], tokens.shape[1] * read, len(SKETCH_VIEWS), sketch.vocab_size)
    sketch_kernels.advance(sketch_arrays(sketch), *_arrays([tokens, mask]), out)
    return torch.from_numpy(out)


def describe_sketch(probabilities: Tensor, estimates: Tensor, frequencies: Tensor) -> Tensor:
    out = _empty(len(estimates), NUM_SKETCH_FEATURES)
    sketch_kernels.describe(*_arrays([probabilities, estimates, frequencies]), out)
    return torch.from_numpy(out)


def corrections(logs: Tensor, estimates: Tensor, gate: Tensor, token_weight: Tensor, token_bias: Tensor) -> Tensor:
    out = _empty(*logs.shape)
    sketch_kernels.corrections(*_arrays([logs, estimates, gate, token_weight, token_bias]), out)
    return torch.from_numpy(out)


def prior_after(prior: Any, sources: Tensor) -> Tensor:
    out, links = _empty(sources.shape[0], prior.unigram.shape[0]), prior.links
    count_kernels.prior_after(
        *_arrays([links.starts, links.targets, prior.mass, prior.backoff, prior.unigram, sources]), out
    )
    return torch.from_numpy(out)
