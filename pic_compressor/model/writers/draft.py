"""A memory while it is being written, a segment at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..decoder.reader import Reader
from ..inputs.segments import Segment, Tokens, block_spans
from ..memory.memory import Memory, RecurrentState, Routes, last_tokens
from .batch import Preceding, SegmentBatch

LARGEST_HALF = 2.0**15  # of the numbers that float16 holds, also once a key is turned


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TargetedMemory(Memory):
    """In training: `targets`, (2, layers, slots, hidden), are the states that the slots should become, and spreads."""

    targets: Tensor


@dataclass(frozen=True)
class Written:
    """What a writer makes of some segments, end to end. Each field is laid out as in a memory."""

    slots: Tensor
    routes: Routes | None = None
    recent: Tensor | None = None  # of all their tokens
    states: Sequence[RecurrentState] = ()  # at the end of each
    targets: Tensor | None = None

    def by_segment(self, batch: SegmentBatch, width: Callable[[Segment], int]) -> list["Written"]:
        widths, nothing = list(map(width, batch.segments)), [None] * len(batch.segments)
        pieces = (
            self.slots.split(widths, dim=-2),
            nothing if self.routes is None else self.routes.split(widths),
            nothing if self.recent is None else self.recent.split(batch.tokens.lengths, dim=-2),
            [self.states[at : at + 1] for at in range(len(widths))],
            nothing if self.targets is None else self.targets.split(widths, dim=-2),
        )
        return [Written(*piece) for piece in zip(*pieces, strict=True)]


class Draft:
    """Slots go straight into a tensor of the whole memory's size, so that writing takes little more than that.

    `reader` is that of the decoder which will read the memory.
    """

    def __init__(
        self, tokens: Tokens, segments: list[Segment], width: Callable[[Segment], int], reader: Reader
    ) -> None:
        self.tokens, self.segments, self.reader, self.width = tokens, segments, reader, sum(map(width, segments))
        self.slots: Any = None
        self.edges = [0]  # in `slots`, of the segments written so far
        self.tokens_written = 0
        self.routes: list[Any] = []
        self.salience: list[Tensor] = []
        self.targets: list[Tensor] = []
        self.recent: Tensor | None = None
        self.state: RecurrentState = {}

    def add(self, piece: Written) -> None:
        """The next segment."""
        segment, dtype = self.segments[len(self.routes)], self.reader.decoder.dtype
        *shape, width, size = piece.slots.shape
        if self.slots is None:
            is_stored_cells = shape and not torch.is_grad_enabled()
            slot_dtype = self.reader.cell_dtype if is_stored_cells else dtype
            self.slots = piece.slots.new_empty(*shape, self.width, size, dtype=slot_dtype)
        if self.slots.dtype is not dtype and max(map(abs, piece.slots.aminmax())) > LARGEST_HALF:
            self.slots = self.slots.to(dtype)
        self.slots[..., self.edges[-1] : self.edges[-1] + width, :] = piece.slots
        self.edges.append(self.edges[-1] + width)
        self.tokens_written += len(segment.ids)
        self.routes.append(piece.routes)
        self.salience.append(torch.from_numpy(np.maximum.reduceat(segment.salience, segment.edges[:-1])))
        if piece.targets is not None:
            self.targets.append(piece.targets)
        if piece.recent is not None:
            earlier = [] if self.recent is None else [self.recent]
            self.recent = last_tokens([*earlier, piece.recent.to(dtype)], self.reader.architecture.recent_tokens)
        for state in piece.states:  # they are views of the whole batch's
            self.state = {name: tensor.to(self.slots.device, copy=True) for name, tensor in state.items()}

    def preceding(self, slots: int) -> Preceding:
        """For the next segment. Its memory holds the last segments that fit in `slots`, without gradients or spans."""
        first = done = len(self.routes)
        while first and self.segments[done].first_slot - self.segments[first - 1].first_slot <= slots:
            first -= 1
        if first == done:
            return Preceding(None, self.state, self.tokens_written)
        chosen, routes = self.segments[first:done], Routes.join(self.routes[first:])
        gates = None if routes.gates is None else routes.gates.detach()
        routes = replace(routes, places=routes.places - chosen[0].first_slot, gates=gates)
        salience, cells = (
            torch.cat(self.salience[first:]),
            self.slots.detach()[..., self.edges[first] : self.edges[-1], :],
        )
        memory = self._memory(cells, salience, [(0, 0)] * len(salience), sum(len(x.ids) for x in chosen), routes)
        return Preceding(memory, self.state, self.tokens_written)

    def finish(self) -> Memory:
        spans, routes = block_spans(self.tokens, self.segments), self.routes[0] and Routes.join(self.routes)
        memory = self._memory(self.slots, torch.cat(self.salience), spans, len(self.tokens.ids), routes)
        return TargetedMemory(**vars(memory), targets=torch.cat(self.targets, dim=-2)) if self.targets else memory

    def _memory(self, slots: Tensor, salience: Tensor, spans: Any, tokens: int, routes: Routes | None) -> Memory:
        reader, is_kv = self.reader, slots.dim() > 2
        memory = Memory(slots, salience, spans, tokens, reader.name, reader.fingerprint, routes, state=self.state)
        if self.recent is not None:
            memory = replace(memory, recent=self.recent[..., -tokens:, :], window=reader.architecture.recent_tokens)
        return replace(memory, position=len(reader.layout.sink)) if is_kv and not reader.can_move else memory
