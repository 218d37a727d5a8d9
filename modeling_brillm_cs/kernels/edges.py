"""Kernels over the table of matrices, whose shape is (rows, rank + 1, d)."""

from typing import Any

import numpy as np
from numpy import ndarray

from .simd import copysign, kernel, load, maximum, minimum, store, total, zeros

# erfc(a) ≈ (1 + A1 a + … + A6 a⁶)⁻¹⁶ to within 3e-7 (Abramowitz and Stegun, 7.1.28).
A1, A2, A3, A4, A5, A6 = 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638
ROOT_HALF = 0.5**0.5
# a·Φ(−a) ≈ a·(B0 + B1 a + … + B5 a⁵)⁸ to within 1.5e-6, for a from 0 to 5. Beyond that, both are smaller still.
B0, B1, B2, B3, B4, B5 = 0.917003466, -0.0914911358, -0.0317212776, -0.00110847069, 0.00193975842, -0.000190959531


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
def squared_strength(x: Any) -> Any:
    """‖GeLU(x)‖², as GeLU(x) = max(x, 0) − |x|·Φ(−|x|). Scoring needs no slope, so it is spared `gelu`'s division."""
    a = minimum(copysign(x, 1.0), 5.0)
    root = B0 + a * (B1 + a * (B2 + a * (B3 + a * (B4 + a * B5))))
    half = (root * root) * (root * root)
    energy = maximum(x, 0.0) - a * (half * half)
    return total(energy * energy)


@kernel
def affine(table: ndarray, row: int, signals: ndarray, token: int, lanes: tuple) -> Any:
    """[z, 1] @ table[row], in two sums so that one need not wait for the other."""
    rank = table.shape[1] - 1
    base = row * (rank + 1)
    even, odd = load(table, base + rank, lanes), zeros(lanes)
    for j in range(rank):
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
    rank = table.shape[1] - 1
    for token in range(len(rows)):
        gradient = load(gradients, token, lanes)
        for j in range(rank):
            column = zeros(lanes)
            for r in range(rows.shape[1]):
                if rows[token, r] >= 0:
                    column = column + load(table, rows[token, r] * (rank + 1) + j, lanes)
            out[token, j] = total(column * gradient)


@kernel
def all_strengths(
    table: ndarray, starts: ndarray, targets: ndarray, target_bias: ndarray, sources: ndarray,
    signals: ndarray, drives: ndarray, out: ndarray, lanes: tuple,
) -> None:  # fmt: skip
    for token in np.argsort(sources):  # Tokens with one source follow each other, while its matrices are in cache.
        drive = load(drives, token, lanes)
        for target in range(len(target_bias)):
            out[token, target] = squared_strength(drive + load(target_bias, target, lanes))
        for row in range(starts[sources[token]], starts[sources[token] + 1]):
            edge_drive = affine(table, row, signals, token, lanes)
            out[token, targets[row]] = squared_strength(drive + load(target_bias, targets[row], lanes) + edge_drive)
        np.sqrt(out[token], out[token])


