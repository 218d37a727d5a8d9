"""A float32 vector type for Numba, so that an energy stays in registers.

Numba cannot prove that arrays do not overlap, so it keeps an array accumulator in memory. A vector's width has to be
part of a type: kernels take `lanes`, a tuple with one entry for each number of an energy.
"""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from _brillm_pic.compiling import cached_kernel

FLAGS = ("contract", "reassoc", "nsz", "arcp")
# Numba calls these with other arguments than their definitions show, so their annotations must not be checked.
intrinsic: Callable[[Callable], Any] = extending.intrinsic
kernel = cached_kernel([Path(__file__).parents[1] / "experts.py"], fastmath=set(FLAGS), error_model="numpy", nogil=True)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    offset = builder.mul(row, context.get_constant(types.intp, vector.width))
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(vector).as_pointer())


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    blank = ir.Constant(context.get_value_type(vector), None)
    first = builder.insert_element(blank, context.cast(builder, value, kind, types.float32), ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(ir.IntType(32), vector.width), None))


@intrinsic
def load(_typing: Any, array: Any, row: Any, lanes: Any) -> Any:
    """Row `row` of a contiguous float32 array, seen as (-1, width)."""
    vector = Vector(len(lanes))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, vector)
        return builder.load(address, align=4, typ=context.get_value_type(vector))

    return vector(array, row, lanes), emit


@intrinsic
def store(_typing: Any, array: Any, row: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, vector), align=4)

    return types.void(array, row, vector), emit


@intrinsic
def zeros(_typing: Any, lanes: Any) -> Any:
    vector = Vector(len(lanes))
    return vector(lanes), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def total(_typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), arguments[0].type])
        reduce = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{vector.width}f32")
        return builder.call(reduce, [ir.FloatType()(0), arguments[0]], fastmath=FLAGS)

    return types.float32(vector), emit


def _lanewise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    """An intrinsic of two operands, of which one may be a scalar."""

    @intrinsic
    def apply(_typing: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return operation(builder, *(_broadcast(context, builder, value, kind, vector) for value, kind in pairs))

        return vector(left, right), emit

    return apply


def _define(symbol: Callable, instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's.
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)

    overload(symbol)(choose)


def _copysign(builder: Any, size: Any, sign: Any) -> Any:
    kind = ir.FunctionType(size.type, [size.type] * 2)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.copysign.v{size.type.count}f32")
    return builder.call(function, [size, sign])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
copysign = _lanewise(_copysign)
