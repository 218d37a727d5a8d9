"""Sequences of several lengths: end to end for projections, in rows for attention, and grouped into batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .transfers import send


class Packing:
    """Converts between sequences laid end to end, (tokens, ...), and padded on the right, (rows, width, ...)."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.shape = (len(lengths), max(lengths))
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        self.real = send(real, device)
        self.index = send(real.flatten().nonzero()[:, 0], device) if min(lengths) < max(lengths) else None

    def pad(self, packed: Tensor, value: float = 0) -> Tensor:
        if self.index is not None:
            blank = packed.new_full((self.real.numel(), *packed.shape[1:]), value)
            packed = blank.index_copy_(0, self.index.to(packed.device), packed)
        return packed.view(*self.shape, *packed.shape[1:])

    def pack(self, padded: Tensor) -> Tensor:
        packed = padded.flatten(0, 1)
        return packed if self.index is None else packed.index_select(0, self.index)


def batches(sizes: Sequence[int], limit: int) -> list[slice]:
    """Consecutive runs whose sizes add up to at most `limit`; an item larger than that stands alone."""
    runs: list[slice] = []
    total = 0
    for index, size in enumerate(sizes):
        if not runs or total + size > limit:
            runs.append(slice(index, index))
            total = 0
        runs[-1] = slice(runs[-1].start, index + 1)
        total += size
    return runs