@kernel
def contrast(
    table: ndarray, target_bias: ndarray, signals: ndarray, drives: ndarray, scale: float, order: ndarray,
    candidates: tuple, gradients: tuple, pairs: tuple, lanes: tuple,
) -> tuple[float, int]:  # fmt: skip
    """The summed loss of each true token among its candidates, and all its gradients, in one pass.

    Gradients of own edges are left as `pairs` of (row, token, gradient of the drive). Returns the loss and their count.
    """
    all_targets, all_rows, weights = candidates
    to_bias, to_signals, to_drives, to_weights = gradients
    pair_rows, pair_tokens, pair_gradients = pairs
    rank, size = table.shape[1] - 1, weights.shape[1]
    targets, rows, slots = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, np.int64)
    masses, norms, odds = np.empty(size, np.float32), np.empty(size, np.float32), np.empty(size, np.float32)
    slopes, slot_of = np.empty((size, len(lanes)), np.float32), np.full(len(target_bias), -1)
    loss, used = 0.0, 0
    for token in order:
        # A token that several parts of the prior drew takes one slot, with the sum of their weights.
        count = 0
        for k in range(size):
            target, slots[k] = all_targets[token, k], -1
            if k == 0 or (weights[token, k] > 0 and slot_of[target] != 0):
                if slot_of[target] < 0:
                    slot_of[target], targets[count], rows[count], masses[count] = count, target, all_rows[token, k], 0
                    count += 1
                slots[k] = slot_of[target]
                masses[slots[k]] += weights[token, k]

        common, best = load(drives, token, lanes), np.float32(0)
        for k in range(count):
            drive = common + load(target_bias, targets[k], lanes)
            if rows[k] >= 0:
                drive = drive + affine(table, rows[k], signals, token, lanes)
            energy, slope = gelu(drive)
            store(slopes, k, energy * slope)
            norms[k] = np.sqrt(total(energy * energy))
            best, slot_of[targets[k]] = max(best, scale * norms[k]), -1
        partition = np.float32(0)
        for k in range(count):
            odds[k] = np.exp(scale * norms[k] - best)
            partition += masses[k] * odds[k]
        loss += np.log(partition / masses[0]) + best - scale * norms[0]
        for k in range(count):
            odds[k] /= partition  # from here on, the loss's slope in the slot's weight
        odds[0] -= 1 / masses[0]
        for k in range(size):
            if slots[k] >= 0:
                to_weights[token, k] = odds[slots[k]]

        first, summed = used, zeros(lanes)
        for k in range(count):
            gradient = load(slopes, k, lanes) * (scale * odds[k] * masses[k] / max(norms[k], np.float32(1e-12)))
            summed = summed + gradient
            store(to_bias, targets[k], load(to_bias, targets[k], lanes) + gradient)
            if rows[k] >= 0:
                pair_rows[used], pair_tokens[used] = rows[k], token
                store(pair_gradients, used, gradient)
                used += 1
        store(to_drives, token, summed)
        for j in range(rank):
            column = zeros(lanes)
            for pair in range(first, used):
                row = load(table, pair_rows[pair] * (rank + 1) + j, lanes)
                column = column + row * load(pair_gradients, pair, lanes)
            to_signals[token, j] = total(column)
    return loss, used


@kernel
def update_rows(
    table: ndarray, squares: ndarray, rows: ndarray, tokens: ndarray, gradients: ndarray, signals: ndarray,
    rate: float, decay: float, lanes: tuple,
) -> None:  # fmt: skip
    """Row-wise Adagrad. Each touched row's gradient is summed from its outer products and used at once."""
    rank = table.shape[1] - 1
    # Chain the pairs of each row together; `heads` is the only work that grows with the table, at 4 bytes a row.
    heads, following = np.full(len(table), -1, np.int32), np.empty(len(rows), np.int32)
    for pair in range(len(rows)):
        following[pair] = heads[rows[pair]]
        heads[rows[pair]] = pair
    summed = np.empty((rank + 1, len(lanes)), np.float32)
    for row in np.flatnonzero(heads >= 0):
        base, pair = row * (rank + 1), heads[row]
        for j in range(rank + 1):
            store(summed, j, load(table, base + j, lanes) * decay)
        while pair >= 0:
            gradient, token = load(gradients, pair, lanes), tokens[pair]
            for j in range(rank):
                store(summed, j, load(summed, j, lanes) + gradient * signals[token, j])
            store(summed, rank, load(summed, rank, lanes) + gradient)
            pair = following[pair]
        square = zeros(lanes)
        for j in range(rank + 1):
            square = square + load(summed, j, lanes) * load(summed, j, lanes)
        squares[row] += total(square)
        step = rate / np.sqrt(squares[row])
        for j in range(rank + 1):
            store(table, base + j, load(table, base + j, lanes) - load(summed, j, lanes) * step)
