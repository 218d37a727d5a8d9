"""Kernels over counts: the heavy-hitter memory, the bigram prior, and the search of sparse rows."""

import numpy as np
from numpy import ndarray

from ..experts import (
    EMPTY,
    HASH_MODULUS,
    HASH_MULTIPLIER,
    LONGEST_CONTEXT,
    NUM_FEATURES,
    TOPIC_PARTS,
    WINDOW_EXPERTS,
    WINDOW_PARTS,
)
from .simd import kernel

CONTEXTS = tuple(context for context, _ in WINDOW_EXPERTS)
REACHES = tuple(reach or 2**30 for _, reach in WINDOW_EXPERTS)


@kernel
def locate(older: int, newer: int, order: int, size: int, buckets: int) -> tuple[int, int]:
    context = older * size + newer if order else newer
    return context, max(context, 0) * HASH_MULTIPLIER % HASH_MODULUS % buckets


@kernel
def write(
    window: ndarray, matches: ndarray, unigrams: ndarray, keys: ndarray, weights: ndarray, hits: ndarray, token: int
) -> None:
    leaving, size = window[2], len(unigrams)
    if leaving != EMPTY and keys.size:
        unigrams[leaving] += 1
        for order in range(2):
            context, bucket = locate(window[0], window[1], order, size, keys.shape[1])
            if context >= 0:
                key, slot = context * size + leaving, 0
                for other in range(keys.shape[2]):
                    if keys[order, bucket, other] == key:
                        slot = other
                        break
                    if weights[order, bucket, other] < weights[order, bucket, slot]:
                        slot = other
                if keys[order, bucket, slot] != key:
                    keys[order, bucket, slot], hits[order, bucket, slot] = key, 0
                hits[order, bucket, slot] += 1
                weights[order, bucket, slot] += 1
    for j in range(len(matches)):
        matches[j] = min(matches[j] + 1, LONGEST_CONTEXT) * (window[j + 2] == token)
    for j in range(len(window) - 1):
        window[j] = window[j + 1]
    window[-1] = token


@kernel
def read(window: ndarray, matches: ndarray, unigrams: ndarray, keys: ndarray, hits: ndarray, out: ndarray) -> None:
    size, document = len(unigrams), len(CONTEXTS)
    out[:] = 0
    for j in range(len(matches)):
        if window[j + 2] != EMPTY:
            for expert in range(document):
                if matches[j] < CONTEXTS[expert]:
                    break
                out[expert, window[j + 2]] += len(matches) - j <= REACHES[expert]
    for part in range(len(WINDOW_PARTS)):
        source, target = out[WINDOW_PARTS[part]], out[document + part]
        for token in range(size):
            target[token] = source[token] + (unigrams[token] if part == 0 else 0)
    for order in range(2 if keys.size else 0):
        context, bucket = locate(window[-2], window[-1], order, size, keys.shape[1])
        for slot in range(keys.shape[2]):
            if keys[order, bucket, slot] // size == context:
                out[document + 1 + order, keys[order, bucket, slot] % size] += hits[order, bucket, slot]


@kernel
def advance(counts: tuple, tokens: ndarray, mask: ndarray, out: ndarray) -> None:
    """`out` has no columns when nothing is to be read."""
    window, matches, unigrams, keys, weights, hits = counts
    for b in range(tokens.shape[0]):
        for t in range(tokens.shape[1]):
            if mask[b, t]:
                write(window[b], matches[b], unigrams[b], keys[b], weights[b], hits[b], tokens[b, t])
            if out.shape[1]:
                read(window[b], matches[b], unigrams[b], keys[b], hits[b], out[b, t])


@kernel
def describe(
    probabilities: ndarray, counts: ndarray, rarity: ndarray, frequencies: ndarray, features: ndarray, totals: ndarray
) -> None:
    """`totals` has more columns than there are experts when there are topics."""
    experts, zero = counts.shape[1], np.float32(0)
    for n in range(len(counts)):
        model, extra = probabilities[n], features[n, NUM_FEATURES:]
        features[n, experts] = np.log1p(frequencies[n]) / 4
        for expert in range(experts):
            row, total, squares, agreement, peak = counts[n, expert], zero, zero, zero, np.int32(0)
            bits = row.view(np.int32)  # ordered as the floats are; only a maximum of integers is vectorised
            for token in range(len(row)):
                total += row[token]
                squares += row[token] * row[token]
                agreement += row[token] * model[token]
                peak = max(peak, bits[token])
            totals[n, expert] = total
            features[n, expert] = np.log1p(total) / 4
            features[n, experts + 1 + expert] = total > 0
            features[n, 2 * experts + 1 + expert] = np.int32(peak).view(np.float32) / (total or 1)
            features[n, 3 * experts + 1 + expert] = np.sqrt(squares) / (total or 1)
            if len(extra):
                extra[expert] = np.log(agreement / (total or 1) + 1e-4) / 4 + 1
        if len(extra):
            bits, squares, peak = model.view(np.int32), zero, np.int32(0)
            for token in range(len(model)):
                squares += model[token] * model[token]
                peak = max(peak, bits[token])
            extra[experts], extra[experts + 1] = np.int32(peak).view(np.float32), np.log(squares) / 3
            for topic in range(len(TOPIC_PARTS)):
                row, total = counts[n, TOPIC_PARTS[topic]], zero
                for token in range(len(row)):
                    total += row[token] * model[token] * rarity[token]
                totals[n, experts + topic], extra[experts + 2 + topic] = total, np.log(total + 1e-3) / 3


@kernel
def prior_after(
    starts: ndarray, targets: ndarray, mass: ndarray, backoff: ndarray, unigram: ndarray, sources: ndarray, out: ndarray
) -> None:
    for n, source in enumerate(sources):
        row, weight = out[n], backoff[source]
        for token in range(len(row)):
            row[token] = weight * unigram[token]
        for entry in range(starts[source], starts[source + 1]):
            row[targets[entry]] += mass[entry]


@kernel
def first_at_least(ordered: ndarray, low: int, high: int, value: int) -> int:
    """Halves the range without a branch, as a processor cannot predict one here."""
    length = high - low + 1
    while length > 1:
        half = length // 2
        low += half * (ordered[low + half - 1] < value)
        length -= half
    return low


@kernel
def search(ordered: ndarray, low: ndarray, high: ndarray, values: ndarray, out: ndarray) -> None:
    for n in range(len(values)):
        out[n] = first_at_least(ordered, low[n], high[n], values[n])
