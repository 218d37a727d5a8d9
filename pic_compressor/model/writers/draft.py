"""A memory while it is being written, a segment at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs.segments import Segment, Tokens, block_spans
from ..memory.memory import Memory, Routes, last_tokens
from .batch import SegmentBatch


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TaughtMemory(Memory):
    """In training: `lesson`, (2, layers, slots, hidden), is what states the slots should become, and their spreads."""

    lesson: Tensor


@dataclass(frozen=True)
class Written:
    """What a writer makes of some segments, end to end. Each field is laid out as in a memory."""

    slots: Tensor
    routes: Routes | None = None
    recent: Tensor | None = None  # of all their tokens
    salience: Tensor | None = None
    lesson: Tensor | None = None

    def by_segment(self, batch: SegmentBatch, width: Callable[[Segment], int]) -> list["Written"]:
        widths, nothing = list(map(width, batch.segments)), [None] * len(batch.segments)
        pieces = (
            self.slots.split(widths, dim=-2),
            nothing if self.routes is None else self.routes.split(widths),
            nothing if self.recent is None else self.recent.split(batch.tokens.lengths, dim=-2),
            [torch.from_numpy(np.maximum.reduceat(own.salience, own.edges[:-1])) for own in batch.segments],
            nothing if self.lesson is None else self.lesson.split(widths, dim=-2),
        )
        return [Written(*piece) for piece in zip(*pieces, strict=True)]


class Draft:
    """Slots go straight into a tensor of the whole memory's size, so that writing takes little more than that."""

    def __init__(
        self,
        tokens: Tokens,
        segments: list[Segment],
        width: Callable[[Segment], int],
        identity: tuple[str, str],
        dtype: torch.dtype,
        window: int,
    ) -> None:
        self.tokens, self.segments, self.identity, self.dtype, self.window = tokens, segments, identity, dtype, window
        self.width = sum(map(width, segments))
        self.slots: Any = None
        self.recent: list[Tensor] = []
        self.edges = [0]  # in `slots`, of the segments written so far
        self.routes: list[Any] = []
        self.salience: list[Any] = []
        self.lessons: list[Tensor] = []

    def add(self, piece: Written) -> None:
        """The next segment."""
        if self.slots is None:
            self.slots = piece.slots.new_empty(
                *piece.slots.shape[:-2], self.width, piece.slots.shape[-1], dtype=self.dtype
            )
        self.edges.append(self.edges[-1] + piece.slots.shape[-2])
        self.slots[..., self.edges[-2] : self.edges[-1], :] = piece.slots
        self.routes.append(piece.routes)
        self.salience.append(piece.salience)
        if piece.lesson is not None:
            self.lessons.append(piece.lesson)
        if piece.recent is not None:
            self.recent = [last_tokens([*self.recent, piece.recent.to(self.dtype)], self.window)]

    def latest(self, slots: int) -> Memory | None:
        """The last segments written that fit in `slots`, as a memory without gradients or spans."""
        first = done = len(self.routes)
        while first and self.segments[done].first_slot - self.segments[first - 1].first_slot <= slots:
            first -= 1
        if first == done:
            return None
        chosen, routes = self.segments[first:done], Routes.join(self.routes[first:])
        gates = None if routes.gates is None else routes.gates.detach()
        routes = replace(routes, places=routes.places - chosen[0].first_slot, gates=gates)
        salience, pool = (
            torch.cat(self.salience[first:]),
            self.slots.detach()[..., self.edges[first] : self.edges[-1], :],
        )
        return self._memory(pool, salience, [(0, 0)] * len(salience), sum(len(own.ids) for own in chosen), routes)

    def finish(self) -> Memory:
        spans, routes = block_spans(self.tokens, self.segments), self.routes[0] and Routes.join(self.routes)
        return self._memory(self.slots, torch.cat(self.salience), spans, len(self.tokens.ids), routes)

    def _memory(self, slots: Tensor, salience: Tensor, spans: Any, tokens: int, routes: Routes | None) -> Memory:
        fields = slots, salience, spans, tokens, *self.identity, routes
        if self.lessons:
            return TaughtMemory(*fields, lesson=torch.cat(self.lessons, dim=-2))
        if not self.recent:
            return Memory(*fields)
        return Memory(*fields, recent=self.recent[0][..., -tokens:, :], window=self.window)
