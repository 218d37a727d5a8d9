"""Attention over ragged cells, with a running softmax. One call serves some queries of one kv head in one row.

The cells that they can see are gathered `LANES` at a time, from any page and in any precision, and then read together.
"""

import math
from typing import NamedTuple

import numpy as np

from ...model.attention.pages import HIDDEN
from .arithmetic import clear, copy, exp, find_turn, rotate
from .products import LINE, ROWS, tile
from .records import Job, PageTable, Weights
from .vectors import (
    LANES,
    SIDE,
    copies,
    get,
    get_whole,
    kernel,
    largest,
    load,
    load_int4,
    load_int8,
    prefetch,
    put,
    store,
    total,
    transpose,
    where_above,
)

QUERIES = 192  # at a time, or a token's if it has more
CELLS_AHEAD = 16
TABLE_FIELDS = len(PageTable._fields)


class Workspace(NamedTuple):
    """A thread's arrays."""

    asked: int  # the number of queries
    size: int
    queries: int  # (queries, size), scaled
    read: int  # (queries, size)
    totals: int  # (queries, LANES)
    peaks: int
    asking: int  # the queries' positions
    keys: int  # (LANES, size)
    values: int
    turned: int  # the keys as (size, LANES)
    bias: int
    positions: int
    logits: int  # (ROWS, LANES)
    turn: int


