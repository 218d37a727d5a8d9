"""Cells as attention reads them: in pages, each of which belongs to one head of one context."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..memory.quantization import from_codes
from .rotation import Rotary

HIDDEN = -1e30  # as a logit's bias. It is finite, so that a query which sees nothing of a page gives no NaN


@dataclass(frozen=True)
class PageLevels:
    """What the codes of quantised pages stand for: mean + spread × step × code."""

    bits: int
    steps: Tensor  # (pages, cells, key or value)
    frames: Tensor  # (pages, mean or spread, key or value, head size)


@dataclass(frozen=True)
class Pages:
    """One layer's cells. `...` is (pages,), or (rows, kv heads) where each head's cells are one page."""

    keys: Tensor  # (..., cells, head size), turned to where they stand
    values: Tensor
    owners: Tensor  # (...): context × kv heads + head
    positions: Tensor  # (..., 1, cells)
    bias: Tensor  # (..., 1, cells): hides padding, and holds the gates of training
    levels: PageLevels | None = None  # with them, keys and values are codes, and keys are not yet turned
    lengths: Tensor | None = None  # (pages,) int32: the cells before the padding, if flash attention can read them
    # (runs, 2), on the host, unless cells have gates: the owner and the number of cells of each run of pages. A run's
    # pages lie together and have one frame, and only its last has padding.
    runs: Tensor | None = None

    def widened(self, rotary: Rotary, dtype: torch.dtype) -> "Pages":
        """With keys and values as numbers that the queries can meet, for as long as one layer reads them."""
        if (levels := self.levels) is None:
            is_narrow = self.keys.dtype is torch.float16 and dtype is not torch.float16
            return replace(self, keys=self.keys.to(dtype), values=self.values.to(dtype)) if is_narrow else self
        means, spreads = levels.frames[:, None].unbind(2)
        cells = from_codes(torch.stack([self.keys, self.values], dim=2), levels.steps[..., None], levels.bits)
        keys, values = torch.addcmul(means, cells, spreads).unbind(2)
        keys = rotary.by(self.positions[:, 0])(keys)
        return replace(self, keys=keys.to(dtype), values=values.to(dtype), levels=None)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes
