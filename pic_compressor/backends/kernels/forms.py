"""The forms in which weights are held, and the instructions that multiply each by its inputs.

A matrix is cut into panels of `LANES` outputs. A row of a panel has a word for each output, which holds its weights for
one, two or four inputs. Whole numbers come in groups of `GROUP` inputs, after their scales in bfloat16; in bytes, they
have 128 added. A token's inputs to such a group are whole numbers too, then their scale and the correction for that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from .vectors import FEATURES, FLOAT, FLOATS, INT, INTS, LANES, call_llvm

GROUP = 64
SCALE_WORDS = LANES // 2
FLOAT32, BFLOAT16, BFLOAT16_DOTS, INT16, INT8, INT8_DOTS = range(6)  # indices of `FORMS`

INT16_WEIGHT, INT16_INPUT = 2**11 - 1, 2**14 - 1  # the largest of each, so that a group's sum fits in 32 bits

HAS_BFLOAT16_DOTS = "avx512bf16" in FEATURES
# The lanes of a register, for each instruction on whole numbers; 0 if the processor lacks it.
BYTE_DOT_LANES = 16 if "avx512vnni" in FEATURES else 8 if "avxvnni" in FEATURES else 0
PAIR_DOT_LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 0


@dataclass(frozen=True)
class Form:
    """The functions emit instructions on vectors of words.

    Attributes:
        packed: the inputs that one word of weights is for.
        multiply_add: sums + weights × inputs.
        split: the two vectors of weights that a row widens into, if `multiply_add` cannot take it as it is.
        widened: the form of those two.
    """

    packed: int
    multiply_add: Callable[[Any, Any, Any, Any], Any]
    is_scaled: bool = False
    split: Callable[[Any, Any], list[Any]] | None = None
    widened: int = -1

    @property
    def weight_words(self) -> int:
        """Of a group, in a panel."""
        return GROUP // self.packed * LANES + SCALE_WORDS * self.is_scaled

    @property
    def input_words(self) -> int:
        """Of a group, for one token."""
        return GROUP // self.packed * (2 if self.split else 1) + 2 * self.is_scaled


def choose_form(weight_bits: int | None) -> int:
    """The quickest on this processor."""
    if weight_bits == 8:
        return INT8_DOTS if BYTE_DOT_LANES else INT8
    if weight_bits == 16 and HAS_BFLOAT16_DOTS:
        return BFLOAT16_DOTS
    return INT16 if weight_bits == 16 and PAIR_DOT_LANES else BFLOAT16


def _by_registers(builder: Any, name: str, lanes: int, result: Any, operands: list[Any]) -> Any:
    """Apply a processor's own instruction to each register's share of the vectors."""
    pieces = []
    for first in range(0, LANES, lanes):
        shares = []
        for operand in operands:
            count = operand.type.count * lanes // LANES
            start = first // lanes * count
            shares.append(builder.shuffle_vector(operand, operand, _lanes(start, count)))
        pieces.append(call_llvm(builder, name, ir.VectorType(result, lanes), *shares))
    while len(pieces) > 1:
        both = _lanes(0, 2 * pieces[0].type.count)
        pieces = [builder.shuffle_vector(*pieces[first : first + 2], both) for first in range(0, len(pieces), 2)]
    return pieces[0]


def _lanes(start: int, count: int) -> Any:
    return ir.VectorType(INT, count)(list(range(start, start + count)))


def _add_floats(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    product = builder.fmul(builder.bitcast(weights, FLOATS), builder.bitcast(inputs, FLOATS), flags=("contract",))
    return builder.fadd(sums, product, flags=("contract",))


def _split_bfloat16(builder: Any, words: Any) -> list[Any]:
    return [builder.shl(words, INTS(16)), builder.and_(words, INTS(0xFFFF0000))]


def _add_bfloat16_dots(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    if HAS_BFLOAT16_DOTS:
        return _by_registers(builder, "x86.avx512bf16.dpbf16ps.512", 16, FLOAT, [sums, weights, inputs])
    for left, right in zip(_split_bfloat16(builder, weights), _split_bfloat16(builder, inputs), strict=True):
        sums = _add_floats(builder, sums, left, right)
    return sums


def _split_bytes(builder: Any, words: Any) -> list[Any]:
    """Bytes 0 and 2, then 1 and 3, each in 16 bits."""
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    upper = builder.lshr(builder.bitcast(words, halves), halves(8))
    return [builder.and_(words, INTS(0x00FF00FF)), builder.bitcast(upper, INTS)]


def _add_whole_dots(builder: Any, bits: int, sums: Any, weights: Any, inputs: Any) -> Any:
    """The dot product of the numbers in each lane, where no instruction computes it. Bytes of weights have no sign."""
    shift_weights, down = builder.lshr if bits == 8 else builder.ashr, INTS(32 - bits)
    for up in map(INTS, range(0, 32, bits)):
        left, right = shift_weights(builder.shl(weights, up), down), builder.ashr(builder.shl(inputs, up), down)
        sums = builder.add(sums, builder.mul(left, right))
    return sums


def _add_pair_dots(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    if not PAIR_DOT_LANES:
        return _add_whole_dots(builder, 16, sums, weights, inputs)
    name = "x86.avx512.pmaddw.d.512" if PAIR_DOT_LANES == 16 else "x86.avx2.pmadd.wd"
    halves = [builder.bitcast(words, ir.VectorType(ir.IntType(16), 2 * LANES)) for words in (weights, inputs)]
    return builder.add(sums, _by_registers(builder, name, PAIR_DOT_LANES, INT, halves))


def _add_byte_dots(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    if not BYTE_DOT_LANES:
        return _add_whole_dots(builder, 8, sums, weights, inputs)
    name = f"x86.avx512.vpdpbusd.{32 * BYTE_DOT_LANES}"
    return _by_registers(builder, name, BYTE_DOT_LANES, INT, [sums, weights, inputs])


FORMS = (
    Form(1, _add_floats),
    Form(2, _add_floats, split=_split_bfloat16, widened=FLOAT32),
    Form(2, _add_bfloat16_dots),
    Form(2, _add_pair_dots, is_scaled=True),
    Form(4, _add_pair_dots, is_scaled=True, split=_split_bytes, widened=INT16),
    Form(4, _add_byte_dots, is_scaled=True),
)
# What kernels need of them.
WEIGHT_WORDS = tuple(form.weight_words for form in FORMS)
INPUT_WORDS = tuple(form.input_words for form in FORMS)
WIDENED = tuple(form.widened for form in FORMS)