@kernel
def _workspace(at: int, count: int, size: int) -> Workspace:
    room = -(-count // LANES) * LANES
    totals = at + 2 * room * size
    peaks = totals + room * LANES
    keys, block = peaks + 2 * room, LANES * size
    bias = keys + 3 * block
    arrays = keys, keys + block, keys + 2 * block, bias, bias + LANES, bias + 2 * LANES, bias + (2 + ROWS) * LANES
    return Workspace(count, size, at, at + room * size, totals, peaks, peaks + room, *arrays)


def workspace_words(group: int, size: int) -> int:
    return _workspace(0, max(QUERIES, group), size).turn + 4 * size


@kernel
def block_tokens(w: Weights) -> int:
    return max(QUERIES // (w.heads // w.kv_heads) // ROWS * ROWS, 1)


@kernel
def _read_gathered(space: Workspace, cells: int) -> None:
    size = space.size
    for cell in range(cells, LANES):
        put(space.positions + cell, math.inf)
        put(space.bias + cell, 0)
        clear(space.keys + cell * size, size)
    for cell in range(0, LANES, SIDE):
        for at in range(0, size, SIDE):
            transpose(space.turned + at * LANES + cell, LANES, space.keys + cell * size + at, size)
    earliest = -largest(0 - load(space.positions))
    for first in range(0, space.asked, ROWS):
        rows = min(ROWS, space.asked - first)
        if get(space.asking + first + rows - 1) < earliest:
            continue
        for row in range(ROWS):
            store(space.logits + row * LANES, load(space.bias))
        tile(space.logits, LANES, space.queries + first * size, size, space.turned, LANES, size)
        for row in range(rows):
            query, scores = first + row, space.logits + row * LANES
            logits = where_above(load(space.positions), get(space.asking + query), HIDDEN, load(scores))
            totals, peak = load(space.totals + query * LANES), get(space.peaks + query)
            highest = largest(logits)
            if highest > peak:
                shrink, peak = exp(copies(peak - highest)), highest
                put(space.peaks + query, peak)
                totals = totals * shrink
                for at in range(space.read + query * size, space.read + (query + 1) * size, LANES):
                    store(at, load(at) * shrink)
            weights = exp(logits - peak)
            store(scores, weights)
            store(space.totals + query * LANES, totals + weights)
        for at in range(0, size, LANES):
            tile(space.read + first * size + at, size, space.logits, LANES, space.values + at, size, cells)


@kernel
def _decode(target: int, codes: int, bits: int, step: float, means: int, size: int) -> None:
    """As `Pages.widened`. A vector's spreads lie 2 × size after its means."""
    for at in range(0, size, LANES):
        numbers = load_int8(codes + at // 4) if bits == 8 else load_int4(codes + at // 8) + 0.5
        store(target + at, numbers * step * load(means + 2 * size + at) + load(means + at))


@kernel
def _gather(space: Workspace, held: int, pages: PageTable, page: int, part: int, parts: int, frequencies: int) -> int:
    """Add a part of the page's cells to the `held` ones, reading them whenever there are enough."""
    size, latest = space.size, get(space.asking + space.asked - 1)
    words = size * pages.bits // 32
    for cell in range(pages.cells * part // parts, pages.cells * (part + 1) // parts):
        spot, offset = page * pages.cells + cell, page * pages.step + cell * words
        position, bias = get(pages.positions + spot), get(pages.bias + spot) if pages.bias else 0
        if position > latest or bias < HIDDEN / 2:
            continue
        for line in range(offset + CELLS_AHEAD * size, offset + CELLS_AHEAD * size + words, LINE):
            prefetch(pages.keys + line)
            prefetch(pages.values + line)
        key, value = space.keys + held * size, space.values + held * size
        if pages.bits == 32:
            copy(key, pages.keys + offset, size)
            copy(value, pages.values + offset, size)
        else:
            means = pages.frames + page * 4 * size
            _decode(key, pages.keys + offset, pages.bits, get(pages.steps + 2 * spot), means, size)
            _decode(value, pages.values + offset, pages.bits, get(pages.steps + 2 * spot + 1), means + size, size)
            find_turn(space.turn, position, frequencies, size, np.float32(1))
            rotate(key, key, space.turn, size)
        put(space.positions + held, position)
        put(space.bias + held, bias)
        held += 1
        if held == LANES:
            _read_gathered(space, held)
            held = 0
    return held


@kernel
def _shared_pages(at: int) -> PageTable:
    return PageTable(
        cells=get_whole(at),
        keys=get_whole(at + 2),
        values=get_whole(at + 4),
        positions=get_whole(at + 6),
        pages=get_whole(at + 8),
        step=get_whole(at + 10),
        owners=get_whole(at + 12),
        bias=get_whole(at + 14),
        bits=get_whole(at + 16),
        steps=get_whole(at + 18),
        frames=get_whole(at + 20),
    )


@kernel
def _row_pages(w: Weights, job: Job, layer: int, row: int, head: int) -> PageTable:
    """A row's own tokens in one head, as one page."""
    buffers, columns = job.buffers + 6 * layer, job.columns + job.longest
    offset = (row * w.kv_heads + head) * get_whole(buffers + 4) * w.size
    return PageTable(
        cells=columns,
        keys=get_whole(buffers) + offset,
        values=get_whole(buffers + 2) + offset,
        positions=job.column_positions + row * columns,
        pages=1,
        step=0,
        owners=0,
        bias=0,
        bits=32,
        steps=0,
        frames=0,
    )


@kernel
def attend(w: Weights, job: Job, layer: int, row: int, head: int, block: int, part: int, scratch: int) -> None:
    """Write the queries' rows of `job.partials`."""
    size, group = w.size, w.heads // w.kv_heads
    first = get_whole(job.firsts + 2 * row) + block * block_tokens(w)
    tokens = min(block_tokens(w), get_whole(job.firsts + 2 * row + 2) - first)
    if tokens <= 0:
        return
    space = _workspace(scratch, tokens * group, size)
    padded = -(-space.asked // ROWS) * ROWS
    clear(space.queries, padded * size)
    clear(space.read, padded * size)
    clear(space.totals, space.asked * LANES)
    for query in range(space.asked):
        token = first + query // group
        source = job.qkv + (token * (w.heads + 2 * w.kv_heads) + head * group + query % group) * size
        for at in range(0, size, LANES):
            store(space.queries + query * size + at, load(source + at) * w.scale)
        put(space.peaks + query, HIDDEN / 2)
        put(space.asking + query, get(job.positions + token))

    frequencies = w.frequencies + layer * w.numbers_step
    held = _gather(space, 0, _row_pages(w, job, layer, row, head), 0, part, job.parts, frequencies)
    for number in range(job.shares):
        pages = _shared_pages(job.shared + 2 * TABLE_FIELDS * (number * job.layers + layer))
        owner = get_whole(job.contexts + 2 * (row * job.shares + number)) * w.kv_heads + head
        for page in range(pages.pages):
            if get_whole(pages.owners + 2 * page) == owner:
                held = _gather(space, held, pages, page, part, job.parts, frequencies)
    if held:
        _read_gathered(space, held)

    for query in range(space.asked):
        token = part * job.tokens + first + query // group
        target = job.partials + (token * w.heads + head * group + query % group) * (size + LINE)
        copy(target, space.read + query * size, size)
        put(target + size, get(space.peaks + query))
        put(target + size + 1, total(load(space.totals + query * LANES)))


@kernel
def join_parts(w: Weights, job: Job, token: int) -> None:
    """Write the token's row of `job.attended`."""
    size, step = w.size, job.tokens * w.heads * (w.size + LINE)
    for head in range(token * w.heads, (token + 1) * w.heads):
        first, target = job.partials + head * (size + LINE), job.attended + head * size
        peak, totals = get(first + size), copies(0)
        for part in range(1, job.parts):
            peak = max(peak, get(first + part * step + size))
        clear(target, size)
        for source in range(first, first + job.parts * step, step):
            weight = exp(copies(get(source + size) - peak))
            totals = totals + weight * get(source + size + 1)
            for at in range(0, size, LANES):
                store(target + at, load(target + at) + load(source + at) * weight)
        for at in range(0, size, LANES):
            store(target + at, load(target + at) / totals)
