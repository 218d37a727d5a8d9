"""A decoding step whose shapes and addresses never change, so that a GPU can replay it as one graph."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..attention.cache import MemoryCache
from ..attention.pages import HIDDEN, Pages
from ..attention.reference import Reading, attend
from ..attention.rotation import Rotation
from .graphs import Graph, can_record
from .layers import Projection, Stack
from .passes import Pass, readers_of

MOST_ROOM = 1024  # columns. Every step reads the empty ones too, so a longer reply is recorded again
PLAIN_STEPS = 4  # before a step is recorded: a short answer would not repay it
ALIGNMENT = 16  # of columns, for matrix products in 16 bits


def plan_steps(cache: MemoryCache, stack: Stack, count: int) -> None:
    """Say that up to `count` tokens will follow in each row, one at a time."""
    device = cache.positions.device
    is_fixed = can_record(device) and all(
        # Quantised projections may wait for the host, and a sliding layer's mask over shared cells moves.
        layer.device == device and not layer.window and all(type(p) is Projection for p in layer.projections.values())
        for layer in stack.layers
    )
    cache.step, cache.planned = None, count if is_fixed and count > PLAIN_STEPS + 1 else 0


def step_for(run: Pass, stack: Stack, hidden: Tensor) -> "FixedStep | None":
    """The cache's step, if this pass is one: at most a token for each row, after all that the row holds."""
    cache = run.cache
    if run.packing.shape[1] > 1 or run.visible is not None or not cache.layers[0].get_seq_length():
        return None
    if torch.is_grad_enabled() or torch.is_autocast_enabled(cache.positions.device.type):
        return None
    if any(map(run.is_amid, range(len(cache.shared)))):
        return None
    if cache.step is None or not cache.step.fits(cache, stack):
        cache.step = FixedStep(cache, stack, hidden, min(cache.planned, MOST_ROOM))
    cache.planned -= 1
    return cache.step


class FixedStep:
    """Reads a token in every row, and all the columns of the rows' buffers, of which `bias` hides the empty ones.

    It writes to the cache's own buffers, so any other pass may come between two steps.
    """

    def __init__(self, cache: MemoryCache, stack: Stack, hidden: Tensor, room: int) -> None:
        like, self.stack = cache.layers[0].keys, stack
        rows, heads, columns, _ = like.shape
        self.capacity, ones = -(-(columns + room) // ALIGNMENT) * ALIGNMENT, [1] * rows
        self.buffers = [layer.reserve(self.capacity) for layer in cache.layers]
        self.hidden = hidden.new_zeros(rows, hidden.shape[1])
        self.positions, self.column = cache.positions.new_zeros(rows, 1), like.new_zeros(1, dtype=torch.long)
        self.bias = cache.positions.new_zeros(rows, 1, 1, self.capacity)

        readers = readers_of(ones, range(rows), rows, heads, like.device).unflatten(0, (rows, heads))
        own = (Pages(keys, values, readers[..., 0], self.bias, self.bias) for keys, values in self.buffers)
        self.own = [Reading(pages, readers, self.bias) for pages in own]
        self.shared: list[list[Reading]] = [[] for _ in stack.layers]
        for number, shared in enumerate(cache.shared):
            table = readers_of(ones, [row.contexts[number] for row in cache.rows], len(shared.ends), heads, like.device)
            for readings, pages in zip(self.shared, shared.layers, strict=True):
                if pages.owners.numel():
                    readings.append(Reading(pages, table[pages.owners], pages.bias, pages.lengths))
        self.taken = 0
        self.graph: Graph | None = None

    def fits(self, cache: MemoryCache, stack: Stack) -> bool:
        is_held = all(layer.is_in(own) for layer, own in zip(cache.layers, self.buffers, strict=True))
        return is_held and stack is self.stack and cache.positions.shape[1] <= self.capacity

    def __call__(self, run: Pass, hidden: Tensor) -> Tensor:
        """As `Pass.run`. A row without a token reads zeros, into a column that is padding."""
        columns = run.cache.positions.shape[1]
        self.hidden.copy_(run.packing.pad(hidden)[:, 0])
        self.positions.copy_(run.packing.pad(run.positions))
        self.column.fill_(columns - 1)
        self.bias.fill_(HIDDEN)[:, 0, 0, :columns].masked_fill_(run.cache.positions < torch.inf, 0)
        if self.taken == PLAIN_STEPS:
            self.graph = Graph(self.compute, hidden.device)
        self.taken += 1
        states = (self.graph or self.compute)()
        for layer, (keys, _) in zip(run.cache.layers, self.buffers, strict=True):
            layer.extend(keys, (*keys.shape[:2], 1, keys.shape[3]), 0)
        return run.packing.pack(states[:, None])

    def compute(self) -> Tensor:
        """The last layer's output. Nothing here asks the device for a number."""
        hidden, first = self.hidden, self.stack.layers[0]
        usual = Rotation.by(self.positions, first.frequencies, first.rotary_gain)
        for layer, own, shared in zip(self.stack.layers, self.own, self.shared, strict=True):
            is_usual = layer.frequencies is first.frequencies and layer.rotary_gain == first.rotary_gain
            turn = usual if is_usual else Rotation.by(self.positions, layer.frequencies, layer.rotary_gain)
            _, query, key, value = layer.begin(hidden, turn)
            own.pages.keys.index_copy_(2, self.column, key[:, :, None])
            own.pages.values.index_copy_(2, self.column, value[:, :, None])
            widened = _widened(shared, layer.frequencies, key.dtype)
            hidden = layer.finish(hidden, attend(query, layer.scale, own, widened, layer.cap))
        return hidden


def _widened(readings: Sequence[Reading], frequencies: Tensor, dtype: torch.dtype) -> list[Reading]:
    return [replace(reading, pages=reading.pages.widened(frequencies, dtype)) for reading in readings]
