"""Vectors of `LANES` float32 numbers for Numba, which stay in registers, and raw access to memory.

An address counts words of four bytes, so that adding n moves n numbers on. Callers keep the memory alive.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, extending, types
from numba.core import cgutils

settings: Any = config  # whose names are made at run time
_features = binding.get_host_cpu_features().flatten() if settings.CPU_FEATURES is None else settings.CPU_FEATURES
LANES = 64 if "+avx512f" in _features else 16  # four such sums, and one more vector, fill the registers
# The instruction that multiplies four bytes by four bytes in each lane, by the lanes of a register.
DOT_LANES = 16 if "+avx512vnni" in _features else 8 if "+avxvnni" in _features else 0
SIDE = 16  # of the squares that `transpose` turns

kernel: Callable[[Callable], Any] = extending.register_jitable(error_model="numpy", no_cfunc_wrapper=True)
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)


class Vector(types.Type):
    pass


vector, number, whole = Vector("Vector"), types.float32, types.int64


@extending.register_model(Vector)
class VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, FLOATS)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable], Any]:
    """Makes `emit(builder, *values)` callable in kernels. A number stands for a vector of its copies."""

    def define(emit: Callable) -> Any:
        def typed(*given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                pairs = zip(values, given, parameters, strict=True)
                return emit(builder, *(_convert(context, builder, *pair) for pair in pairs))

            return result(*given), generate

        by_count = (
            lambda _, a: typed(a),
            lambda _, a, b: typed(a, b),
            lambda _, a, b, c: typed(a, b, c),
            lambda _, a, b, c, d: typed(a, b, c, d),
        )
        return extending.intrinsic(by_count[len(parameters) - 1])

    return define


def _convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted is not vector or given is vector:
        return context.cast(builder, value, given, wanted)
    first = builder.insert_element(FLOATS(None), context.cast(builder, value, given, number), INT(0))
    return builder.shuffle_vector(first, first, INTS(None))


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, address.type(2)), kind.as_pointer())


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(_pointer(builder, address, kind), align=4, typ=kind)


def _write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, value.type), align=4)


def _llvm(builder: Any, name: str, result: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values, fastmath=flags)


get = instruction(number, whole)(lambda builder, at: _read(builder, at, FLOAT))
get_whole = instruction(whole, whole)(lambda builder, at: _read(builder, at, ir.IntType(64)))  # of two words
put = instruction(types.void, whole, number)(_write)
load = instruction(vector, whole)(lambda builder, at: _read(builder, at, FLOATS))
store = instruction(types.void, whole, vector)(_write)
copies = instruction(vector, vector)(lambda builder, value: value)
nearest = instruction(vector, vector)(lambda builder, value: _llvm(builder, f"rint.v{LANES}f32", FLOATS, value))


@instruction(vector, whole)
def load_bfloat16(builder: Any, at: Any) -> Any:
    """From LANES / 2 words. A bfloat16 is the upper half of the same number's float32."""
    halves = _read(builder, at, ir.VectorType(ir.IntType(16), LANES))
    return builder.bitcast(builder.shl(builder.zext(halves, INTS), INTS([16] * LANES)), FLOATS)


@instruction(vector, whole)
def load_int8(builder: Any, at: Any) -> Any:
    """From LANES / 4 words."""
    return builder.sitofp(_read(builder, at, ir.VectorType(ir.IntType(8), LANES)), FLOATS)


@instruction(types.void, whole, vector)
def store_int8(builder: Any, at: Any, values: Any) -> None:
    """Whole numbers from -127 to 127, into LANES / 4 words."""
    _write(builder, at, builder.trunc(builder.fptosi(values, INTS), ir.VectorType(ir.IntType(8), LANES)))


