"""Matrix products in 8 bits. Weights and inputs are both rounded, in groups of `GROUP` with a scale each.

In a panel, a group is a row of scales in bfloat16, and then a row for each four inputs, in which a lane holds their
four weights plus 128. In a token's inputs, a group is its codes, its scale, and the correction for that 128.
"""

from typing import Any

from .arithmetic import clear
from .products import AHEAD, ROWS, fetch
from .vectors import (
    LANES,
    add_dots,
    copies,
    from_whole,
    get,
    kernel,
    largest,
    load,
    load_bfloat16,
    nearest,
    put,
    store,
    store_int8,
    total,
)

GROUP = 64
QUADS = GROUP // 4
GROUP_WORDS = LANES // 2 + QUADS * LANES  # in a panel
CODE_WORDS = QUADS + 2  # in a token's inputs
BLOCK_GROUPS = 4  # that stay in the first-level cache while all tokens pass


@kernel
def round_inputs(codes: int, inputs: int, token: int, inner: int) -> None:
    for group in range(token * inner // GROUP, (token + 1) * inner // GROUP):
        source, target, peak = inputs + group * GROUP, codes + group * CODE_WORDS, 1e-30
        for at in range(0, GROUP, LANES):
            peak = max(peak, largest(load(source + at)), largest(0 - load(source + at)))
        sums = copies(0)
        for at in range(0, GROUP, LANES):
            rounded = nearest(load(source + at) * (127 / peak))
            store_int8(target + at // 4, rounded)
            sums = sums + rounded
        put(target + QUADS, peak / 127)
        put(target + QUADS + 1, -128 * total(sums) * peak / 127)


@kernel
def _add_group(sums: int, dots: Any, codes: int, scales: Any) -> None:
    store(sums, load(sums) + (from_whole(dots) * get(codes + QUADS) + get(codes + QUADS + 1)) * scales)


@kernel
def _tile(sums: int, codes: int, step: int, group: int) -> None:
    a = b = c = d = copies(0)
    for quad in range(QUADS):
        row = load(group + LANES // 2 + quad * LANES)
        a = add_dots(a, row, codes + quad)
        b = add_dots(b, row, codes + step + quad)
        c = add_dots(c, row, codes + 2 * step + quad)
        d = add_dots(d, row, codes + 3 * step + quad)
    scales = load_bfloat16(group)
    _add_group(sums, a, codes, scales)
    _add_group(sums + LANES, b, codes + step, scales)
    _add_group(sums + 2 * LANES, c, codes + 2 * step, scales)
    _add_group(sums + 3 * LANES, d, codes + 3 * step, scales)


@kernel
def multiply_bytes(sums: int, codes: int, tokens: int, inner: int, panel: int) -> None:
    """As `multiply`, from what `round_inputs` wrote."""
    groups, tiles = inner // GROUP, -(-tokens // ROWS)
    clear(sums, tiles * ROWS * LANES)
    if tokens == 1:
        for number in range(groups):
            group, inputs, dots = panel + number * GROUP_WORDS, codes + number * CODE_WORDS, copies(0)
            for quad in range(QUADS):
                fetch(group + quad * LANES + AHEAD, LANES)
                dots = add_dots(dots, load(group + LANES // 2 + quad * LANES), inputs + quad)
            _add_group(sums, dots, inputs, load_bfloat16(group))
        return
    share, step = GROUP_WORDS // tiles, groups * CODE_WORDS
    for first in range(0, groups, BLOCK_GROUPS):
        for at in range(tiles):
            for number in range(first, min(first + BLOCK_GROUPS, groups)):
                group = panel + number * GROUP_WORDS
                fetch(group + BLOCK_GROUPS * GROUP_WORDS + at * share, share)
                _tile(sums + at * ROWS * LANES, codes + at * ROWS * step + number * CODE_WORDS, step, group)
