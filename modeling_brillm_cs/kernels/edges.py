"""Kernels over the table of matrices, whose shape is (rows, d + 1, d)."""

from typing import Any

import numpy as np
from numpy import ndarray

from .simd import copysign, kernel, load, minimum, store, total, zeros

# erfc(a) ≈ (1 + A1 a + … + A6 a⁶)⁻¹⁶ to within 3e-7 (Abramowitz and Stegun, 7.1.28).
A1, A2, A3, A4, A5, A6 = 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638
ROOT_HALF = 0.5**0.5


@kernel
def gelu(x: Any) -> tuple[Any, Any]:
    """GeLU and its slope."""
    a = minimum(copysign(x, 1.0) * ROOT_HALF, 6.0)
    r = 1.0 / (1.0 + a * (A1 + a * (A2 + a * (A3 + a * (A4 + a * (A5 + a * A6))))))
    r4 = (r * r) * (r * r)
    tail = (r4 * r4) * (r4 * r4)
    cdf = 0.5 + copysign(0.5 - 0.5 * tail, x)
    rise = A1 + a * (2 * A2 + a * (3 * A3 + a * (4 * A4 + a * (5 * A5 + a * (6 * A6)))))
    return x * cdf, cdf + x * (8 * ROOT_HALF) * tail * r * rise


@kernel
def affine(table: ndarray, row: int, signals: ndarray, token: int, lanes: tuple) -> Any:
    """[z, 1] @ table[row], in two sums so that one need not wait for the other."""
    width = len(lanes)
    base = row * (width + 1)
    even, odd = load(table, base + width, lanes), zeros(lanes)
    for j in range(width):
        even, odd = odd, even + load(table, base + j, lanes) * signals[token, j]
    return even + odd


@kernel
def product(table: ndarray, rows: ndarray, signals: ndarray, out: ndarray, lanes: tuple) -> None:
    for token in range(len(rows)):
        drive = zeros(lanes)
        for r in range(rows.shape[1]):
            if rows[token, r] >= 0:
                drive = drive + affine(table, rows[token, r], signals, token, lanes)
        store(out, token, drive)


@kernel
def transposed_product(table: ndarray, rows: ndarray, gradients: ndarray, out: ndarray, lanes: tuple) -> None:
    width = len(lanes)
    for token in range(len(rows)):
        gradient = load(gradients, token, lanes)
        for j in range(width):
            column = zeros(lanes)
            for r in range(rows.shape[1]):
                if rows[token, r] >= 0:
                    column = column + load(table, rows[token, r] * (width + 1) + j, lanes)
            out[token, j] = total(column * gradient)


@kernel
def all_strengths(
    table: ndarray, starts: ndarray, targets: ndarray, target_bias: ndarray, sources: ndarray,
    signals: ndarray, drives: ndarray, out: ndarray, lanes: tuple,
) -> None:  # fmt: skip
    for token in np.argsort(sources):  # Tokens with one source follow each other, while its matrices are in cache.
        drive = load(drives, token, lanes)
        for target in range(len(target_bias)):
            energy = gelu(drive + load(target_bias, target, lanes))[0]
            out[token, target] = total(energy * energy)
        for row in range(starts[sources[token]], starts[sources[token] + 1]):
            own = affine(table, row, signals, token, lanes)
            energy = gelu(drive + load(target_bias, targets[row], lanes) + own)[0]
            out[token, targets[row]] = total(energy * energy)
        np.sqrt(out[token], out[token])


