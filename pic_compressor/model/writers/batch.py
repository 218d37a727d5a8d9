"""A batch of segments as tensors, with the reductions over its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..attention.cache import MemoryCache
from ..attention.packing import Packing
from ..attention.transfers import send
from ..inputs.segments import Segment
from ..memory.memory import Memory, RecurrentState

RMS_EPSILON = 1e-6


@dataclass(frozen=True)
class Preceding:
    """What a segment is given of its text so far: the last slots, the recurrent state, and the number of tokens.

    Where segments are written at once, it is given the last tokens themselves, as `overlap`, in place of slots.
    """

    memory: Memory | None = None
    state: RecurrentState = field(default_factory=dict)
    tokens: int = 0
    overlap: list[int] = field(default_factory=list)


class SegmentBatch:
    """Segments as tensors. `ids`, `salience` and `offsets` are packed by token; `centres` and `ranks` by slot."""

    def __init__(
        self,
        segments: Sequence[Segment],
        device: torch.device,
        preceding: Sequence[Preceding] = (),
        even: bool = False,
        is_exact: bool = False,
    ) -> None:
        def packed(arrays: list[np.ndarray]) -> Tensor:
            return send(torch.from_numpy(np.concatenate(arrays)), device)

        self.segments, self.preceding = segments, preceding or [Preceding()] * len(segments)
        self.even = even  # whether every head keeps as many cells
        self.is_exact = is_exact  # whether the oracle scores the cells
        self.frozen: MemoryCache | None = None  # in training, once the decoder has read them: a row for each segment
        self.first_slots = send(torch.tensor([s.first_slot for s in segments]), device)
        self.tokens = Packing([len(s.ids) for s in segments], device)
        self.slots = Packing([s.slots for s in segments], device)
        self.ids = packed([s.ids for s in segments])
        self.salience = packed([s.salience for s in segments])
        self.offsets = packed([np.arange(len(s.ids)) for s in segments])
        self.ranks = packed([np.arange(s.slots) for s in segments])
        starts, ends = packed([s.edges[:-1] for s in segments]), packed([s.edges[1:] for s in segments])
        self.segment_lengths = packed([np.full(s.slots, len(s.ids)) for s in segments])
        self.segment_of_token = packed([np.full(len(s.ids), number) for number, s in enumerate(segments)])
        blocks = [np.repeat(np.arange(s.slots), np.diff(s.edges)) if s.blocks is None else s.blocks for s in segments]
        firsts = accumulate(self.slots.lengths, initial=0)
        self.slot_of_token = packed([numbers + first for numbers, first in zip(blocks, firsts, strict=False)])
        self.centres = self.block_sum(self.offsets) / (ends - starts)
        pictures = [s.embeddings for s in segments if s.embeddings is not None]
        self.picture = torch.cat(pictures).to(device) if pictures else None  # no batch mixes pictures with text
        block_of_token = self.tokens.pad(self.ranks[self.slot_of_token], -1)
        # (segments, slots, tokens)
        self.in_block = block_of_token[:, None, :] == torch.arange(self.slots.shape[1], device=device)[:, None]

    @cached_property
    def anchors(self) -> Tensor:
        """Each block's most salient token. Of several that tie, the last."""
        is_best = self.salience == self.block_max(self.salience)[self.slot_of_token]
        return self.block_max(torch.arange(len(is_best), device=is_best.device) * is_best)

    def block_max(self, scores: Tensor) -> Tensor:
        """The maximum of `scores` (tokens, ...) over each block."""
        index = self.slot_of_token.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
        blank = scores.new_zeros(len(self.ranks), *scores.shape[1:])
        return blank.scatter_reduce(0, index, scores, "amax", include_self=False)

    def block_sum(self, states: Tensor) -> Tensor:
        return states.new_zeros(len(self.ranks), *states.shape[1:]).index_add_(0, self.slot_of_token, states)

    def block_softmax(self, scores: Tensor) -> Tensor:
        weights = (scores - self.block_max(scores.detach())[self.slot_of_token]).exp()
        return weights / self.block_sum(weights)[self.slot_of_token]


def unit_rms(states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], eps=RMS_EPSILON)
