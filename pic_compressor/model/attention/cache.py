"""`MemoryCache`: the ragged cells that rows share, and each row's own tokens."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from ..inputs.layout import Part, Text
from ..memory.memory import RecurrentState
from .pages import HIDDEN, Pages
from .token_layer import TokenLayer
from .transfers import send

Factors = Mapping[str, tuple[Tensor, Tensor]]  # LoRA's down and up matrices, by the path of the decoder's projection


class PlacedPart(NamedTuple):
    position: int
    part: Part
    is_given: bool  # or else inserted


@dataclass(frozen=True)
class Row:
    """How far one row has read.

    Attributes:
        insertions: what the decoder reads beside the given tokens, each part after the number of them before it.
        inserted: how many of those have been passed.
        tokens: how many given tokens have been read.
        position: that of the next token. Each slot of a memory takes one.
        contexts: which context of each of the cache's `shared` it reads.
        skips: for each kv memory, the position at which it ends, and how many more tokens than slots it has.
        state: what the decoder's recurrent layers hold after those tokens. Its tensors are never written to.
        is_finished: its further tokens are padding, and cost nothing.
    """

    insertions: tuple[tuple[int, Part], ...] = ()
    inserted: int = 0
    tokens: int = 0
    position: int = 0
    contexts: tuple[int, ...] = ()
    skips: tuple[tuple[int, int], ...] = ()
    state: RecurrentState = field(default_factory=dict)
    is_finished: bool = False

    @property
    def end(self) -> int:
        """The position after all that has been read, and all that is still to be inserted."""
        return self.position + sum(len(part) for _, part in self.insertions[self.inserted :])

    @property
    def croppable(self) -> int:
        """How many given tokens it has read since its last insertion."""
        return self.tokens - (self.insertions[self.inserted - 1][0] if self.inserted else 0)

    def continued(self, contexts: tuple[int, ...]) -> "Row":
        """A new row, of another cache, that stands where this one does."""
        return Row(position=self.position, contexts=contexts, skips=self.skips, state=self.state)

    def advance(self, given: Text) -> tuple[list[PlacedPart], "Row"]:
        """The parts up to the end of `given`, and the row after them."""
        parts: list[tuple[Part, bool]] = []
        start, inserted = 0, self.inserted
        for at, part in self.insertions[inserted:]:
            if at > self.tokens + len(given):
                break
            parts += [(given[start : at - self.tokens], True), (part, False)]
            start, inserted = at - self.tokens, inserted + 1
        placed, position = [], self.position
        for part, is_given in [*parts, (given[start:], True)]:
            if len(part):
                placed.append(PlacedPart(position, part, is_given))
                position += len(part)
        return placed, replace(self, inserted=inserted, tokens=self.tokens + len(given), position=position)


@dataclass(frozen=True)
class Shared:
    """Cells that never change, in one copy however many rows read them."""

    layers: list[Pages]
    ends: list[int]  # of each context, the position from which all of its cells are seen
    in_tokens: Tensor | None = None  # the pages' positions for sliding layers, where they do not hold those already

    @cached_property
    def nbytes(self) -> int:
        return sum(pages.nbytes for pages in self.layers)


class MemoryCache(Cache):
    """What `PicCompressorModel` has read. Pass it back as `cache=` to go on; no other model can read it.

    Its length counts the columns of `input_ids` alone, as `generate` expects, and no memory.
    """

    layers: list[TokenLayer]

    def __init__(
        self, depth: int, rows: list[Row], shared: list[Shared], device: torch.device, decoder: int | None = None
    ) -> None:
        super().__init__(layers=[TokenLayer() for _ in range(depth)])
        self.rows, self.shared, self.length = rows, shared, 0
        self.decoder = decoder  # the id() of the one that fills it
        self.positions = torch.empty(len(rows), 0, device=device)  # of the own columns; infinite for padding
        self.adapter: Factors | None = None  # acts on every token that is read from now on

    @property
    def nbytes(self) -> int:
        tokens = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers if layer.get_seq_length())
        states = sum(tensor.nbytes for row in self.rows for tensor in row.state.values())
        return tokens + states + sum(shared.nbytes for shared in self.shared)

    @property
    def is_croppable(self) -> bool:
        """A recurrent state cannot forget a token."""
        return not any(row.state for row in self.rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MemoryCache":
        """Memories and their cells never change, so a copy shares them."""
        return self.with_tokens(Tensor.clone)

    def with_tokens(self, change: Callable[[Tensor], Tensor]) -> "MemoryCache":
        """A cache that stands where this one does, and holds what `change` gives for each layer's keys and values."""
        twin = copy.copy(self)
        twin.rows, twin.layers = list(self.rows), [TokenLayer() for _ in self.layers]
        for copied, layer in zip(twin.layers, self.layers, strict=True):
            if layer.keys is not None:
                copied.hold(change(layer.keys), change(layer.values))
        return twin

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("A plain decoder cannot read this cache. Call the PIC model, not its .decoder.")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def in_tokens(self, positions: Tensor) -> Tensor:
        """(rows, columns) positions as sliding layers count them: a memory takes as many as its text has tokens."""
        most = max(len(row.skips) for row in self.rows)
        skips = [[*row.skips, *[(0, 0)] * (1 + most - len(row.skips))] for row in self.rows]
        ends, counts = send(torch.tensor(skips, dtype=positions.dtype), positions.device)[:, None].unbind(dim=-1)
        return positions + (counts * (positions[..., None] >= ends)).sum(dim=-1)

    def fork(self, sources: Sequence[int]) -> "MemoryCache":
        """A cache whose row r goes on from row `sources[r]` of this one. Nothing is copied."""
        parents = [self.rows[source] for source in sources]
        shared, contexts = self.shared, [row.contexts for row in parents]
        if self.positions.shape[1]:
            shared = [*shared, self._tokens_as_pages()]
            contexts = [(*numbers, source) for numbers, source in zip(contexts, sources, strict=True)]
        forks = list(map(Row.continued, parents, contexts))
        forked = MemoryCache(len(self.layers), forks, shared, self.positions.device, self.decoder)
        forked.adapter = self.adapter
        return forked

    def _tokens_as_pages(self) -> Shared:
        positions = self.positions[:, None, None]
        bias = torch.where(positions.isinf(), HIDDEN, 0.0)
        frozen = []
        for layer in self.layers:
            (rows, heads), device = layer.keys.shape[:2], layer.keys.device
            owners = torch.arange(rows * heads, device=device).view(rows, heads)
            frozen.append(Pages(layer.keys, layer.values, owners, positions.to(device), bias.to(device)))
        return Shared(frozen, [row.position for row in self.rows], self.in_tokens(self.positions)[:, None, None])

    def finish(self, are_finished: Sequence[bool]) -> None:
        """Spend no more work on these rows."""
        self.rows = [
            replace(row, is_finished=True) if done else row for row, done in zip(self.rows, are_finished, strict=True)
        ]

    def batch_select_indices(self, indices: Tensor) -> None:
        self.rows = [self.rows[row] for row in indices.tolist()]
        indices = indices.to(self.positions.device)
        self.positions = self.positions[indices]
        for layer in self.layers:
            if layer.keys is not None:
                rows = indices.to(layer.keys.device)
                layer.hold(layer.keys[rows], layer.values[rows])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.rows)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` forgets the last n tokens of each row that is not finished, as drafts that were refused."""
        if not (count := -int(tokens_to_remove)):
            return
        if not self.is_croppable:
            raise ValueError("This decoder has recurrent layers, which cannot forget tokens, as drafts need them to.")
        spare = min((row.croppable for row in self.rows if not row.is_finished), default=self.length)
        if not 0 < count <= spare:
            raise ValueError(f"crop takes -n, to drop n of the {spare:,} tokens after the memory, not {-count}.")
        self.rows = [
            row if row.is_finished else replace(row, tokens=row.tokens - count, position=row.position - count)
            for row in self.rows
        ]
        self.length -= count
        ends = torch.tensor([row.position for row in self.rows], device=self.positions.device)
        is_kept = self.positions < ends[:, None]
        columns = int((is_kept.any(dim=0).flip(0).cumsum(0) > 0).sum())
        self.positions = self.positions.where(is_kept, torch.inf)[:, :columns]
        for layer in self.layers:
            layer.resize(columns)

    def reset(self) -> None:
        raise ValueError("This cache cannot be emptied. Leave cache= out, and give the memory again.")