@kernel
def contrast(
    table: ndarray, target_bias: ndarray, signals: ndarray, drives: ndarray, scale: float, order: ndarray,
    groups: ndarray, true: tuple, rivals: tuple, gradients: tuple, pairs: tuple, lanes: tuple,
) -> tuple[float, int]:  # fmt: skip
    """The summed loss of each true token against its source's rivals, and all its gradients, in one pass.

    Gradients of own edges are left as `pairs` of (row, token, gradient of the drive). Returns the loss and their count.
    """
    width, size = len(lanes), rivals[0].shape[1] + 1
    to_bias, to_signals, to_drives = gradients
    pair_rows, pair_tokens, pair_gradients = pairs
    targets, rows = np.empty(size, np.int64), np.empty(size, np.int64)
    logits, norms = np.empty(size, np.float32), np.empty(size, np.float32)
    slopes = np.empty((size, width), np.float32)
    loss, used = 0.0, 0
    for token in order:
        group, count = groups[token], 1
        targets[0], rows[0], logits[0] = true[0][token], true[1][token], true[2][token]
        for k in range(size - 1):
            if rivals[2][group, k] > -np.inf and rivals[0][group, k] != targets[0]:
                targets[count], rows[count], logits[count] = (
                    rivals[0][group, k],
                    rivals[1][group, k],
                    rivals[2][group, k],
                )
                count += 1

        common, best = load(drives, token, lanes), np.float32(-1e30)
        for k in range(count):
            drive = common + load(target_bias, targets[k], lanes)
            if rows[k] >= 0:
                drive = drive + affine(table, rows[k], signals, token, lanes)
            energy, slope = gelu(drive)
            store(slopes, k, energy * slope)
            norms[k] = np.sqrt(total(energy * energy))
            logits[k] += scale * norms[k]
            best = max(best, logits[k])
        loss += best - logits[0]
        partition = np.float32(0)
        for k in range(count):
            logits[k] = np.exp(logits[k] - best)
            partition += logits[k]
        loss += np.log(partition)
        logits[0] -= partition

        first, summed = used, zeros(lanes)
        for k in range(count):
            gradient = load(slopes, k, lanes) * (scale * logits[k] / (partition * max(norms[k], np.float32(1e-12))))
            summed = summed + gradient
            store(to_bias, targets[k], load(to_bias, targets[k], lanes) + gradient)
            if rows[k] >= 0:
                pair_rows[used], pair_tokens[used] = rows[k], token
                store(pair_gradients, used, gradient)
                used += 1
        store(to_drives, token, summed)
        for j in range(width):
            column = zeros(lanes)
            for pair in range(first, used):
                weights = load(table, pair_rows[pair] * (width + 1) + j, lanes)
                column = column + weights * load(pair_gradients, pair, lanes)
            to_signals[token, j] = total(column)
    return loss, used


@kernel
def update_rows(
    table: ndarray, squares: ndarray, rows: ndarray, tokens: ndarray, gradients: ndarray, signals: ndarray,
    rate: float, decay: float, lanes: tuple,
) -> None:  # fmt: skip
    """Row-wise Adagrad. Each touched row's gradient is summed from its outer products and used at once."""
    width = len(lanes)
    # Chain the pairs of each row together; `heads` is the only work that grows with the table, at 4 bytes a row.
    heads, following = np.full(len(table), -1, np.int32), np.empty(len(rows), np.int32)
    for pair in range(len(rows)):
        following[pair] = heads[rows[pair]]
        heads[rows[pair]] = pair
    summed = np.empty((width + 1, width), np.float32)
    for row in np.flatnonzero(heads >= 0):
        base, pair = row * (width + 1), heads[row]
        for j in range(width + 1):
            store(summed, j, load(table, base + j, lanes) * decay)
        while pair >= 0:
            gradient, token = load(gradients, pair, lanes), tokens[pair]
            for j in range(width):
                store(summed, j, load(summed, j, lanes) + gradient * signals[token, j])
            store(summed, width, load(summed, width, lanes) + gradient)
            pair = following[pair]
        square = zeros(lanes)
        for j in range(width + 1):
            square = square + load(summed, j, lanes) * load(summed, j, lanes)
        squares[row] += total(square)
        step = rate / np.sqrt(squares[row])
        for j in range(width + 1):
            store(table, base + j, load(table, base + j, lanes) - load(summed, j, lanes) * step)
