"""Chooses each segment's best cells: outright, or in training under noisy gates through which the scores learn."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..attention.transfers import send
from ..memory.shrinking import best
from .batch import SegmentBatch

CANDIDATES = 2  # training weighs this many cells for each one that is kept
GATE_TEMPERATURE = 0.6
GATE_STRETCH = 0.1  # a gate reaches 0 and 1, as in the hard concrete distribution
GATE_FLOOR = 1e-3  # bounds the gradient of a gate's logarithm


def choose(batch: SegmentBatch, scores: Tensor, soft: bool) -> tuple[Tensor, Tensor | None]:
    """Which of (tokens, layers × heads) cells are kept, and their gates.

    The cells in a row compete: all those of a segment or, for even heads, those of one head in a segment.
    """
    heads, slots = scores.shape[1], batch.slots.lengths

    def counts(slots: Sequence[int]) -> Tensor:
        each = torch.tensor(slots)
        return send(each.repeat_interleave(heads) if batch.even else each * heads, scores.device)

    def by_token(rows: Tensor) -> Tensor:
        return batch.tokens.pack(rows.unflatten(0, (-1, heads)).mT if batch.even else rows.unflatten(1, (-1, heads)))

    padded = batch.tokens.pad(scores + noise(batch, heads) if soft else scores, -torch.inf)
    rows = padded.mT.flatten(0, 1) if batch.even else padded.flatten(1)
    if not soft:
        return by_token(best(rows.detach(), counts(slots))), None
    candidates = counts(list(map(candidate_slots, batch.tokens.lengths, slots)))
    return by_token(best(rows.detach(), candidates)), by_token(log_gates(rows, counts(slots)))


def candidate_slots(tokens: int, slots: int) -> int:
    return min(tokens, CANDIDATES * slots)


def noise(batch: SegmentBatch, heads: int) -> Tensor:
    """Logistic noise, (tokens, heads), seeded by each segment's tokens so that no batch or process changes it."""
    draws = [
        torch.rand(len(segment.ids), heads, generator=torch.Generator().manual_seed(zlib.crc32(segment.ids.tobytes())))
        for segment in batch.segments
    ]
    return send(torch.cat(draws).logit(eps=1e-4), batch.ids.device)


def log_gates(scores: Tensor, counts: Tensor) -> Tensor:
    """A soft `best`, to be added to attention logits. Raising one score of a row raises the threshold of the rest."""
    ranked = F.pad(scores.detach().sort(dim=1, descending=True).values, (0, 1), value=-torch.inf)
    margin = (scores - ranked.gather(1, counts[:, None]).clamp(min=-1e4)).clamp(min=-1e4) / GATE_TEMPERATURE
    slope = margin.detach().sigmoid() * (-margin.detach()).sigmoid()
    margin = margin - (slope * (margin - margin.detach())).sum(1, True) / slope.sum(1, True).clamp(min=1e-6)
    gates = (margin.sigmoid() * (1 + 2 * GATE_STRETCH) - GATE_STRETCH).clamp(0, 1)
    return torch.where(gates > 0, ((gates + GATE_FLOOR) / (1 + GATE_FLOOR)).log(), -torch.inf)
