"""Kernels of the Count-Sketch and of its reader. `rows` holds the fields of `count_sketch.Rows`."""

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray

from ..experts import LEAST_READ_LOG, ONE_AS_BITS, READER_WIDTH, SKETCH_VIEWS, scramble
from .simd import kernel

VIEWS = len(SKETCH_VIEWS)
BLOCK = 512  # tokens whose features stay in the first cache while every hidden unit reads them

register_jitable(scramble)


@kernel
def locate(rows: tuple, row: int, recent: ndarray, size: int, position: int) -> tuple[int, int]:
    """The row's offset for the context, and the signed amount that the token at `position` adds to it."""
    _, contexts, half_lives, _, widths, first_amounts = rows
    code = row * size
    for back in range(contexts[row]):
        code = scramble(code, recent[back])
    amount = first_amounts[row] + first_amounts[row] * (position % half_lives[row]) // half_lives[row]
    return code // 2 % widths[row], amount * (1 - 2 * (code % 2))


@kernel
def write(rows: tuple, cells: ndarray, recent: ndarray, size: int, position: int, token: int) -> None:
    _, _, half_lives, starts, widths, _ = rows
    largest = np.iinfo(cells.dtype).max
    for row in range(len(starts)):
        line = cells[starts[row] : starts[row] + widths[row]]
        if position and position % half_lives[row] == 0:
            for place in range(len(line)):
                line[place] = (line[place] + (line[place] < 0)) >> 1
        offset, amount = locate(rows, row, recent, size, position)
        place = (offset + token) % len(line)
        line[place] = max(-largest, min(largest, line[place] + amount))
    for back in range(len(recent) - 1, 0, -1):
        recent[back] = recent[back - 1]
    recent[0] = token


@kernel
def read(rows: tuple, cells: ndarray, recent: ndarray, position: int, out: ndarray) -> None:
    views, _, _, starts, widths, _ = rows
    # Bits are ordered as positive floats are. A minimum of floats compiles to masked stores, which are slow on AMD.
    size, bits = out.shape[1], out.view(np.int32)
    flat = bits.ravel()
    for place in range(len(flat)):
        flat[place] = 2**31 - 1
    for row in range(len(starts)):
        offset, amount = locate(rows, row, recent, size, position)
        scale, first = np.float32(1) / np.float32(amount), 0
        while first < size:  # The slice wraps around the row's end.
            line, estimates = cells[starts[row] + offset : starts[row] + widths[row]], bits[views[row], first:]
            for token in range(min(len(line), len(estimates))):
                reading = np.float32(np.float32(line[token]) * scale).view(np.int32)
                estimates[token] = min(estimates[token], max(reading, np.int32(0)))
            first, offset = first + len(line), 0


@kernel
def advance(sketch: tuple, tokens: ndarray, mask: ndarray, out: ndarray) -> None:
    """`out` has no columns when nothing is to be read."""
    rows, cells, recent, lengths = sketch
    for b in range(tokens.shape[0]):
        for t in range(tokens.shape[1]):
            if mask[b, t]:
                write(rows, cells[b], recent[b], out.shape[3], lengths[b], tokens[b, t])
                lengths[b] += 1
            if out.shape[1]:
                read(rows, cells[b], recent[b], lengths[b] - 1, out[b, t])


@kernel
def describe(probabilities: ndarray, estimates: ndarray, frequencies: ndarray, features: ndarray) -> None:
    zero, one = np.float32(0), np.float32(1)
    for n in range(len(estimates)):
        model = probabilities[n]
        for view in range(VIEWS):
            row, total, squares, agreement, covered = estimates[n, view], zero, zero, zero, zero
            for token in range(len(row)):
                total += row[token]
                squares += row[token] * row[token]
                agreement += row[token] * model[token]
                covered += min(row[token], one) * model[token]
            features[n, view] = np.log1p(total) / 4
            features[n, VIEWS + view] = np.sqrt(squares) / (total + 1)
            features[n, 2 * VIEWS + view] = np.log(agreement + 1e-3) / 4
            features[n, 3 * VIEWS + view] = covered
        squares = zero
        for token in range(len(model)):
            squares += model[token] * model[token]
        features[n, -2], features[n, -1] = np.log(squares) / 3, np.log1p(frequencies[n]) / 3 - 3


@kernel
def rough_log(estimate: np.float32) -> np.float32:
    bits = np.float32(np.float32(1) + np.float32(8) * estimate).view(np.int32)
    return np.float32(np.int32(bits - ONE_AS_BITS)) / np.float32(3 * 2**23)


@kernel
def add_copies(scores: ndarray, share: np.float32, pairs: ndarray) -> None:
    for token in range(len(scores)):
        if pairs[token] > 0:
            scores[token] = np.logaddexp(scores[token], share + np.float32(2) * np.log(rough_log(pairs[token])))


@kernel
def corrections(
    logs: ndarray, estimates: ndarray, gate: ndarray, token_weight: ndarray, token_bias: ndarray, out: ndarray
) -> None:
    features, sums = np.empty((1 + VIEWS) * BLOCK, np.float32), np.empty(BLOCK, np.float32)
    for n in range(len(logs)):
        for first in range(0, logs.shape[1], BLOCK):
            block = logs[n, first : first + BLOCK]
            for token in range(len(block)):
                features[token] = max(block[token], np.float32(LEAST_READ_LOG)) / np.float32(3) + np.float32(2)
            for view in range(VIEWS):
                row, feature = estimates[n, view, first:], features[(1 + view) * BLOCK :]
                for token in range(len(block)):
                    feature[token] = rough_log(row[token])
            sums[:] = 0
            for unit in range(READER_WIDTH):
                weights, biases = token_weight[unit], token_bias[unit, first:]
                bias, weight = gate[n, 0, unit], gate[n, 1, unit]
                for token in range(len(block)):
                    hidden = biases[token] + bias
                    for column in range(1 + VIEWS):
                        hidden += weights[column] * features[column * BLOCK + token]
                    sums[token] += weight * max(hidden, np.float32(0))
            result = out[n, first:]
            for token in range(len(block)):
                result[token] = sums[token]
