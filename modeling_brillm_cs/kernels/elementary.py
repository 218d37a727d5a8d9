"""exp and log of float32 in plain arithmetic, which LLVM vectorises. The C library's take one number at a time."""

import numpy as np
from numpy import float32, int32, ndarray

from .simd import kernel

LN2 = float32(np.log(2))
ROOT_HALF_AS_BITS = 0x3F3504F3
LEAST_EXPONENT = float32(-80)  # Smaller results would soon be subnormal, and slow.


@kernel
def exp(x: float32) -> float32:
    """2ⁿ·eʳ, with Taylor's series for |r| ≤ ln(2)/2."""
    x = max(x, LEAST_EXPONENT)
    n = np.floor(x / LN2 + float32(0.5))
    r, series = x - n * LN2, float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + float32(coefficient)
    return series * int32((int32(n) + 127) << 23).view(float32)


@kernel
def log(x: float32) -> float32:
    """For x = 2ⁿ·m > 0, with m near 1: n·ln 2 + 2·artanh((m − 1) / (m + 1))."""
    bits = float32(x).view(int32)
    n = int32(int32(bits - ROOT_HALF_AS_BITS) >> 23)
    m = int32(bits - (n << 23)).view(float32)
    s = (m - float32(1)) / (m + float32(1))
    square = s * s
    return float32(n) * LN2 + s * (
        float32(2) + square * (float32(2 / 3) + square * (float32(0.4) + square * float32(2 / 7)))
    )


@kernel
def normalise(scores: ndarray) -> ndarray:
    """Makes each row of scores log-probabilities in place, and returns the probabilities."""
    out = np.empty_like(scores)
    for row in range(len(scores)):
        logs, probabilities, best, total = scores[row], out[row], scores[row, 0], float32(0)
        for token in range(len(logs)):
            best = logs[token] if logs[token] > best else best
        for token in range(len(logs)):
            probabilities[token] = exp(logs[token] - best)
            total += probabilities[token]
        shift, scale = best + log(total), float32(1) / total
        for token in range(len(logs)):
            logs[token] -= shift
            probabilities[token] *= scale
    return out
