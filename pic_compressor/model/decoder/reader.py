"""Runs a frozen decoder over any mix of text and memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..attention.cache import MemoryCache, Part, Row, Text
from ..attention.packing import Packing
from ..attention.shared_cells import shared_cells
from ..attention.transfers import send
from ..inputs.layout import Layout
from ..memory.memory import Memory
from .fingerprint import fingerprint, weights_state
from .layers import Stack, count_positions
from .passes import Observer, Pass
from .steps import step_for
from .window import check_window

Insertions = Sequence[tuple[int, Part]]  # each part, after the number of given tokens that come before it

PASS_COLUMNS = 512  # a longer text is read in passes, which bounds the activations and the mask


@dataclass
class _Known:
    """What follows from one state of the weights."""

    state: object
    stack: Stack
    sink: MemoryCache | None = None
    fingerprint: str | None = None


class Reader:
    """Not a module, so that nothing which walks a model to train, adapt or save it finds the frozen weights."""

    # The installed package sets this to find its CPU kernels, which do not travel to the Hub.
    compiler: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, model: PreTrainedModel, layout: Layout, name: str, weight_bits: int | None = None) -> None:
        self.model, self.layout, self.name, self.weight_bits = model, layout, name, weight_bits
        self.checkpoints = False
        self._adapted: WeakKeyDictionary[MemoryCache, Stack] = WeakKeyDictionary()
        self.layer_passes = 0  # of one token through one layer, forward or back: by these a trainer measures its speed
        self._known = _Known(weights_state(model), Stack.of(model))
        if weight_bits not in (None, 8):
            raise ValueError(f"weight_bits is 8, or None for the exact weights, not {weight_bits}.")
        if weight_bits and not self.compiled:
            raise ValueError("weight_bits needs the CPU kernels of the installed package, brillm-pic[fast].")

    def refresh(self) -> None:
        """Notice weights that have moved or changed. It takes a millisecond, so it starts a call, and not a step."""
        if (state := weights_state(self.model)) != self._known.state:
            self._known = _Known(state, Stack.of(self.model))

    @property
    def stack(self) -> Stack:
        return self._known.stack

    @property
    def compiled(self) -> Any:
        """The stack as CPU kernels, or None."""
        compiler, known = Reader.compiler, self._known
        return compiler and compiler(self.model, known.state, known.stack, self.weight_bits)

    def _kernels(self) -> Any:
        return None if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") else self.compiled

    def run(
        self,
        run: Pass,
        hidden: Tensor,
        wanted: Tensor | None,
        observe: Observer | None = None,
        ahead: int = 0,
        depth: int | None = None,
    ) -> Tensor:
        """`Pass.run` over the first `depth` layers, or all."""
        self.count(hidden, len(self.stack.layers[:depth]), wanted)
        if kernels := self._kernels():
            return kernels.run(run, len(self.stack.layers[:depth]), hidden, wanted, observe, ahead)
        stack, is_whole = self._stack_for(run.cache), wanted is None and observe is None and depth is None
        if run.cache.planned and is_whole and (step := step_for(run, stack, hidden)):
            return step(run, hidden)
        return run.run(stack.layers[:depth], hidden, wanted, observe, ahead, self.checkpoints)

    def _stack_for(self, cache: MemoryCache) -> Stack:
        if cache.adapter is None:
            return self.stack
        if cache not in self._adapted:
            self._adapted[cache] = self.stack.adapted(cache.adapter)
        return self._adapted[cache]

    def count(self, hidden: Tensor, layers: int, wanted: Tensor | None) -> None:
        finished = len(hidden) * (layers - 1) + len(hidden if wanted is None else wanted)
        self.layer_passes += finished * (2 if torch.is_grad_enabled() else 1)

    def logits(self, states: Tensor) -> Tensor:
        return (self._kernels() or self.stack).head(states)

    @property
    def fingerprint(self) -> str:
        self.refresh()
        known = self._known
        known.fingerprint = known.fingerprint or fingerprint(self.model, self.layout.identity)
        return known.fingerprint

    def tensor(self, numbers: Sequence[int]) -> Tensor:
        return send(torch.tensor(numbers, dtype=torch.long), self.model.device)

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    @property
    def window(self) -> int:
        return count_positions(self.model.config)

    def check(self, rows: Sequence[Sequence[Part]], reserved: Sequence[int]) -> None:
        """Refuse another decoder's memory, and a row that would not leave its `reserved` positions in the window."""
        memories = [part for parts in rows for part in parts if isinstance(part, Memory)]
        identity = (self.name, self.fingerprint) if memories else ()
        for memory in memories:
            memory.check_decoder(*identity)
        for parts, count in zip(rows, reserved, strict=True):
            context = [part for part in parts if part is not self.layout.sink]
            check_window(self.window, context, count + sum(map(len, parts)) - sum(map(len, context)))

    def open(self, rows: Sequence[Insertions]) -> MemoryCache:
        """A cache that has read nothing, with the rows' kv memories in place. Rows that read the same share them."""
        self.refresh()
        return self._open(rows)

    def _open(self, rows: Sequence[Insertions]) -> MemoryCache:
        contexts: dict[tuple[tuple[int, Memory], ...], int] = {}
        opened = []
        for insertions in rows:
            shifts = accumulate((len(part) for _, part in insertions), initial=0)
            placed = tuple(
                (at + shift, part) for (at, part), shift in zip(insertions, shifts, strict=False) if is_kv(part)
            )
            skips = tuple((at + len(memory), memory.num_tokens - len(memory)) for at, memory in placed)
            opened.append(Row(tuple(insertions), contexts=(contexts.setdefault(placed, len(contexts)),), skips=skips))
        layers, like = self.stack.layers, self.model.get_input_embeddings().weight
        shared = []
        if any(contexts):
            shared.append(shared_cells(list(contexts), self.stack, like))
        else:
            opened = [replace(row, contexts=()) for row in opened]
        return MemoryCache(len(layers), opened, shared, like.device, id(self.model))

    def prefill(self, rows: Sequence[Sequence[Part]], refresh: bool = True) -> MemoryCache:
        """A cache that has read each row's parts. To `refresh` waits for the device, so a loop does it only once."""
        cache = (self.open if refresh else self._open)([[(0, part) for part in parts] for parts in rows])
        self.read(cache, [[] for _ in rows], keep=0)
        return cache

    def read(
        self, cache: MemoryCache, rows: Sequence[Text], keep: int | None = None, observe: Observer | None = None
    ) -> Tensor:
        """Read each row's tokens, and what is inserted among them, after what the cache holds.

        Returns the last states of each row's last `keep` tokens, or of all, end to end. `observe` sees the same
        tokens in each layer.
        """
        lines = []
        for number, given in enumerate(rows):
            parts, cache.rows[number] = cache.rows[number].advance(given)
            lines.append(_Line.of(parts, keep))
        sink = self.layout.sink
        if not cache.positions.shape[1] and all(line.starts_with(sink) for line in lines):
            self.start_with_sink(cache)
            lines = [line[len(sink) :] for line in lines]
        width = max(len(line.positions) for line in lines)
        step = max(width, 1) if observe or torch.is_grad_enabled() else PASS_COLUMNS
        if width <= step:
            return self._pass(cache, lines, 0, observe)
        states: list[list[Tensor]] = [[] for _ in lines]
        for start in range(0, width, step):
            pieces = [line[start : start + step] for line in lines]
            hidden = self._pass(cache, pieces, max(width - start - step, 0), None)
            for own, new in zip(states, hidden.split([sum(piece.wanted) for piece in pieces]), strict=True):
                own.append(new)
        return torch.cat([piece for own in states for piece in own])

    def _pass(self, cache: MemoryCache, lines: list["_Line"], ahead: int, observe: Observer | None) -> Tensor:
        like, stack = self.model.get_input_embeddings().weight, self.stack
        if not (positions := [position for line in lines for position in line.positions]):
            return like[:0]
        hidden = self._embed_all([piece for line in lines for piece in line.pieces]).to(like)
        flags = [flag for line in lines for flag in line.wanted]
        wanted = None if all(flags) else self.tensor([at for at, flag in enumerate(flags) if flag])
        watch = observe
        if observe and wanted is not None:
            watch = lambda layer, *states: observe(layer, *(x[wanted] for x in states))  # noqa: E731
        packing = Packing([len(line.positions) for line in lines], like.device)
        firsts = [line.positions[0] if line.positions else torch.inf for line in lines]
        run = Pass(cache, packing, self.tensor(positions), firsts=firsts)
        return stack.norm(self.run(run, hidden, wanted, watch, ahead))

    def _embed_all(self, pieces: list[Text]) -> Tensor:
        """The pieces end to end, with one look-up for all of their ids."""
        lists = [piece for piece in pieces if isinstance(piece, list)]
        words = self.embed(self.tensor([token for piece in lists for token in piece]))
        if len(lists) == len(pieces):
            return words
        looked_up = iter(words.split(list(map(len, lists))))
        return torch.cat([next(looked_up) if isinstance(piece, list) else piece.to(words) for piece in pieces])

    def start_with_sink(self, cache: MemoryCache) -> None:
        """Give the rows of an empty cache the sink's keys and values, which are computed once."""
        known, rows = self._known, len(cache.rows)
        if known.sink is None:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.model.device.type, enabled=False):
                sink = MemoryCache(len(known.stack.layers), [Row()], [], self.model.device)
                self._pass(sink, [_Line.of([(0, self.layout.sink, False)], 0)], 0, None)
                known.sink = sink
        cache.positions = known.sink.positions.expand(rows, -1)
        for layer, states in zip(cache.layers, known.sink.layers, strict=False):
            layer.hold(*(x.expand(rows, -1, -1, -1) for x in (states.keys, states.values)))


