"""One pass of new tokens through a decoder's layers, reading and filling a cache."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..attention.cache import MemoryCache, Shared
from ..attention.packing import Packing
from ..attention.pages import HIDDEN, Pages
from ..attention.reference import Reading, attend
from ..attention.rotation import Rotation
from ..attention.transfers import send
from .layers import Layer

Observer = Callable[[int, Tensor, Tensor], None]  # a layer's number, its input, and that input normalised


class Pass:
    """`packing.lengths[r]` tokens join row r of `cache`, at packed `positions`.

    A token sees what stands at or before its position. `visible`, (rows, width, own columns with these), says
    otherwise for the row's own tokens. `firsts` gives each row's first new position, which may precede shared cells;
    without it, all the tokens follow them. With packed `branches`, a token sees only those of its own number or of 0.
    """

    def __init__(
        self,
        cache: MemoryCache,
        packing: Packing,
        positions: Tensor,
        visible: Tensor | None = None,
        firsts: Sequence[float] = (),
        branches: Tensor | None = None,
    ) -> None:
        self.cache, self.packing, self.positions = cache, packing, positions.float()
        self.visible, self.firsts, self.branches = visible, firsts, branches
        cache.positions = torch.cat([cache.positions, packing.pad(self.positions, torch.inf)], dim=1)
        self._clocks: dict[int | None, tuple[Tensor, Tensor]] = {}

    def clock(self, window: int | None) -> tuple[Tensor, Tensor]:
        """The positions of the rows' own columns and of the new tokens, packed, for layers with that window."""
        if window not in self._clocks:
            columns = self.cache.in_tokens(self.cache.positions) if window else self.cache.positions
            self._clocks[window] = columns, self.packing.pack(columns[:, -self.packing.shape[1] :])
        return self._clocks[window]

    def is_amid(self, number: int) -> bool:
        """Whether a token precedes a memory among the cache's `shared[number]`."""
        ends, rows = self.cache.shared[number].ends, self.cache.rows
        return any(first < ends[row.contexts[number]] for first, row in zip(self.firsts, rows, strict=False))

    def run(
        self,
        layers: Sequence[Layer],
        hidden: Tensor,
        wanted: Tensor | None = None,
        observe: Observer | None = None,
        ahead: int = 0,
        checkpoints: bool = False,
    ) -> Tensor:
        """The last layer's output for the tokens at the indices `wanted`, or for all. `hidden` is (tokens, hidden).

        Where none is wanted, the pass ends with the last layer's keys and values. `ahead` counts the columns that are
        known to follow. With `checkpoints`, activations are computed again for the backward pass. States follow the
        layers from device to device; what is observed or returned is on the device where they began.
        """
        call: Any = _call_again_for_gradients if checkpoints and torch.is_grad_enabled() else _call
        turn, readings = functools.cache(self._turn), None
        home = device = hidden.device
        for index, layer in enumerate(layers):
            if layer.device != device:
                hidden, device = hidden.to(layer.device), layer.device
            inputs, query, key, value = call(
                layer.begin, hidden, turn(layer.frequencies, layer.rotary_gain, layer.window)
            )
            if observe:
                observe(index, hidden.to(home), inputs.to(home))
            self.cache.layers[index].update(*(self.packing.pad(x).transpose(1, 2) for x in (key, value)), ahead=ahead)
            chosen = wanted.to(device) if index == len(layers) - 1 and wanted is not None else None
            if chosen is not None and not len(chosen):
                return hidden[:0].to(home)
            readings = readings or self._readings(layers, key.shape[1], query.shape[1] // key.shape[1])
            hidden = call(_attend_and_finish, layer, hidden, query, *next(readings), chosen)
        return hidden.to(home)

    def _turn(self, frequencies: Tensor, gain: float, window: int | None) -> Rotation:
        return Rotation.by(self.clock(window)[1][:, None], frequencies, gain)

    def _readings(self, layers: Sequence[Layer], heads: int, group: int) -> Iterator[tuple[Reading, list[Reading]]]:
        """For each layer in turn, once it holds the new tokens: who reads the own pages, and who the shared ones."""
        cache, rows = self.cache, range(len(self.cache.rows))
        table = readers_of(self.packing.lengths, rows, len(rows), heads, self.positions.device)
        owners, positions = torch.arange(len(rows) * heads).view(-1, heads), cache.positions[:, None, None]
        masks = {
            (window, device): (table.unflatten(0, (-1, heads)).to(device), self._own_bias(window, group).to(device))
            for window, device in {(layer.window, layer.device) for layer in layers}
        }
        shared = [self._shared_readings(number, own, layers, heads, group) for number, own in enumerate(cache.shared)]
        for layer, held, *others in zip(layers, cache.layers, *shared, strict=False):
            readers, bias = masks[layer.window, layer.device]
            own = Reading(Pages(held.keys, held.values, owners, positions, bias), readers, bias)
            yield own, [reading for reading in others if reading.readers.numel()]

    def _own_bias(self, window: int | None, group: int) -> Tensor:
        columns, visible = self.clock(window)[0], self.visible
        if visible is None:
            visible = _sees(columns[:, -self.packing.shape[1] :, None], columns[:, None], window)
        if self.branches is not None:
            asking = self.packing.pad(self.branches)
            cells = torch.nn.functional.pad(asking, (columns.shape[1] - asking.shape[1], 0))[:, None]
            visible = visible & ((cells == 0) | (cells == asking[..., None]))
        return torch.where(visible, 0.0, HIDDEN)[:, None].repeat_interleave(group, dim=2)

    def _shared_readings(
        self, number: int, shared: Shared, layers: Sequence[Layer], heads: int, group: int
    ) -> Iterator[Reading]:
        dtype = self.cache.layers[0].keys.dtype
        contexts = [row.contexts[number] for row in self.cache.rows]
        table = readers_of(self.packing.lengths, contexts, len(shared.ends), heads, self.positions.device)
        tables = {device: table.to(device) for device in {layer.device for layer in layers}}
        is_amid = self.is_amid(number)
        learns = torch.is_grad_enabled()  # the flash kernel's `seqused_k` has no gradient
        for layer, pages in zip(layers, shared.layers, strict=False):
            readers, bias, lengths = tables[layer.device][pages.owners], pages.bias, None if learns else pages.lengths
            if is_amid or layer.window:
                positions = torch.nn.functional.pad(self.clock(layer.window)[1], (0, 1), value=torch.inf)
                asking = positions.to(layer.device)[readers // heads].repeat_interleave(group, dim=-1)
                cells = shared.in_tokens if layer.window and shared.in_tokens is not None else pages.positions
                is_seen = _sees(asking[..., None], cells.to(layer.device), layer.window)
                bias, lengths = torch.where(is_seen, bias, HIDDEN), None
            yield Reading(pages.widened(layer.frequencies, dtype), readers, bias, lengths)


def readers_of(lengths: Sequence[int], contexts: Sequence[int], count: int, heads: int, device: torch.device) -> Tensor:
    """(contexts × kv heads, readers): the queries that read each of `count` contexts, from rows of those lengths."""
    tokens: list[list[int]] = [[] for _ in range(count)]
    for context, end, length in zip(contexts, accumulate(lengths), lengths, strict=True):
        tokens[context] += range(end - length, end)
    total, width = sum(lengths), max(map(len, tokens))
    table = torch.tensor([own + [total] * (width - len(own)) for own in tokens])
    queries = (table[:, None] * heads + torch.arange(heads)[:, None]).clamp(max=total * heads)
    return send(queries.flatten(0, 1), device)


def _sees(asking: Tensor, cells: Tensor, window: int | None) -> Tensor:
    return (cells <= asking) & (cells > asking - window) if window else cells <= asking


def _attend_and_finish(
    layer: Layer, hidden: Tensor, query: Tensor, own: Reading, shared: list[Reading], wanted: Tensor | None
) -> Tensor:
    attended = attend(query, layer.scale, own, shared, layer.cap)
    return layer.finish(hidden, attended) if wanted is None else layer.finish(hidden[wanted], attended[wanted])


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _call_again_for_gradients(function: Callable[..., Any], *arguments: Any) -> Any:
    return checkpoint(function, *arguments, use_reentrant=False)
