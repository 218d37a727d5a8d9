"""Matrix products that read weights in 16 bits, and widen them to float32 on the way, which is exact.

A matrix is cut into panels of `LANES` outputs. A panel holds a row of them for each input, so it is read in order.
"""

from typing import Any

from .arithmetic import clear
from .vectors import LANES, copies, get, kernel, load, load_bfloat16, prefetch, store

ROWS = 4  # that one `tile` multiplies
DEPTH = 96  # rows that are widened at a time, and then stay in the first-level cache
AHEAD = 1024  # words between the weights that are read and those that are fetched
LINE = 16
ROW_WORDS = LANES // 2


@kernel
def tile(sums: int, sums_step: int, left: int, left_step: int, right: int, right_step: int, depth: int) -> None:
    """sums (ROWS, LANES) += left (ROWS, depth) × right (depth, LANES). The rows of each lie a step apart."""
    a, b, c, d = load(sums), load(sums + sums_step), load(sums + 2 * sums_step), load(sums + 3 * sums_step)
    for at in range(depth):
        row = load(right + at * right_step)
        a = a + row * get(left + at)
        b = b + row * get(left + left_step + at)
        c = c + row * get(left + 2 * left_step + at)
        d = d + row * get(left + 3 * left_step + at)
    store(sums, a)
    store(sums + sums_step, b)
    store(sums + 2 * sums_step, c)
    store(sums + 3 * sums_step, d)


@kernel
def fetch(first: int, words: int) -> None:
    for at in range(first, first + words, LINE):
        prefetch(at)


@kernel
def _row(panel: int, row: int) -> Any:
    fetch(panel + row * ROW_WORDS + AHEAD, ROW_WORDS)
    return load_bfloat16(panel + row * ROW_WORDS)


@kernel
def multiply(sums: int, inputs: int, tokens: int, inner: int, panel: int, widened: int) -> None:
    """sums (tokens, LANES) = inputs (tokens, inner) × a panel. Both have room for a multiple of `ROWS` tokens."""
    if tokens == 1:  # each weight is used once, straight from memory
        even, odd = copies(0), copies(0)
        for row in range(0, inner, 2):
            even = even + _row(panel, row) * get(inputs + row)
            odd = odd + _row(panel, row + 1) * get(inputs + row + 1)
        store(sums, even + odd)
        return
    tiles = -(-tokens // ROWS)
    share = DEPTH * ROW_WORDS // tiles
    clear(sums, tiles * ROWS * LANES)
    for start in range(0, inner, DEPTH):
        depth = min(DEPTH, inner - start)
        for row in range(depth):
            store(widened + row * LANES, _row(panel, start + row))
        for at in range(tiles):
            if tiles > 2:  # the next weights arrive while these are used
                fetch(panel + (start + depth) * ROW_WORDS + at * share, share)
            tile(sums + at * ROWS * LANES, LANES, inputs + at * ROWS * inner + start, inner, widened, LANES, depth)