def is_kv(part: Part) -> TypeGuard[Memory]:
    return isinstance(part, Memory) and part.carrier == "kv"


@dataclass(frozen=True)
class _Line:
    """What one row puts through the layers: its pieces, and for each token the position and whether it is wanted."""

    pieces: list[Text]
    positions: list[int]
    wanted: list[bool]

    @classmethod
    def of(cls, parts: Sequence[tuple[int, Part, bool]], keep: int | None) -> "_Line":
        line = cls([], [], [])
        for position, part, is_given in parts:
            if not is_kv(part):  # its cells are in the cache already
                line.pieces.append(part.embeddings if isinstance(part, Memory) else part)
                line.positions.extend(range(position, position + len(part)))
                line.wanted.extend([is_given] * len(part))
        if keep is not None:
            given = [at for at, is_given in enumerate(line.wanted) if is_given]
            for at in given[: max(len(given) - keep, 0)]:
                line.wanted[at] = False
        return line

    def starts_with(self, ids: list[int]) -> bool:
        """Whether these come first, and none of their states is wanted."""
        first = self.pieces[0] if self.pieces else None
        is_same = isinstance(first, list) and first[: len(ids)] == ids
        return is_same and self.positions[0] == 0 and not any(self.wanted[: len(ids)])

    def __getitem__(self, columns: slice) -> "_Line":
        start, stop, _ = columns.indices(len(self.positions))
        firsts = accumulate(map(len, self.pieces), initial=0)
        cut = [piece[max(start - at, 0) : max(stop - at, 0)] for piece, at in zip(self.pieces, firsts, strict=False)]
        return _Line([piece for piece in cut if len(piece)], self.positions[columns], self.wanted[columns])
