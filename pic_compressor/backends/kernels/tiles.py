"""The innermost loops of every product: up to `ROWS` tokens times one panel, with their sums in registers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .forms import FLOAT32, FORMS, GROUP, SCALE_WORDS, Form
from .vectors import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LANES,
    LINE,
    WHOLE,
    emit_prefetch,
    instruction,
    read,
    spread,
    whole,
    write,
)

ROWS = 6
STEP_WORDS = 2  # of each token's inputs, in one turn of a tile's loop


def _at(builder: Any, start: Any, index: Any, step: Any = 1) -> Any:
    """start + index × step"""
    index, step = (WHOLE(x) if isinstance(x, int) else x for x in (index, step))
    return builder.add(start, builder.mul(index, step))


@contextmanager
def _loop(builder: Any, count: Any) -> Iterator[Any]:
    """At least one turn. LLVM is told not to unroll it, which would spill the sums and take long to compile."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(WHOLE)
    yield index
    following = builder.add(index, WHOLE(1))
    index.add_incoming(WHOLE(0), before)
    index.add_incoming(following, builder.block)
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = identity, hint
    builder.cbranch(builder.icmp_signed("<", following, count), body, after).set_metadata("llvm.loop", identity)
    builder.position_at_end(after)


def _switch(builder: Any, number: Any, cases: Mapping[int, Callable[[], None]]) -> None:
    end = builder.append_basic_block()
    switch = builder.switch(number, end)
    for value, emit in cases.items():
        switch.add_case(WHOLE(value), block := builder.append_basic_block())
        builder.position_at_end(block)
        emit()
        builder.branch(end)
    builder.position_at_end(end)


def _add_row(builder: Any, form: Form, totals: Sequence[Any], weights: Any, inputs: Sequence[Any], word: Any) -> None:
    """Add the product of a vector of weights and one word of each token's inputs to that token's total."""
    for total, start in zip(totals, inputs, strict=True):
        copies = spread(builder, read(builder, _at(builder, start, word), INT))
        builder.store(form.multiply_add(builder, builder.load(total), weights, copies), total)


def _float_tile(builder: Any, rows: int, *arguments: Any) -> None:
    sums, sums_step, left, left_step, right, right_step, depth = arguments
    targets = [_at(builder, sums, row, sums_step) for row in range(rows)]
    inputs = [_at(builder, left, row, left_step) for row in range(rows)]
    totals = [cgutils.alloca_once_value(builder, read(builder, target, FLOATS)) for target in targets]
    with _loop(builder, depth) as at:
        _add_row(builder, FORMS[FLOAT32], totals, read(builder, _at(builder, right, at, right_step), INTS), inputs, at)
    for target, total in zip(targets, totals, strict=True):
        write(builder, target, builder.load(total))


@instruction(types.void, *[whole] * 8)
def float_tile(builder: Any, rows: Any, *arguments: Any) -> None:
    """sums (rows, LANES) += left (rows, depth) × right (depth, LANES), in float32.

    After `rows` come `sums`, `left` and `right`, each followed by the step between its rows, and then `depth`.
    """
    _switch(builder, rows, {count: partial(_float_tile, builder, count, *arguments) for count in range(1, ROWS + 1)})


def _multiply_run(
    builder: Any, form: Form, totals: list[list[Any]], inputs: list[Any], panel: Any, turns: Any, fetch: Callable
) -> None:
    """`totals` has the tokens' totals for each word of a turn. They may be the same."""
    with _loop(builder, turns) as turn:
        fetch(turn)
        if form.split:
            operands = form.split(builder, read(builder, _at(builder, panel, turn, LANES), INTS))
        first = builder.mul(turn, WHOLE(STEP_WORDS))
        for number in range(STEP_WORDS):
            word = _at(builder, first, number)
            weights = operands[number] if form.split else read(builder, _at(builder, panel, word, LANES), INTS)
            _add_row(builder, form, totals[number], weights, inputs, word)


