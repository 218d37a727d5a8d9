"""Attention over ragged cells. One call serves some queries of one kv head in one row.

The cells that they can see are gathered `CELLS` at a time, from any page and in any precision, and then read together.
"""

import math

import numpy as np

from .arithmetic import clear, copy, exp, find_turn, rotate
from .compiling import Compiled
from .records import Job, PageTable, Weights, job_at, page_table_at, weights_at
from .softmax import CELLS, UNSEEN, Workspace, read_block, workspace
from .tiles import ROWS
from .vectors import (
    LANES,
    LINE,
    caller,
    copies,
    get,
    get_whole,
    kernel,
    load,
    load_int4,
    load_int8,
    prefetch,
    put,
    put_whole,
    store,
    total,
)

QUERIES = 264  # at a time, or a token's if it has more
TABLE_WORDS = 2 * len(PageTable._fields)


def workspace_words(group: int, size: int) -> int:
    return workspace(0, 1, max(QUERIES, group), size).turn + 4 * size


@kernel
def block_tokens(w: Weights) -> int:
    return max(QUERIES // (w.heads // w.kv_heads) // ROWS * ROWS, 1)


@kernel
def _hold(space: Workspace, held: int, key: int, value: int, position: float, bias: float) -> None:
    put_whole(space.addresses + 4 * held, key)
    put_whole(space.addresses + 4 * held + 2, value)
    put(space.positions + held, position)
    put(space.bias + held, bias)


@kernel
def _decode(target: int, codes: int, bits: int, step: float, means: int, size: int) -> None:
    """As `Pages.widened`. A vector's spreads lie 2 × size after its means."""
    for line in range(0, size * bits // 32, LINE):
        prefetch(codes + CELLS * size * bits // 32 + line)
    for at in range(0, size, LANES):
        numbers = load_int8(codes + at // 4) if bits == 8 else load_int4(codes + at // 8) + 0.5
        store(target + at, numbers * step * load(means + 2 * size + at) + load(means + at))


@kernel
def _gather(space: Workspace, pages: PageTable, page: int, start: int, stop: int, held: int, frequencies: int) -> tuple:
    """Add the page's cells from `start` to the `held` ones, until there are enough. Returns both numbers anew."""
    size, latest = space.size, get(space.asking + space.asked - 1)
    cell, words, first_spot = start, size * pages.bits // 32, page * pages.cells
    while cell < stop and held < CELLS:
        spot, offset = first_spot + cell, page * pages.step + cell * words
        position, bias, cell = get(pages.positions + spot), get(pages.bias + spot), cell + 1
        if position > latest or bias < UNSEEN / 2:
            continue
        key, value = pages.keys + offset, pages.values + offset
        if pages.bits < 16:
            means, key, value = pages.frames + page * 4 * size, space.keys + held * size, space.values + held * size
            _decode(key, pages.keys + offset, pages.bits, get(pages.steps + 2 * spot), means, size)
            _decode(value, pages.values + offset, pages.bits, get(pages.steps + 2 * spot + 1), means + size, size)
            find_turn(space.turn, position, frequencies, size, np.float32(1))
            rotate(key, key, space.turn, size)
        _hold(space, held, key, value, position, bias)
        held += 1
    return cell, held


@kernel
def _read_shared(space: Workspace, pages: PageTable, owner: int, part: int, parts: int, frequencies: int) -> None:
    """One of the equal `parts` of an owner's pages."""
    owned = held = passed = 0
    for page in range(pages.pages):
        owned += pages.cells if get_whole(pages.owners + 2 * page) == owner else 0
    for page in range(pages.pages if owned else 0):
        if get_whole(pages.owners + 2 * page) != owner:
            continue
        cell, stop = max(owned * part // parts - passed, 0), min(owned * (part + 1) // parts - passed, pages.cells)
        passed += pages.cells
        while cell < stop:
            cell, held = _gather(space, pages, page, cell, stop, held, frequencies)
            if held == CELLS:
                read_block(space, held, pages.bits == 16, 0, 0)
                held = 0
    if held:
        read_block(space, held, pages.bits == 16, 0, 0)


@kernel
def _read_row(space: Workspace, job: Job, keys: int, values: int, row: int, first: int, part: int) -> None:
    """A part of the row's own tokens. `first` is the first query's token in the row."""
    columns, latest = job.columns + job.longest, get(space.asking + space.asked - 1)
    column, stop = columns * part // job.parts, columns * (part + 1) // job.parts
    while column < stop:
        held, mask = 0, job.mask + (row * job.longest + first) * (columns + CELLS) + column if job.mask else 0
        while column < stop and held < CELLS:
            position = np.float32(-math.inf) if mask else get(job.column_positions + row * columns + column)
            if position <= latest:
                _hold(space, held, keys + column * space.size, values + column * space.size, position, np.float32(0))
                held += 1
            column += 1
        if held:
            read_block(space, held, False, mask, columns + CELLS)


@Compiled
def attend(weights: int, job_address: int, layer: int, row: int, head: int, block: int, part: int, spare: int) -> None:
    """Write the queries' rows of `job.partials`."""
    w, job = weights_at(weights), job_at(job_address)
    size, group = w.size, w.heads // w.kv_heads
    first = get_whole(job.firsts + 2 * row) + block * block_tokens(w)
    tokens = min(block_tokens(w), get_whole(job.firsts + 2 * row + 2) - first)
    if tokens <= 0:
        return
    space = workspace(spare, tokens, group, size)
    clear(space.read, space.asked * size)
    clear(space.totals, space.asked * LANES)
    for query in range(space.asked):
        token = first + query // group
        source = job.qkv + (token * (w.heads + 2 * w.kv_heads) + head * group + query % group) * size
        for at in range(0, size, LANES):
            store(space.queries + query * size + at, load(source + at) * w.scale)
        put(space.peaks + query, UNSEEN / 2)
        put(space.asking + query, token_position(job, row, token))

    buffers = job.buffers + 6 * layer
    offset = (row * w.kv_heads + head) * get_whole(buffers + 4) * size
    keys, values = get_whole(buffers) + offset, get_whole(buffers + 2) + offset
    _read_row(space, job, keys, values, row, block * block_tokens(w), part)
    for number in range(job.shares):
        pages = page_table_at(job.shared + TABLE_WORDS * (number * job.layers + layer))
        owner = get_whole(job.contexts + 2 * (row * job.shares + number)) * w.kv_heads + head
        _read_shared(space, pages, owner, part, job.parts, w.frequencies + layer * w.numbers_step)

    for query in range(space.asked):
        token = part * job.tokens + first + query // group
        target = job.partials + (token * w.heads + head * group + query % group) * (size + LINE)
        copy(target, space.read + query * size, size)
        put(target + size, get(space.peaks + query))
        put(target + size + 1, total(load(space.totals + query * LANES)))


call_attend = caller(8)


@kernel
def token_position(job: Job, row: int, token: int) -> float:
    column = job.columns + token - get_whole(job.firsts + 2 * row)
    return get(job.column_positions + row * (job.columns + job.longest) + column)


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
