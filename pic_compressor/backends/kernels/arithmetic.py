"""The functions of a layer that act on one vector or one row. They are right to about 1e-7, as PyTorch's are."""

import math
from typing import Any

from .vectors import LANES, copies, kernel, load, nearest, power_of_two, store, total, where_above

# Taylor's coefficients, the highest first.
EXPONENTIAL = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
SINE = tuple((-1) ** power / math.factorial(2 * power + 1) for power in range(5, -1, -1))
COSINE = tuple((-1) ** power / math.factorial(2 * power) for power in range(6, -1, -1))
# Each in parts so short that their whole multiples are exact.
LOG_2 = 0.693359375, math.log(2) - 0.693359375
PI = 3.125, 0.0166015625, math.pi - 3.1416015625


@kernel
def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    result = copies(coefficients[0])
    for at in range(1, len(coefficients)):
        result = result * x + coefficients[at]
    return result


@kernel
def exp(x: Any) -> Any:
    """Of numbers up to 87. Below -87 it is 0, since smaller results would be subnormal, and slow to work with."""
    twos = nearest(x * (1 / math.log(2)))
    return where_above(-87, x, 0, _polynomial(EXPONENTIAL, x - twos * LOG_2[0] - twos * LOG_2[1]) * power_of_two(twos))


@kernel
def silu(x: Any) -> Any:
    return x / (1 + exp(where_above(-87, x, 87, 0 - x)))


@kernel
def copy(target: int, source: int, size: int) -> None:
    for at in range(0, size, LANES):
        store(target + at, load(source + at))


@kernel
def clear(target: int, size: int) -> None:
    for at in range(0, size, LANES):
        store(target + at, 0)


@kernel
def rms_norm(target: int, source: int, weight: int, size: int, epsilon: float) -> None:
    squares = copies(0)
    for at in range(0, size, LANES):
        squares = squares + load(source + at) * load(source + at)
    scale = 1 / math.sqrt(total(squares) / size + epsilon)
    for at in range(0, size, LANES):
        store(target + at, load(source + at) * scale * load(weight + at))


@kernel
def find_turn(turn: int, position: float, frequencies: int, size: int, gain: float) -> None:
    """Write `size` cosines and as many sines, as `Rotation` holds them. The first half of `frequencies` is negated."""
    for at in range(0, size, LANES):
        angles = where_above(1, 0, load(frequencies + at) * position, 0)  # rounded, as PyTorch's, before any sum
        half_turns = nearest(angles * (1 / math.pi))
        rest = angles - half_turns * PI[0] - half_turns * PI[1] - half_turns * PI[2]
        oddness = half_turns - 2 * nearest(half_turns * 0.5)
        sign = gain - 2 * gain * oddness * oddness
        store(turn + at, sign * _polynomial(COSINE, rest * rest))
        store(turn + size + at, sign * rest * _polynomial(SINE, rest * rest))


@kernel
def rotate(target: int, source: int, turn: int, size: int) -> None:
    """`turn` has room for 4 × size numbers. The head is written twice after the sines, and read from its middle."""
    twice = turn + 2 * size
    copy(twice, source, size)
    copy(twice + size, source, size)
    for at in range(0, size, LANES):
        store(target + at, load(twice + at) * load(turn + at) + load(twice + size // 2 + at) * load(turn + size + at))