@instruction(vector, vector, vector, whole)
def add_dots(builder: Any, sums: Any, unsigned: Any, at: Any) -> Any:
    """Add the dot product of each lane's four unsigned bytes with the four signed ones `at` an address.

    The lanes of `sums` hold whole numbers, whose bits `from_whole` turns into floats.
    """
    sums, unsigned = (builder.bitcast(each, INTS) for each in (sums, unsigned))
    signed = builder.shuffle_vector(
        *[builder.insert_element(INTS(None), _read(builder, at, INT), INT(0))] * 2, INTS(None)
    )
    if not DOT_LANES:
        for shift in range(0, 32, 8):
            left = builder.and_(builder.lshr(unsigned, INTS([shift] * LANES)), INTS([255] * LANES))
            right = builder.ashr(builder.shl(signed, INTS([24 - shift] * LANES)), INTS([24] * LANES))
            sums = builder.add(sums, builder.mul(left, right))
        return builder.bitcast(sums, FLOATS)
    kind, pieces = ir.VectorType(INT, DOT_LANES), []
    for first in range(0, LANES, DOT_LANES):
        lanes = kind(list(range(first, first + DOT_LANES)))
        parts = (builder.shuffle_vector(each, each, lanes) for each in (sums, unsigned, signed))
        pieces.append(_llvm(builder, f"x86.avx512.vpdpbusd.{32 * DOT_LANES}", kind, *parts))
    while len(pieces) > 1:
        lanes = ir.VectorType(INT, 2 * pieces[0].type.count)(list(range(2 * pieces[0].type.count)))
        pieces = [builder.shuffle_vector(*pieces[first : first + 2], lanes) for first in range(0, len(pieces), 2)]
    return builder.bitcast(pieces[0], FLOATS)


from_whole = instruction(vector, vector)(lambda builder, bits: builder.sitofp(builder.bitcast(bits, INTS), FLOATS))


@instruction(vector, whole)
def load_int4(builder: Any, at: Any) -> Any:
    """From LANES / 8 words, in which each byte's lower half comes first."""
    kind = ir.VectorType(INT, LANES // 2)
    pairs = builder.sext(_read(builder, at, ir.VectorType(ir.IntType(8), LANES // 2)), kind)
    lower = builder.ashr(builder.shl(pairs, kind([28] * kind.count)), kind([28] * kind.count))
    upper = builder.ashr(pairs, kind([4] * kind.count))
    return builder.sitofp(builder.shuffle_vector(lower, upper, INTS(_riffle(0, kind.count, LANES))), FLOATS)


def _riffle(first: int, second: int, count: int) -> list[int]:
    return [(second if lane % 2 else first) + lane // 2 for lane in range(count)]


@instruction(types.void, whole, whole, whole, whole)
def transpose(builder: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> None:
    """A square of `SIDE`, whose rows lie a step apart. Riffling its halves four times turns it over."""
    kind, half, order = ir.VectorType(FLOAT, SIDE), SIDE // 2, ir.VectorType(INT, SIDE)
    steps = [source_step.type(row) for row in range(SIDE)]
    rows = [_read(builder, builder.add(source, builder.mul(source_step, step)), kind) for step in steps]
    for _ in range(4):
        orders = [order(_riffle(start, SIDE + start, SIDE)) for start in (0, half)]
        rows = [builder.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in orders]
    for row, step in zip(rows, steps, strict=True):
        _write(builder, builder.add(target, builder.mul(target_step, step)), row)


@instruction(vector, vector, vector, vector, vector)
def where_above(builder: Any, left: Any, right: Any, above: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), above, otherwise)


@instruction(vector, vector)
def power_of_two(builder: Any, exponents: Any) -> Any:
    """Of whole exponents from -127, which gives 0, to 127."""
    biased = builder.add(builder.fptosi(exponents, INTS), INTS([127] * LANES))
    return builder.bitcast(builder.shl(biased, INTS([23] * LANES)), FLOATS)


@instruction(number, vector)
def total(builder: Any, values: Any) -> Any:
    return _llvm(builder, f"vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(0), values, flags=("reassoc",))


@instruction(number, vector)
def largest(builder: Any, values: Any) -> Any:
    return _llvm(builder, f"vector.reduce.fmax.v{LANES}f32", FLOAT, values, flags=("nnan",))


@instruction(types.void, whole)
def prefetch(builder: Any, at: Any) -> None:
    """Start to bring a cache line, of 16 words, into the second level. Any address may be given."""
    _llvm(builder, "prefetch.p0", ir.VoidType(), _pointer(builder, at, ir.IntType(8)), INT(0), INT(2), INT(1))


@instruction(whole, whole)
def count_up(builder: Any, at: Any) -> Any:
    """Add 1 to a counter that threads share, after all that this one has written. Returns what it held."""
    return builder.atomic_rmw("add", _pointer(builder, at, at.type), at.type(1), "acq_rel")


@instruction(whole, whole)
def get_count(builder: Any, at: Any) -> Any:
    return builder.load_atomic(_pointer(builder, at, at.type), "acquire", 8, typ=at.type)


def _define(symbol: Callable, name: str) -> None:
    apply = instruction(vector, vector, vector)(lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",)))
    extending.overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a is vector or b is vector else None)


for _symbol, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define(_symbol, _name)
