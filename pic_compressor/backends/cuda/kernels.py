"""Triton's kernels for attention over pages. Their naive twin is `model.attention.reference`.

A page is a run of one head's cells, with the tokens that read it. The kernels find it by the addresses in a table, so
a recorded graph holds no address of a cache, and serves any. This file imports nothing of ours, so it compiles alone.
"""

import math

import triton
import triton.language as tl

# A row of the table. `steps` and `frames` are as in `PageLevels`, and 0 unless the cells are codes.
PAGE_FIELDS = ("keys", "values", "positions", "steps", "frames", "length", "head", "first_token", "tokens")
KEYS, VALUES, POSITIONS, STEPS, FRAMES, LENGTH, HEAD, FIRST_TOKEN, TOKENS, FIELDS = map(tl.constexpr, range(10))
HIDDEN = tl.constexpr(-1e30)
PI = tl.constexpr(math.pi)
JOINED_PAGES = tl.constexpr(64)  # at a time


@triton.jit
def store_tokens(
    keys: tl.tensor, values: tl.tensor, buffers: tl.tensor, cells: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """One program for each token and kv head. It writes them to their cell of the two buffers, unless that is negative.

    In every kernel `SIZE` is the head size, and `WIDTH` is a power of two that holds it.
    """
    number, numbers = tl.program_id(0), tl.arange(0, WIDTH)
    cell = tl.load(cells + number)
    is_real = (numbers < SIZE) & (cell >= 0)
    source, target = number * SIZE + numbers, cell * SIZE + numbers
    tl.store(_pointer(buffers, keys.dtype.element_ty, 16) + target, tl.load(keys + source, is_real), is_real)
    tl.store(_pointer(buffers + 1, keys.dtype.element_ty, 16) + target, tl.load(values + source, is_real), is_real)


@triton.jit
def read_page(
    queries: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    frequencies: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """One program for each page. It gives what up to `ROWS` queries read of it, and their logits' log-sum-exp.

    A product needs 16 rows, so a token's group of queries is padded, or the groups of several tokens lie together.
    """
    number = tl.program_id(0).to(tl.int64)
    page, rows = pages + number * FIELDS, tl.arange(0, ROWS)
    is_query = rows < tl.load(page + TOKENS) * GROUP
    tokens = tl.load(page + FIRST_TOKEN) + rows // GROUP
    query_positions = tl.load(positions + tokens, is_query, other=-1.0)
    length = tl.where(tl.max(query_positions, 0) < 0, 0, tl.load(page + LENGTH)).to(tl.int32)  # padding reads nothing

    half = tl.arange(0, WIDTH // 2)[None, :]
    heads = (tokens * KV_HEADS + tl.load(page + HEAD)) * GROUP + rows % GROUP
    at, is_real = queries + heads[:, None] * SIZE + half, is_query[:, None] & (half < SIZE // 2)
    tile = tl.load(at, is_real, other=0.0), tl.load(at + SIZE // 2, is_real, other=0.0), query_positions
    if BITS == 0:  # noqa: SIM114 (this branch is chosen when compiling, and the next when running)
        output, log_sum = _attend(tile, page, length, frequencies, scale, SIZE, WIDTH, ROWS, STEP, 0)
    elif tl.load(page + STEPS) == 0:
        output, log_sum = _attend(tile, page, length, frequencies, scale, SIZE, WIDTH, ROWS, STEP, 0)
    else:
        output, log_sum = _attend(tile, page, length, frequencies, scale, SIZE, WIDTH, ROWS, STEP, BITS)
    results = number * ROWS + rows
    tl.store(partials + results[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], output, is_query[:, None])
    tl.store(log_sums + results, log_sum, is_query)


@triton.jit
def _attend(
    tile: tl.tuple,
    page: tl.tensor,
    length: tl.tensor,
    frequencies: tl.tensor,
    scale: float,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A running softmax over `STEP` cells at a time, for a `tile` of queries and their positions.

    Queries and keys come in the two halves whose numbers the rotary embedding pairs.
    """
    query_low, query_high, query_positions = tile
    dtype: tl.constexpr = query_low.dtype
    peak, total = tl.full([ROWS], HIDDEN, tl.float32), tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, WIDTH], tl.float32)
    positions = _pointer(page + POSITIONS, tl.float32, 4)
    keys = _pointer(page + KEYS, dtype if BITS == 0 else tl.int8, 16)
    values = _pointer(page + VALUES, dtype if BITS == 0 else tl.int8, 16)
    steps, frames = _pointer(page + STEPS, tl.float32, 8), _pointer(page + FRAMES, tl.float32, 16)
    for start in range(0, length, STEP):
        cells = start + tl.arange(0, STEP)
        is_cell = cells < length
        key_positions = tl.load(positions + cells, is_cell, other=0.0)
        low = _load_cells(keys, steps, frames, cells, is_cell, 0, SIZE // 2, WIDTH // 2, SIZE, BITS)
        high = _load_cells(keys, steps, frames, cells, is_cell, SIZE // 2, SIZE // 2, WIDTH // 2, SIZE, BITS)
        if BITS != 0:  # codes hold keys that are not yet turned
            half = tl.arange(0, WIDTH // 2)
            rates = tl.load(frequencies + half, half < SIZE // 2, other=0.0)
            cos, sin = _cos_sin(key_positions[:, None] * rates[None, :])
            low, high = low * cos - high * sin, high * cos + low * sin
        logits = tl.dot(query_low, tl.trans(low.to(dtype)), input_precision="ieee")
        logits = tl.dot(query_high, tl.trans(high.to(dtype)), logits, input_precision="ieee")
        is_seen = is_cell[None, :] & (key_positions[None, :] <= query_positions[:, None])
        logits = tl.where(is_seen, logits * scale, HIDDEN)
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, kept = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        total, peak = total * kept + tl.sum(weights, 1), higher
        states = _load_cells(values, steps + 1, frames + SIZE, cells, is_cell, 0, SIZE, WIDTH, SIZE, BITS)
        output = tl.dot(weights.to(dtype), states.to(dtype), output * kept[:, None], input_precision="ieee")
    total = tl.maximum(total, 1.0)  # only an empty page's is less
    return output / total[:, None], peak + tl.log(total)


@triton.jit
def _load_cells(
    stored: tl.tensor,
    steps: tl.tensor,
    frames: tl.tensor,
    cells: tl.tensor,
    is_cell: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """(cells, WIDTH): `COUNT` numbers of each key or value, from `START`, then zeros. Codes are widened to float32."""
    numbers = tl.arange(0, WIDTH)[None, :]
    if BITS == 0:
        at = stored + cells[:, None] * SIZE + START + numbers
        states = tl.load(at, is_cell[:, None] & (numbers < COUNT), other=0.0)
    else:
        octets = tl.arange(0, WIDTH * BITS // 8)[None, :]
        at = stored + cells[:, None] * (SIZE * BITS // 8) + START * BITS // 8 + octets
        codes = tl.load(at, is_cell[:, None] & (octets < COUNT * BITS // 8), other=0).to(tl.int32)
        levels = codes.to(tl.float32) if BITS == 8 else tl.interleave(codes << 28 >> 28, codes >> 4) + 0.5
        means = tl.load(frames + START + numbers, numbers < COUNT, other=0.0)
        spreads = tl.load(frames + 2 * SIZE + START + numbers, numbers < COUNT, other=0.0)
        states = means + spreads * (levels * tl.load(steps + 2 * cells, is_cell, other=0.0)[:, None])
    return states


@triton.jit
def _cos_sin(angles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By Taylor's series for half of the angle, to within 1e-5. The library's take several times the instructions."""
    turns = angles * (0.5 / PI)
    x = PI * (turns - tl.floor(turns + 0.5))
    y = x * x
    sin = x * (1 + y * (-1 / 6 + y * (1 / 120 + y * (-1 / 5040 + y * (1 / 362880)))))
    cos = 1 + y * (-1 / 2 + y * (1 / 24 + y * (-1 / 720 + y * (1 / 40320 + y * (-1 / 3628800)))))
    return 2 * cos * cos - 1, 2 * sin * cos


@triton.jit
def join_pages(
    partials: tl.tensor,
    log_sums: tl.tensor,
    pages: tl.tensor,
    ranges: tl.tensor,
    outputs: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program for each token and head: the mean of what it read of its pages, by their share of the softmax."""
    token, head, numbers = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    bounds = ranges + 2 * (token * KV_HEADS + head // GROUP)
    first, end = tl.load(bounds).to(tl.int32), tl.load(bounds + 1).to(tl.int32)
    row = (token - tl.load(pages + first * FIELDS + FIRST_TOKEN)) * GROUP + head % GROUP
    peak, total, output = tl.full([], HIDDEN, tl.float32), tl.full([], 0.0, tl.float32), tl.zeros([WIDTH], tl.float32)
    for start in range(first, end, JOINED_PAGES):
        chosen = start + tl.arange(0, JOINED_PAGES)
        at, is_page = chosen.to(tl.int64) * ROWS + row, chosen < end
        logs = tl.load(log_sums + at, is_page, other=HIDDEN)
        parts = tl.load(partials + at[:, None] * WIDTH + numbers[None, :], is_page[:, None], other=0.0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        weights, kept = tl.exp(logs - higher), tl.exp(peak - higher)
        total, peak = total * kept + tl.sum(weights, 0), higher
        output = output * kept + tl.sum(parts * weights[:, None], 0)
    output = (output / tl.maximum(total, 1.0)).to(outputs.dtype.element_ty)
    tl.store(outputs + (token * KV_HEADS * GROUP + head) * SIZE + numbers, output, numbers < SIZE)


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Unless it is told that an address is a multiple of 16 bytes, the compiler loads each number on its own."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), ALIGNMENT)
