"""Reads a block of gathered cells for some queries, with a running softmax."""

import math
from typing import Any, NamedTuple

from .arithmetic import clear, exp
from .tiles import ROWS, float_tile
from .vectors import (
    LANES,
    LINE,
    SIDE,
    copies,
    get,
    get_whole,
    kernel,
    largest,
    load,
    load_float16,
    prefetch,
    put,
    store,
    total,
    transpose,
    where_above,
)

CELLS = 64  # in a block
FEW_QUERIES = 3  # that read cells where they lie. More are worth a copy, laid out for tiles
UNSEEN = -1e30  # as a logit, as in `Pages.bias`


class Workspace(NamedTuple):
    """A thread's arrays."""

    asked: int  # the number of queries
    group: int  # of them for each token
    size: int
    queries: int  # (queries, size), scaled
    read: int  # (queries, size)
    totals: int  # (queries, LANES)
    peaks: int
    asking: int  # the queries' positions
    keys: int  # (CELLS, size)
    values: int
    turned: int  # the keys as (size, CELLS)
    addresses: int  # (CELLS, 2) int64: where each cell's key and value lie
    bias: int
    positions: int
    logits: int  # (ROWS, CELLS)
    turn: int


@kernel
def workspace(at: int, tokens: int, group: int, size: int) -> Workspace:
    room = -(-tokens * group // LANES) * LANES
    totals = at + 2 * room * size
    peaks = totals + room * LANES
    keys, block = peaks + 2 * room, CELLS * size
    bias = keys + 3 * block + 4 * CELLS
    return Workspace(
        asked=tokens * group,
        group=group,
        size=size,
        queries=at,
        read=at + room * size,
        totals=totals,
        peaks=peaks,
        asking=peaks + room,
        keys=keys,
        values=keys + block,
        turned=keys + 2 * block,
        addresses=keys + 3 * block,
        bias=bias,
        positions=bias + CELLS,
        logits=bias + 2 * CELLS,
        turn=bias + (2 + ROWS) * CELLS,
    )


@kernel
def _numbers(start: int, at: int, is_half: bool, size: int) -> Any:
    """A vector of a key or value. The same of the next block's is fetched, as pages mostly follow one another."""
    if is_half:
        for line in range(0, LANES // 2, LINE):
            prefetch(start + (at + CELLS * size) // 2 + line)
        return load_float16(start + at // 2)
    for line in range(0, LANES, LINE):
        prefetch(start + at + CELLS * size + line)
    return load(start + at)


@kernel
def _weigh(space: Workspace, query: int, logits: int, width: int, mask: int) -> None:
    """Turn a query's logits into weights. If their peak is its highest yet, what it has read shrinks to match."""
    highest, position = copies(UNSEEN), get(space.asking + query)
    for at in range(0, width, LANES):
        biased = load(logits + at) + load(space.bias + at)
        if mask:
            biased = biased + load(mask + at)
        biased = where_above(load(space.positions + at), position, UNSEEN, biased)
        store(logits + at, biased)
        highest = where_above(highest, biased, highest, biased)
    totals, peak, new_peak = load(space.totals + query * LANES), get(space.peaks + query), largest(highest)
    if new_peak > peak:
        shrink, peak = exp(copies(peak - new_peak)), new_peak
        put(space.peaks + query, peak)
        totals = totals * shrink
        for at in range(space.read + query * space.size, space.read + (query + 1) * space.size, LANES):
            store(at, load(at) * shrink)
    for at in range(logits, logits + width, LANES):
        weights = exp(load(at) - peak)
        store(at, weights)
        totals = totals + weights
    store(space.totals + query * LANES, totals)


@kernel
def _score_in_place(space: Workspace, query: int, cells: int, is_half: bool) -> None:
    size = space.size
    for cell in range(cells):
        key, sums = get_whole(space.addresses + 4 * cell), copies(0)
        for start in range(0, size, 64):
            for at in range(0, 64, LANES):
                sums = sums + _numbers(key, start + at, is_half, size) * load(space.queries + query * size + start + at)
        put(space.logits + cell, total(sums))


@kernel
def _add_in_place(space: Workspace, query: int, cells: int, is_half: bool) -> None:
    size, read = space.size, space.read + query * space.size
    for at in range(0, size, 2 * LANES):
        following = min(at + LANES, size - LANES)  # the same vector again, where a head has an odd number
        first, second = load(read + at), load(read + following)
        for cell in range(cells):
            value, weight = get_whole(space.addresses + 4 * cell + 2), get(space.logits + cell)
            first = first + _numbers(value, at, is_half, size) * weight
            second = second + _numbers(value, following, is_half, size) * weight
        store(read + at, first)
        store(read + following, second)


@kernel
def _lay_out(space: Workspace, cells: int, width: int, is_half: bool) -> None:
    size = space.size
    for cell in range(cells):
        key, value = get_whole(space.addresses + 4 * cell), get_whole(space.addresses + 4 * cell + 2)
        for at in range(0, size, LANES):
            store(space.keys + cell * size + at, _numbers(key, at, is_half, size))
            store(space.values + cell * size + at, _numbers(value, at, is_half, size))
    clear(space.keys + cells * size, (width - cells) * size)
    for cell in range(0, width, SIDE):
        for at in range(0, size, SIDE):
            transpose(space.turned + at * CELLS + cell, CELLS, space.keys + cell * size + at, size)


@kernel
def read_block(space: Workspace, cells: int, is_half: bool, mask: int, mask_step: int) -> None:
    """The first `cells` of `space.addresses`. If there is a `mask`, each token's row of it lies a step on."""
    size, is_tiled = space.size, space.asked > FEW_QUERIES
    for cell in range(cells, CELLS):
        put(space.positions + cell, math.inf)
    if is_tiled:
        _lay_out(space, cells, -(-cells // LANES) * LANES, is_half)
    for first in range(0, space.asked, ROWS if is_tiled else 1):
        rows, seen = min(ROWS, space.asked - first) if is_tiled else 1, cells
        while seen and get(space.positions + seen - 1) > get(space.asking + first + rows - 1):
            seen -= 1
        if not seen:
            continue
        width = -(-seen // LANES) * LANES
        clear(space.logits, rows * CELLS)
        if is_tiled:
            for at in range(0, width, LANES):
                queries = space.queries + first * size
                float_tile(rows, space.logits + at, CELLS, queries, size, space.turned + at, CELLS, size)
        else:
            _score_in_place(space, first, seen, is_half)
        for query in range(first, first + rows):
            row_mask = mask + query // space.group * mask_step if mask else 0
            _weigh(space, query, space.logits + (query - first) * CELLS, width, row_mask)
        if is_tiled:
            for at in range(0, size, LANES):
                read = space.read + first * size + at
                float_tile(rows, read, size, space.logits, CELLS, space.values + at, size, seen)
        else:
            _add_in_place(space, first, seen, is_half)
