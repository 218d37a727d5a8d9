"""The logits processors that default settings bring, and sampling."""

import heapq

import numpy as np
from numpy import ndarray

from .simd import kernel


@kernel
def penalise_repeats(ids: ndarray, scores: ndarray, penalty: float, skipped: ndarray) -> ndarray:
    """`skipped` counts the first tokens that go unpenalised: in each row, or in all alike."""
    changed = scores.copy()
    for row in range(len(ids)):
        for token in ids[row, skipped[row % len(skipped)] :]:
            if 0 <= token < scores.shape[1]:
                changed[row, token] = scores[row, token] * (penalty if scores[row, token] < 0 else 1 / penalty)
    return changed


@kernel
def forbid_repeats(ids: ndarray, scores: ndarray, size: int) -> ndarray:
    """Rule out each token that would repeat an n-gram of `size` tokens."""
    ending = ids.shape[1] - size + 1
    for row in range(len(ids)):
        for start in range(ending):
            matched, token = 0, ids[row, start + size - 1]
            while matched < size - 1 and ids[row, start + matched] == ids[row, ending + matched]:
                matched += 1
            if matched == size - 1 and 0 <= token < scores.shape[1]:
                scores[row, token] = -np.inf
    return scores


@kernel
def keep_best(scores: ndarray, count: int, filter_value: float) -> ndarray:
    """Replace every score below each row's `count` best."""
    for row in range(len(scores)):
        line = scores[row]
        best = list(line[:count])
        heapq.heapify(best)
        least = best[0]
        for token in range(count, len(line)):
            if line[token] > least:
                heapq.heapreplace(best, line[token])
                least = best[0]
        for token in range(len(line)):
            line[token] = np.float32(filter_value) if line[token] < least else line[token]
    return scores


@kernel
def draw(scores: ndarray, uniforms: ndarray) -> ndarray:
    """A token from the softmax of each row: where its running sum passes that row's uniform number."""
    tokens, weights = np.empty(len(scores), np.int64), np.empty(scores.shape[1])
    for row in range(len(scores)):
        line, best, total = scores[row], scores[row].max(), 0.0
        if not np.isfinite(best):
            raise RuntimeError("No token can be sampled: the scores are all minus infinity, or are not numbers.")
        for token in range(len(line)):
            if line[token] > -np.inf:
                total += np.exp(line[token] - best)
            weights[token] = total
        tokens[row] = np.searchsorted(weights, uniforms[row] * total, side="right")
    return tokens
