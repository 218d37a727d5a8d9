"""Lets rows join and leave a running cache. A row's memories are never copied, and go when it does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..model.attention.cache import MemoryCache, Row, Shared

LONG_COLUMNS = 256  # a longer prompt becomes shared cells, so that no other row is padded to its length


@dataclass(eq=False)
class Seat:
    """Where a reply's own tokens are now: the last columns of `row`. It reads the first context of each `shared`."""

    cache: MemoryCache
    row: int
    shared: list[Shared]


def seats_after(prompt: MemoryCache, count: int) -> list[Seat]:
    """Seats for `count` replies, from a cache of one row that has read their prompt."""
    if count > 1 or prompt.positions.shape[1] > LONG_COLUMNS:
        prompt = prompt.fork([0] * count)
    return [Seat(prompt, row, prompt.shared) for row in range(count)]


def join(seats: Sequence[Seat]) -> MemoryCache:
    """Move the seats into one new cache, in order. Own tokens are padded on the left, to the longest row's."""
    shared = list({id(own): own for seat in seats for own in seat.shared}.values())
    rows = []
    for number, seat in enumerate(seats, 1):
        # Where the cells are another's, a row has an empty context to itself, and so adds no reader to any page.
        contexts = tuple(0 if any(own is mine for mine in seat.shared) else number for own in shared)
        held = seat.cache.rows[seat.row]
        rows.append(Row(position=held.position, contexts=contexts, skips=held.skips))
    widened = [replace(own, ends=[own.ends[0], *[0] * len(seats)]) for own in shared]
    first = seats[0].cache
    cache = MemoryCache(len(first.layers), rows, widened, first.positions.device)
    _copy_tokens(seats, cache)
    for row, seat in enumerate(seats):
        seat.cache, seat.row = cache, row
    return cache


def _copy_tokens(seats: Sequence[Seat], cache: MemoryCache) -> None:
    counts = [int(seat.cache.positions[seat.row].isfinite().sum()) for seat in seats]
    filled = [(row, seat, count) for row, (seat, count) in enumerate(zip(seats, counts, strict=True)) if count]
    if not filled:
        return
    cache.positions = cache.positions.new_full((len(seats), max(counts)), torch.inf)
    for row, seat, count in filled:
        cache.positions[row, -count:] = seat.cache.positions[seat.row, -count:]
    for depth, layer in enumerate(cache.layers):
        like = filled[0][1].cache.layers[depth].keys
        keys, values = like.new_zeros(2, len(seats), like.shape[1], max(counts), like.shape[3])
        for row, seat, count in filled:
            old = seat.cache.layers[depth]
            keys[row, :, -count:] = old.keys[seat.row, :, -count:]
            values[row, :, -count:] = old.values[seat.row, :, -count:]
        layer.hold(keys, values)