def _tile(builder: Any, form: Form, rows: int, *arguments: Any) -> None:
    sums, codes, codes_step, panel, groups, ahead, ahead_bytes = arguments
    targets = [_at(builder, sums, row, LANES) for row in range(rows)]
    starts = [_at(builder, codes, row, codes_step) for row in range(rows)]
    words = form.input_words - 2 * form.is_scaled
    turns, lines = words // STEP_WORDS, (1 if form.split else STEP_WORDS) * LANES // LINE
    ahead, next_codes = (builder.shl(at, WHOLE(2)) for at in (ahead, _at(builder, codes, ROWS, codes_step)))

    def fetch(earlier: Any, turn: Any) -> None:
        """Weights that are needed later, and the next tile's inputs."""
        turn = builder.add(earlier, turn)
        for line in range(lines // 2 if rows == ROWS and not form.split else lines):
            emit_prefetch(builder, _at(builder, _at(builder, ahead, turn, ahead_bytes), line, 4 * LINE))
        if rows == ROWS:
            emit_prefetch(builder, _at(builder, next_codes, turn, -(-4 * ROWS * form.input_words // turns)))

    if not form.is_scaled:
        totals = [cgutils.alloca_once_value(builder, read(builder, target, FLOATS)) for target in targets]
        # With few tokens, each sum would wait for the one before it, so odd inputs get totals of their own.
        odd = [cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in targets] if rows <= ROWS // 3 else totals
        all_turns = builder.mul(groups, WHOLE(turns))
        _multiply_run(builder, form, [totals, odd], starts, panel, all_turns, partial(fetch, WHOLE(0)))
        for target, first, second in zip(targets, totals, odd, strict=True):
            total = builder.load(first)
            write(builder, target, total if second is first else builder.fadd(total, builder.load(second)))
        return
    with _loop(builder, groups) as group:
        scales = _at(builder, panel, group, form.weight_words)
        inputs = [_at(builder, start, group, form.input_words) for start in starts]
        corrections = (spread(builder, read(builder, _at(builder, start, words + 1), INT)) for start in inputs)
        totals = [cgutils.alloca_once_value(builder, correction) for correction in corrections]
        weights, earlier = _at(builder, scales, SCALE_WORDS), builder.mul(group, WHOLE(turns))
        _multiply_run(builder, form, [totals, totals], inputs, weights, WHOLE(turns), partial(fetch, earlier))
        halves = builder.zext(read(builder, scales, ir.VectorType(ir.IntType(16), LANES)), INTS)
        for target, start, total in zip(targets, inputs, totals, strict=True):
            input_scale = spread(builder, read(builder, _at(builder, start, words), FLOAT))
            dots = builder.fmul(builder.sitofp(builder.load(total), FLOATS), input_scale)
            before = read(builder, target, FLOATS)
            write(builder, target, FORMS[FLOAT32].multiply_add(builder, before, builder.shl(halves, INTS(16)), dots))


@instruction(types.void, *[whole] * 9)
def tile(builder: Any, form: Any, rows: Any, *arguments: Any) -> None:
    """sums (rows, LANES) += some groups of the tokens' inputs × as many of a panel's.

    After `form` and `rows` come `sums`, the inputs and the step between their tokens, the weights, the number of
    groups, an address from which to fetch meanwhile, and the bytes to fetch in each turn of the loop.
    """
    cases = {
        number * ROWS + count: partial(_tile, builder, FORMS[number], count, *arguments)
        for number in range(len(FORMS))
        for count in range(1, ROWS + 1)
    }
    _switch(builder, _at(builder, rows, form, ROWS), cases)


def _widen(builder: Any, form: Any, target: Any, source: Any, groups: Any) -> None:
    with _loop(builder, groups) as group:
        wide = _at(builder, target, group, FORMS[form.widened].weight_words)
        narrow = _at(builder, source, group, form.weight_words)
        if form.is_scaled:
            write(builder, wide, read(builder, narrow, ir.VectorType(INT, SCALE_WORDS)))
            wide, narrow = _at(builder, wide, SCALE_WORDS), _at(builder, narrow, SCALE_WORDS)
        with _loop(builder, WHOLE(GROUP // form.packed)) as row:
            halves = form.split(builder, read(builder, _at(builder, narrow, row, LANES), INTS))
            for number, half in enumerate(halves):
                write(builder, _at(builder, _at(builder, wide, row, 2 * LANES), number, LANES), half)


@instruction(types.void, *[whole] * 4)
def widen(builder: Any, form: Any, *arguments: Any) -> None:
    """Write some groups of a panel in their `widened` form. After `form` come the target, the source and `groups`."""
    splitting = {number: each for number, each in enumerate(FORMS) if each.split}
    _switch(builder, form, {number: partial(_widen, builder, each, *arguments) for number, each in splitting.items()})
