"""A Count-Sketch (Charikar et al. 2002) of the document's n-grams: a linear memory that is read by address.

In each row of the sketch, the last few tokens are hashed to an offset and a sign, and the token v that follows them is
added at the cell `offset + v`. So a row is s ← λs + Φx, where x counts n-grams and Φ has one ±1 in each column. What
followed the current context is read back as one slice of each row. Other n-grams share those cells, so a count is
estimated by the least of its rows.

Cells are small integers. In place of multiplying all of them by λ at every token, the amount that is added grows, and
the row is halved once the amount has doubled.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import kernels_for
from .configuration_brillm_cs import BrillmCsConfig
from .experts import EMPTY, PAIR_VIEW, SKETCH_CONTEXT, SKETCH_VIEWS, scramble

WIDE_CELLS_FROM = 2**18  # A sketch of so many bytes has 16-bit cells. A smaller one does better with twice as many.
FIRST_AMOUNTS = {torch.int8: 3, torch.int16: 16}  # what a token adds to a cell just after a halving
CELLS_PER_TOKEN = 16  # The longest half-life is what the sketch has room for.


class Rows(NamedTuple):
    """Where each row of a sketch lies among its cells, and what it counts. Every field has one number for each row."""

    views: Tensor
    contexts: Tensor
    half_lives: Tensor
    starts: Tensor
    widths: Tensor
    first_amounts: Tensor


@cache
def lay_out(cells: int, dtype: torch.dtype, vocab_size: int, device: torch.device) -> Rows:
    """A row without a context needs one cell for each token at most, and leaves the rest of its share to the others."""
    single = [min(vocab_size, int(cells * view.share)) if view.context == 0 else 0 for view in SKETCH_VIEWS]
    per_share = (cells - sum(single)) / sum(view.share for view in SKETCH_VIEWS if view.context)
    rows, start = [], 0
    for number, view in enumerate(SKETCH_VIEWS):
        half_life = max(1, min(view.half_life, cells // CELLS_PER_TOKEN // view.haste))
        for repeat in range(view.rows):
            # Widths differ, so that two tokens which share a cell in a row narrower than the vocabulary part in others.
            width = single[number] or int(per_share * view.share / view.rows) - repeat
            rows.append((number, view.context, half_life, start, width, FIRST_AMOUNTS[dtype]))
            start += width
    with torch.inference_mode(False):
        return Rows(*torch.tensor(rows, device=device).T.contiguous())


@dataclass
class CountSketch:
    """One sketch for each document of a batch. It is updated in place."""

    cells: Tensor  # (B, cells)
    recent: Tensor  # (B, SKETCH_CONTEXT): the last tokens, newest first
    length: Tensor  # (B,)
    vocab_size: int

    @classmethod
    def empty(cls, config: BrillmCsConfig, batch: int, device: torch.device) -> "CountSketch":
        dtype = torch.int16 if config.count_sketch_bytes >= WIDE_CELLS_FROM else torch.int8
        cells = torch.zeros(batch, config.count_sketch_bytes // dtype.itemsize, dtype=dtype, device=device)
        recent = torch.full((batch, SKETCH_CONTEXT), EMPTY, device=device)
        return cls(cells, recent, recent.new_zeros(batch), config.vocab_size)

    @property
    def rows(self) -> Rows:
        return lay_out(self.cells.shape[1], self.cells.dtype, self.vocab_size, self.cells.device)

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes + self.recent.nbytes + self.length.nbytes

    def select(self, documents: Tensor) -> "CountSketch":
        return CountSketch(self.cells[documents], self.recent[documents], self.length[documents], self.vocab_size)

    def advance(self, tokens: Tensor, mask: Tensor, read: bool) -> Tensor:
        """Take in (B, T) tokens, skipping masked ones. With `read`, give the estimates after each: (B, T, views, V)."""
        if kernels := kernels_for(self.length):
            return kernels.advance_sketch(self, tokens, mask, read)
        estimates = []
        for token, active in zip(tokens.unbind(1), mask.unbind(1), strict=True):
            self._write(token, active)
            if read:
                estimates.append(self._read(self.recent))
        return torch.stack(estimates, dim=1) if read else torch.empty(0)

    def followers(self, sources: Tensor) -> Tensor:
        """The counts that it holds of what followed each of `sources`, in a batch of one: (N,) -> (N, V)."""
        return self._read(sources[:, None].expand(-1, SKETCH_CONTEXT))[:, PAIR_VIEW]

    def _locate(self, recent: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's offset and sign for the contexts in `recent`: (B, rows) each."""
        rows = self.rows
        codes = torch.arange(len(rows.views), device=recent.device).expand(len(recent), -1) * self.vocab_size
        for back in range(SKETCH_CONTEXT):
            codes = torch.where(back < rows.contexts, scramble(codes, recent[:, back, None]), codes)
        return codes // 2 % rows.widths, 1 - 2 * (codes % 2)

    def _amounts(self, position: Tensor) -> Tensor:
        """What the token at `position` adds to each row."""
        rows = self.rows
        return rows.first_amounts + rows.first_amounts * (position[:, None] % rows.half_lives) // rows.half_lives

    def _write(self, token: Tensor, active: Tensor) -> None:
        rows, largest = self.rows, torch.iinfo(self.cells.dtype).max
        for document, row in torch.nonzero(active[:, None] & (self.length[:, None] % rows.half_lives == 0)).tolist():
            self.cells[document].narrow(0, int(rows.starts[row]), int(rows.widths[row])).div_(2, rounding_mode="trunc")
        offsets, signs = self._locate(self.recent)
        places = rows.starts + (offsets + token[:, None]) % rows.widths
        sums = self.cells.gather(1, places) + signs * self._amounts(self.length) * active[:, None]
        self.cells.scatter_(1, places, sums.clamp(-largest, largest).to(self.cells.dtype))
        shifted = torch.cat([token[:, None], self.recent[:, :-1]], dim=1)
        self.recent.copy_(torch.where(active[:, None], shifted, self.recent))
        self.length += active

    def _read(self, recent: Tensor) -> Tensor:
        rows, (offsets, signs) = self.rows, self._locate(recent)
        places = offsets[..., None] + torch.arange(self.vocab_size, device=recent.device)
        places = places.remainder_(rows.widths[:, None]).add_(rows.starts[:, None])
        cells = self.cells.expand(len(recent), -1).gather(1, places.flatten(1)).view_as(places)
        readings = cells * (signs / self._amounts(self.length - 1))[..., None]
        by_view = readings.split([view.rows for view in SKETCH_VIEWS], dim=1)
        return torch.stack([part.amin(1) for part in by_view], dim=1).clamp_(min=0)
