"""Vectors of `LANES` float32 numbers for Numba, which stay in registers, and raw access to memory.

An address counts words of four bytes, so that adding n moves n numbers on. Callers keep the memory alive.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import config, extending, types
from numba.core import cgutils

settings: Any = config  # whose names are made at run time
_flags = binding.get_host_cpu_features().flatten() if settings.CPU_FEATURES is None else settings.CPU_FEATURES
FEATURES = {flag[1:] for flag in _flags.split(",") if flag.startswith("+")}
LANES = 64 if "avx512f" in FEATURES else 16  # six such sums, and one more vector, fill the registers
LINE = 16  # words in a cache line
SIDE = 16  # of the squares that `transpose` turns

kernel: Callable[[Callable], Any] = extending.register_jitable(error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
FLOAT, INT, WHOLE = ir.FloatType(), ir.IntType(32), ir.IntType(64)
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
        def typed(typing: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                arguments = zip(cgutils.unpack_tuple(builder, values[0]), given, parameters, strict=True)
                return emit(builder, *(_convert(context, builder, *argument) for argument in arguments))

            return result(types.StarArgTuple.from_types(given)), generate

        return extending.intrinsic(typed)

    return define


def _convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted is not vector or given is vector:
        return context.cast(builder, value, given, wanted)
    return spread(builder, context.cast(builder, value, given, number))


def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, INT(0))
    return builder.shuffle_vector(first, first, INTS(None))


def pointer_to(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, address.type(2)), kind.as_pointer())


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(pointer_to(builder, address, kind), align=4, typ=kind)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer_to(builder, address, value.type), align=4)


def call_llvm(builder: Any, name: str, result: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values, fastmath=flags)


get = instruction(number, whole)(lambda builder, at: read(builder, at, FLOAT))
get_whole = instruction(whole, whole)(lambda builder, at: read(builder, at, WHOLE))  # of two words
put = instruction(types.void, whole, number)(write)
put_whole = instruction(types.void, whole, whole)(write)
load = instruction(vector, whole)(lambda builder, at: read(builder, at, FLOATS))
store = instruction(types.void, whole, vector)(write)
copies = instruction(vector, vector)(lambda builder, value: value)
nearest = instruction(vector, vector)(lambda builder, value: call_llvm(builder, f"rint.v{LANES}f32", FLOATS, value))


@instruction(vector, whole)
def load_float16(builder: Any, at: Any) -> Any:
    """From LANES / 2 words. Without an instruction for it, the bits are moved into place, and the exponent raised."""
    if FEATURES & {"f16c", "neon", "fp-armv8"}:
        return builder.fpext(read(builder, at, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    halves = builder.sext(read(builder, at, ir.VectorType(ir.IntType(16), LANES)), INTS)
    bits = builder.and_(builder.shl(halves, INTS(13)), INTS(0x8FFFFFFF))
    return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(2.0**112))


@instruction(vector, whole)
def load_int8(builder: Any, at: Any) -> Any:
    """From LANES / 4 words."""
    return builder.sitofp(read(builder, at, ir.VectorType(ir.IntType(8), LANES)), FLOATS)


def _store_whole(bits: int, builder: Any, at: Any, values: Any) -> None:
    write(builder, at, builder.trunc(builder.fptosi(values, INTS), ir.VectorType(ir.IntType(bits), LANES)))


# Whole numbers that fit in so many bits.
store_int8, store_int16 = (instruction(types.void, whole, vector)(partial(_store_whole, bits)) for bits in (8, 16))
put_int32 = instruction(types.void, whole, types.int32)(write)


@instruction(types.void, whole, vector)
def store_bfloat16(builder: Any, at: Any, values: Any) -> None:
    """The nearest, into LANES / 2 words. A bfloat16 is the upper half of the same number's float32."""
    upper = builder.lshr(builder.add(builder.bitcast(values, INTS), INTS(0x8000)), INTS(16))
    write(builder, at, builder.trunc(upper, ir.VectorType(ir.IntType(16), LANES)))


@instruction(vector, whole)
def load_int4(builder: Any, at: Any) -> Any:
    """From LANES / 8 words, in which each byte's lower half comes first."""
    kind = ir.VectorType(INT, LANES // 2)
    pairs = builder.sext(read(builder, at, ir.VectorType(ir.IntType(8), LANES // 2)), kind)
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
    rows = [read(builder, builder.add(source, builder.mul(source_step, step)), kind) for step in steps]
    for _ in range(4):
        orders = [order(_riffle(start, SIDE + start, SIDE)) for start in (0, half)]
        rows = [builder.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in orders]
    for row, step in zip(rows, steps, strict=True):
        write(builder, builder.add(target, builder.mul(target_step, step)), row)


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
    return call_llvm(builder, f"vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(0), values, flags=("reassoc",))


@instruction(number, vector)
def largest(builder: Any, values: Any) -> Any:
    return call_llvm(builder, f"vector.reduce.fmax.v{LANES}f32", FLOAT, values, flags=("nnan",))


def emit_prefetch(builder: Any, byte_address: Any) -> None:
    """Start to bring a cache line into the second level. Any address may be given."""
    pointer = builder.inttoptr(byte_address, ir.IntType(8).as_pointer())
    call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))


prefetch = instruction(types.void, whole)(lambda builder, at: emit_prefetch(builder, builder.shl(at, WHOLE(2))))


def caller(arguments: int) -> Any:
    """Calls a `cfunc` of whole numbers by its address. Numba would compile a kernel again into each that names it."""
    kind = ir.FunctionType(ir.VoidType(), [WHOLE] * arguments).as_pointer()

    def emit(builder: Any, function: Any, *values: Any) -> None:
        builder.call(builder.inttoptr(function, kind), values)

    return instruction(types.void, *[whole] * (1 + arguments))(emit)


@instruction(whole, whole)
def count_up(builder: Any, at: Any) -> Any:
    """Add 1 to a counter that threads share, after all that this one has written. Returns what it held."""
    return builder.atomic_rmw("add", pointer_to(builder, at, at.type), at.type(1), "acq_rel")


@instruction(whole, whole)
def get_count(builder: Any, at: Any) -> Any:
    return builder.load_atomic(pointer_to(builder, at, at.type), "acquire", 8, typ=at.type)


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
