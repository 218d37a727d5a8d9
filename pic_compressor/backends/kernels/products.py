"""Matrix products with a panel of weights, in any of their forms.

All tokens' inputs are first encoded for that form, as (blocks, tokens, a block's groups). So a product reads both of
its matrices in order, and a block of the panel stays in the first-level cache while all tokens pass.
"""

from .arithmetic import clear, copy
from .compiling import Compiled
from .forms import BFLOAT16, BFLOAT16_DOTS, GROUP, INPUT_WORDS, INT8_DOTS, INT16, INT16_INPUT, WEIGHT_WORDS, WIDENED
from .tiles import ROWS, STEP_WORDS, float_tile, tile, widen
from .vectors import (
    LANES,
    caller,
    copies,
    kernel,
    largest,
    load,
    nearest,
    put,
    put_int32,
    store_bfloat16,
    store_int8,
    store_int16,
    total,
)

BLOCK_GROUPS = 64 // LANES
WIDENED_WORDS = BLOCK_GROUPS * GROUP * LANES
AHEAD = 1024  # words between the weights that are read and those that are fetched


def code_words(form: int, inner: int) -> int:
    """Of one token's encoded inputs."""
    return -(-inner // (GROUP * BLOCK_GROUPS)) * BLOCK_GROUPS * INPUT_WORDS[form]


@kernel
def panel_words(form: int, inner: int) -> int:
    return inner // GROUP * WEIGHT_WORDS[form]


@kernel
def encode(form: int, codes: int, inputs: int, inner: int, token: int, tokens: int) -> None:
    """One token's row of `inputs`, (tokens, inner)."""
    for group in range(inner // GROUP):
        block, place = divmod(group, BLOCK_GROUPS)
        source = inputs + token * inner + group * GROUP
        target = codes + ((block * tokens + token) * BLOCK_GROUPS + place) * INPUT_WORDS[form]
        if form == BFLOAT16:
            copy(target, source, GROUP)
        elif form == BFLOAT16_DOTS:
            for at in range(0, GROUP, LANES):
                store_bfloat16(target + at // 2, load(source + at))
        else:
            _round(form, target, source)


@kernel
def _round(form: int, target: int, source: int) -> None:
    bits, highest = (8, 127) if form == INT8_DOTS else (16, INT16_INPUT)
    peak, sums = 1e-30, copies(0)
    for at in range(0, GROUP, LANES):
        peak = max(peak, largest(load(source + at)), largest(0 - load(source + at)))
    for at in range(0, GROUP, LANES):
        rounded = nearest(load(source + at) * (highest / peak))
        if bits == 16:
            store_int16(target + at // 2, rounded)
        else:
            store_int8(target + at // 4, rounded)
        sums = sums + rounded
    put(target + GROUP * bits // 32, peak / highest)
    put_int32(target + GROUP * bits // 32 + 1, 0 if form == INT16 else -128 * total(sums))


@Compiled
def multiply(
    form: int, sums: int, codes: int, tokens: int, all_tokens: int, inner: int, panel: int, spare: int
) -> None:
    """sums (tokens, LANES) = some of `all_tokens` encoded inputs × a panel. `spare` has `WIDENED_WORDS`."""
    tiles, step, words = -(-tokens // ROWS), BLOCK_GROUPS * INPUT_WORDS[form], WEIGHT_WORDS[form]
    turns = INPUT_WORDS[form] // (2 * STEP_WORDS) * 2  # of a tile's loop, for each group
    is_widened = tiles > 1 and WIDENED[form] >= 0  # a lone tile widens each weight in a register
    ahead, ahead_bytes = AHEAD if tiles == 1 else BLOCK_GROUPS * words, -(-4 * words // (tiles * turns))
    clear(sums, tokens * LANES)
    for first in range(0, inner // GROUP, BLOCK_GROUPS):
        groups, weights = min(BLOCK_GROUPS, inner // GROUP - first), panel + first * words
        inputs = codes + first // BLOCK_GROUPS * all_tokens * step
        if is_widened:
            widen(form, spare, weights, groups)
        for number in range(tiles):
            token = number * ROWS
            tile(
                WIDENED[form] if is_widened else form,
                min(ROWS, tokens - token),
                sums + token * LANES,
                inputs + token * step,
                step,
                spare if is_widened else weights,
                groups,
                weights + ahead + number * groups * words // tiles,
                ahead_bytes,
            )


@Compiled
def add_product(
    rows: int, sums: int, sums_step: int, left: int, left_step: int, right: int, right_step: int, depth: int
) -> None:
    """`float_tile`, for any number of rows."""
    for row in range(0, rows, ROWS):
        count = min(ROWS, rows - row)
        float_tile(
            count, sums + row * sums_step, sums_step, left + row * left_step, left_step, right, right_step, depth
        )


call_product = caller(8)
