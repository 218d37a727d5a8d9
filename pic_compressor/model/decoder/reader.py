"""Runs a frozen decoder over any mix of text and memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..attention.architecture import Architecture
from ..attention.cache import MemoryCache, Row
from ..attention.packing import Packing
from ..attention.transfers import send
from ..inputs.layout import Layout, Part, Text
from ..memory.memory import Memory
from .backend import Backend
from .cached_attention import CachedAttention
from .fingerprint import fingerprint
from .lazy_weights import has_lazy_weights, load
from .lines import Line, is_kv
from .loaded import Loaded, lasting_tensors
from .modules import Decoder
from .passes import Observer, Pass
from .window import check_sizes, check_window

Insertions = Sequence[tuple[int, Part]]  # each part, after the number of given tokens that come before it

PASS_COLUMNS = 512  # a longer text is read in passes, which bounds the activations and the mask

_refreshed: ContextVar[tuple["Reader", ...]] = ContextVar("refreshed", default=())


class Reader:
    """Not a module, so that nothing which walks a model to train, adapt or save it finds the frozen weights."""

    def __init__(self, model: PreTrainedModel, layout: Layout, name: str, weight_bits: int | None = None) -> None:
        if weight_bits not in (None, 8, 16):
            raise ValueError(f"weight_bits is 8 or 16, or None for the exact weights, not {weight_bits}.")
        self.model, self.layout, self.name, self.weight_bits = model, layout, name, weight_bits
        self.checkpoints = False
        self.layer_passes = 0  # of one token through one layer, forward or back: by these a trainer measures its speed
        self._loaded = Loaded.of(model, name, weight_bits, with_trial=True)
        if weight_bits:
            _ = self.backend  # refuses now, if none can round the weights

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._loaded = Loaded.of(self.model, self.name, self.weight_bits, with_trial=False)

    def refresh(self) -> None:
        """Notice changed weights, modules and hooks. It takes milliseconds, so it starts a call, and not a step."""
        if self in _refreshed.get():
            return
        before = self._loaded
        has_same_weights, has_same_wiring = before.snapshot.compare()
        if not (has_same_weights and has_same_wiring):
            self._loaded = Loaded.of(self.model, self.name, self.weight_bits, with_trial=False)
            self._loaded.fingerprint = before.fingerprint if has_same_weights else None

    def load_weights(self) -> None:
        """Bring into memory, in float32, the weights that were left in their files for the CPU kernels to read."""
        if has_lazy_weights(self.model):
            for weight in self.model.parameters():
                load(weight)
            self.refresh()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Refresh now, and not again within: one call of a user's looks at the weights once."""
        self.refresh()
        token = _refreshed.set((*_refreshed.get(), self))
        try:
            yield
        finally:
            _refreshed.reset(token)

    @property
    def decoder(self) -> Decoder:
        return self._loaded.decoder

    @property
    def architecture(self) -> Architecture:
        return self.decoder.architecture

    @property
    def config(self) -> PreTrainedConfig:
        """That of the text model, also if `model` is multimodal."""
        return self.decoder.config

    @property
    def window(self) -> int:
        return self.architecture.positions

    @property
    def can_move(self) -> bool:
        """Whether a kv memory can be read at another position than it was written at."""
        return self.architecture.is_movable

    @property
    def backend(self) -> Backend | None:
        return self._loaded.backend

    @property
    def cell_dtype(self) -> torch.dtype:
        """That of its kv memories, outside training: the decoder's, unless its backend prefers another."""
        backend = None if torch.is_autocast_enabled("cpu") else self.backend
        return getattr(backend, "cell_dtype", self.decoder.dtype)

    @property
    def fingerprint(self) -> str:
        self.refresh()
        loaded = self._loaded
        loaded.fingerprint = loaded.fingerprint or fingerprint(self.model, self.layout.identity)
        return loaded.fingerprint

    def tensor(self, numbers: Sequence[int]) -> Tensor:
        return send(torch.tensor(numbers, dtype=torch.long), self.decoder.device)

    def embed(self, ids: Tensor) -> Tensor:
        return self.decoder.embed(ids)

    def run(self, forward: Pass, embeddings: Tensor) -> Tensor:
        """The last states of the pass's wanted tokens, from (tokens, hidden)."""
        if embeddings.shape[1] != (size := self.architecture.embedding_size):
            raise ValueError(f"The decoder takes embeddings of {size} numbers, not {embeddings.shape[1]}.")
        layers = (forward.depth or self.architecture.depth) - (not forward.needs_states)
        self.layer_passes += len(embeddings) * layers * (2 if torch.is_grad_enabled() else 1)
        if (backend := self._backend_now()) and (states := backend.run(forward, embeddings)) is not None:
            return states
        attention = CachedAttention(forward, self.architecture, self.checkpoints)
        return self.decoder.run(forward, embeddings, attention, self.checkpoints)

    def logits(self, states: Tensor) -> Tensor:
        if (backend := self._backend_now()) and (logits := backend.logits(states)) is not None:
            return logits
        return self.decoder.logits(states)

    def _backend_now(self) -> Backend | None:
        """The CPU's kernels have neither gradients nor autocast, and no backend has activation checkpoints."""
        if self.decoder.device.type != "cpu":
            return None if self.checkpoints and torch.is_grad_enabled() else self.backend
        return None if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") else self.backend

    def check(self, rows: Sequence[Sequence[Part]], reserved: Sequence[int]) -> None:
        """Refuse another decoder's memory, and a row that would not leave its `reserved` positions in the window."""
        self.check_memories([part for parts in rows for part in parts if isinstance(part, Memory)])
        for parts, count in zip(rows, reserved, strict=True):
            if self.can_move or not any(map(is_kv, parts)):
                context = [part for part in parts if part is not self.layout.sink]
                check_window(self.window, context, count + sum(map(len, parts)) - sum(map(len, context)))
            else:
                check_sizes(self.window, [], count + sum(map(self.positions_of, parts)))

    def check_memories(self, memories: Sequence[Memory]) -> None:
        identity = (self.name, self.fingerprint) if memories else ()
        for memory in memories:
            memory.check_decoder(*identity)
            self.architecture.check_memory(memory)

    def positions_of(self, part: Part) -> int:
        """How much of the window it takes. With absolute positions, a kv memory takes as much as its text."""
        return part.num_tokens if is_kv(part) and not self.can_move else len(part)

    def open(self, rows: Sequence[Insertions]) -> MemoryCache:
        """A cache that has read nothing, with the rows' kv memories in place. Rows that read the same share them."""
        self.refresh()
        decoder, placed = self.decoder, list(map(self._place, rows))
        shared, contexts = self._loaded.placed_cells.open(placed, self.architecture)
        opened = []
        for insertions, memories, numbers in zip(rows, placed, contexts, strict=True):
            skips = tuple((at + len(memory), memory.text_positions - len(memory)) for at, memory in memories)
            opened.append(Row(tuple(insertions), contexts=numbers, skips=skips))
        return MemoryCache(len(self.architecture.cached), opened, shared, decoder.device, id(self.model))

    def _place(self, insertions: Insertions) -> tuple[tuple[int, Memory], ...]:
        """Each kv memory, after the position at which it starts."""
        placed, inserted, as_text = [], 0, 0
        for at, part in insertions:
            if is_kv(part):
                self.architecture.check_memory(part)
                if not self.can_move and part.position != at + as_text:
                    raise ValueError(
                        f"{self.name} has absolute positions, so a memory is read only where it was written: alone, "
                        f"at the start of the prompt. This one was written at position {part.position}, and stands at "
                        f"{at + as_text}. Compress all of the text as one, and put the question after it."
                    )
                placed.append((at + inserted, part))
            inserted, as_text = inserted + len(part), as_text + self.positions_of(part)
        return tuple(placed)

    def prefill(self, rows: Sequence[Sequence[Part]]) -> MemoryCache:
        """A cache that has read each row's parts."""
        cache = self.open([[(0, part) for part in parts] for parts in rows])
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
            lines.append(Line.of(parts, keep))
        sink = self.layout.sink
        can_reuse_sink = not (cache.positions.shape[1] or self.decoder.has_hooks)  # a hook may act anew at each call
        if can_reuse_sink and all(line.starts_with(sink) for line in lines):
            self._start_with_sink(cache)
            lines = [line[len(sink) :] for line in lines]
        width = max(map(len, lines))
        if width <= PASS_COLUMNS or observe or torch.is_grad_enabled():
            return self._read_lines(cache, lines, observe)
        states: list[list[Tensor]] = [[] for _ in lines]
        for start in range(0, width, PASS_COLUMNS):
            pieces = [line[start : start + PASS_COLUMNS] for line in lines]
            hidden = self._read_lines(cache, pieces, ahead=max(width - start - PASS_COLUMNS, 0))
            for earlier, new in zip(states, hidden.split([sum(piece.wanted) for piece in pieces]), strict=True):
                earlier.append(new)
        return torch.cat([piece for pieces in states for piece in pieces])

    def _read_lines(
        self, cache: MemoryCache, lines: list[Line], observe: Observer | None = None, ahead: int = 0
    ) -> Tensor:
        states = self._pass(cache, lines, observe, ahead) if any(lines) else self.embed(self.tensor([]))
        for number, line in enumerate(lines):
            if line.restarts and line.restarts[-1][0] == len(line):  # no token has followed its last memory
                cache.rows[number] = replace(cache.rows[number], state=line.restarts[-1][1])
        return states

    def _pass(self, cache: MemoryCache, lines: list[Line], observe: Observer | None, ahead: int) -> Tensor:
        flags = [flag for line in lines for flag in line.wanted]
        wanted = None if all(flags) else self.tensor([at for at, flag in enumerate(flags) if flag])
        watch = observe
        if observe and wanted is not None:
            watch = lambda layer, hidden, inputs: observe(layer, hidden[wanted], inputs[wanted])  # noqa: E731
        forward = Pass(
            cache,
            Packing(list(map(len, lines)), self.decoder.device),
            self.tensor([position for line in lines for position in line.positions]),
            wanted=wanted,
            depth=None if observe or any(flags) else self.architecture.cached_depth,
            observe=watch,
            firsts=[line.positions[0] if line else torch.inf for line in lines],
            restarts=[line.restarts for line in lines],
            ahead=ahead,
        )
        return self.run(forward, self._embed_all([piece for line in lines for piece in line.pieces]))

    def _embed_all(self, pieces: list[Text]) -> Tensor:
        """The pieces end to end, with one look-up for all of their ids."""
        lists = [piece for piece in pieces if isinstance(piece, list)]
        words = self.embed(self.tensor([token for piece in lists for token in piece]))
        if len(lists) == len(pieces):
            return words
        looked_up = iter(words.split(list(map(len, lists))))
        return torch.cat([next(looked_up) if isinstance(piece, list) else piece.to(words) for piece in pieces])

    def _start_with_sink(self, cache: MemoryCache) -> None:
        """Give the rows of an empty cache what the sink leaves, which is computed once."""
        loaded, rows = self._loaded, len(cache.rows)
        if loaded.sink is None:
            with lasting_tensors(self.decoder.device):
                sink, ids = MemoryCache(len(cache.layers), [Row()], [], self.decoder.device), self.layout.sink
                self._pass(sink, [Line([ids], list(range(len(ids))), [False] * len(ids))], None, 0)
                loaded.sink = sink
        cache.positions = loaded.sink.positions.expand(rows, -1)
        cache.rows = [replace(row, state=loaded.sink.rows[0].state) for row in cache.rows]
        for layer, held in zip(cache.layers, loaded.sink.layers, strict=True):
            layer.hold(held.keys.expand(rows, -1, -1, -1), held.values.expand(rows, -1, -1, -1))
