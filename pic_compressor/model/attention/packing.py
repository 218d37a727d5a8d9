"""Sequences of several lengths: end to end for projections, in rows for attention, and grouped into batches."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .transfers import send


class Packing:
    """Converts between sequences laid end to end, (tokens, ...), and padded on the right, (rows, width, ...)."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = list(lengths), device
        self.shape = (len(lengths), max(lengths))

    @cached_property
    def real(self) -> Tensor:
        """(rows, width): False for padding."""
        return send(self._real_on_host(), self.device)

    @cached_property
    def index(self) -> Tensor | None:
        """Of the tokens among all rows' columns; None if there is no padding."""
        if min(self.lengths) == self.shape[1]:
            return None
        return send(self._real_on_host().flatten().nonzero()[:, 0], self.device)

    def _real_on_host(self) -> Tensor:
        return torch.arange(self.shape[1]) < torch.tensor(self.lengths)[:, None]

    def pad(self, packed: Tensor, value: float = 0) -> Tensor:
        if self.index is not None:
            blank = packed.new_full((self.shape[0] * self.shape[1], *packed.shape[1:]), value)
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
