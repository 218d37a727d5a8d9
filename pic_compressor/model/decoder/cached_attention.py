"""What a decoder's attention modules call during a pass: it adds their keys and values to the cache, and reads it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..attention.architecture import Architecture, AttentionLayer
from ..attention.pages import HIDDEN, Pages
from ..attention.reference import PageQueries, attend
from ..attention.rotation import Rotary, Rotation
from ..attention.transfers import send
from .passes import Pass


class Attention(Protocol):
    """All states are (tokens, heads, head size)."""

    @property
    def position_ids(self) -> Tensor:
        """(tokens,), as the decoder's modules take them."""

    def store(self, layer: AttentionLayer, keys: Tensor, values: Tensor) -> None: ...

    def read(self, layer: AttentionLayer, queries: Tensor) -> Tensor: ...


class CachedAttention:
    """The `Attention` of any pass. With `checkpoints`, it is computed again for the backward pass."""

    def __init__(self, forward: Pass, architecture: Architecture, checkpoints: bool = False) -> None:
        self.forward, self.cache, self.packing = forward, forward.cache, forward.packing
        self.is_movable, self.checkpoints = architecture.is_movable, checkpoints
        self._has_skips = any(row.skips for row in self.cache.rows)
        # What layers of one kind have in common:
        self._rotations: dict[Rotary, Rotation] = {}
        self._biases: dict[tuple[int | None, bool, int, torch.device], Tensor] = {}
        self._readers: dict[tuple[int | None, int, torch.device], Tensor] = {}

    @property
    def position_ids(self) -> Tensor:
        """Absolute positions count the text's tokens, as they did when a memory was written."""
        return self.forward.positions if self.is_movable else self._in_tokens[1].round().long()

    def store(self, layer: AttentionLayer, keys: Tensor, values: Tensor) -> None:
        padded = (self.packing.pad(states).transpose(1, 2) for states in (self._turned(layer, keys), values))
        self.cache.layers[layer.cache_index].update(*padded, ahead=self.forward.ahead)

    def read(self, layer: AttentionLayer, queries: Tensor) -> Tensor:
        held, rows = self.cache.layers[layer.cache_index], len(self.cache.rows)
        readers, bias = self._readers_of(None, layer).unflatten(0, (rows, -1)), self._token_bias(layer)
        pages = Pages(held.keys, held.values, readers[..., 0], self.cache.positions[:, None, None], bias)
        shared = [self._shared_queries(number, layer, queries.dtype) for number in range(len(self.cache.shared))]
        arguments = self._turned(layer, queries), layer, PageQueries(pages, readers, bias), [x for x in shared if x]
        if self.checkpoints and torch.is_grad_enabled():
            return checkpoint(attend, *arguments, use_reentrant=False)
        return attend(*arguments)

    @cached_property
    def _in_tokens(self) -> tuple[Tensor, Tensor]:
        columns = self.cache.in_tokens(self.cache.positions)
        return columns, self.packing.pack(columns[:, -self.packing.shape[1] :])

    def _positions(self, layer: AttentionLayer) -> tuple[Tensor, Tensor]:
        """Of the rows' columns, and of the new tokens. In a sliding layer, a memory is as long as its text."""
        return self._in_tokens if layer.window else (self.cache.positions, self.forward.positions.float())

    def _turned(self, layer: AttentionLayer, states: Tensor) -> Tensor:
        """From the positions that the modules were given, to those that the layer counts."""
        if not (layer.window and self._has_skips):
            return states
        if layer.rotary not in self._rotations:
            self._rotations[layer.rotary] = layer.rotary.by((self._in_tokens[1] - self.forward.positions)[:, None])
        return self._rotations[layer.rotary](states)

    def _token_bias(self, layer: AttentionLayer) -> Tensor:
        """(rows, 1, width × group, columns), which hides what the new tokens do not see of their rows' own."""
        kind = layer.window, layer.is_chunked, layer.group, layer.device
        if kind not in self._biases:
            columns, visible = self._positions(layer)[0], self.forward.visible
            if visible is None:
                visible = layer.sees(columns[:, -self.packing.shape[1] :, None], columns[:, None])
            if self.forward.branches is not None:
                asking = self.packing.pad(self.forward.branches)
                cells = F.pad(asking, (columns.shape[1] - asking.shape[1], 0))[:, None]
                visible = visible & ((cells == 0) | (cells == asking[..., None]))
            bias = torch.where(visible, 0.0, HIDDEN)[:, None].repeat_interleave(layer.group, dim=2)
            self._biases[kind] = bias.to(layer.device)
        return self._biases[kind]

    def _readers_of(self, number: int | None, layer: AttentionLayer) -> Tensor:
        """`readers_of` the cache's `shared[number]`, or of the rows' own tokens."""
        kind, rows = (number, layer.kv_heads, layer.device), self.cache.rows
        if kind not in self._readers:
            contexts = range(len(rows)) if number is None else [row.contexts[number] for row in rows]
            count = len(rows) if number is None else len(self.cache.shared[number].ends)
            self._readers[kind] = readers_of(self.packing.lengths, contexts, count, layer.kv_heads, layer.device)
        return self._readers[kind]

    def _shared_queries(self, number: int, layer: AttentionLayer, dtype: torch.dtype) -> PageQueries | None:
        shared = self.cache.shared[number]
        pages = shared.layers[layer.cache_index]
        readers, bias = self._readers_of(number, layer)[pages.owners], pages.bias
        if not readers.numel():
            return None
        lengths = None if torch.is_grad_enabled() else pages.lengths  # flash attention's have no gradient
        if layer.window or self.forward.is_amid(number):
            positions = F.pad(self._positions(layer)[1], (0, 1), value=torch.inf).to(layer.device)
            asking = positions[readers // layer.kv_heads].repeat_interleave(layer.group, dim=-1)
            cells = shared.in_tokens if layer.window and shared.in_tokens is not None else pages.positions
            bias, lengths = torch.where(layer.sees(asking[..., None], cells.to(layer.device)), bias, HIDDEN), None
        return PageQueries(pages.widened(layer.rotary, dtype), readers, bias, lengths)


def readers_of(lengths: Sequence[int], contexts: Sequence[int], count: int, heads: int, device: torch.device) -> Tensor:
    """(contexts × kv heads, readers): the queries that read each of `count` contexts, from rows of those lengths."""
    tokens: list[list[int]] = [[] for _ in range(count)]
    for context, end, length in zip(contexts, accumulate(lengths), lengths, strict=True):
        tokens[context] += range(end - length, end)
    total, width = sum(lengths), max(map(len, tokens))
    table = torch.tensor([readers + [total] * (width - len(readers)) for readers in tokens])
    queries = (table[:, None] * heads + torch.arange(heads)[:, None]).clamp(max=total * heads)
    return send(queries.flatten(0, 1), device)
