"""The model's `forward` for one token in every row, as two kernels. A linear map is a pair (weight, bias)."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..experts import LEAST_PROBABILITY, NUM_EXPERTS, TOPIC_PARTS
from .counts import advance, describe, first_at_least, prior_after
from .edges import all_strengths, product
from .simd import kernel

Linear = tuple[ndarray, ndarray]


class Network(NamedTuple):
    """A part that the model lacks is empty."""

    table: ndarray
    edges: tuple  # keys, starts, targets
    node_rows: ndarray
    target_bias: ndarray
    node_vectors: ndarray
    shared: Linear
    narrow: Linear
    write: Linear  # from the memory and an energy to the next memory
    readout: Linear
    norm: Linear
    energy_scale: float


class Prior(NamedTuple):
    bigrams: tuple  # starts, targets, mass, backoff, unigram
    phrases: tuple  # keys, starts, targets, cumulative mass
    from_counts: Linear
    from_signal: Linear
    to_shares: Linear


@kernel
def apply(linear: Linear, inputs: ndarray) -> ndarray:
    weight, out = linear[0], linear[1].copy()
    for row in range(len(out)):
        weights, total = weight[row], np.float32(0)
        for column in range(len(inputs)):
            total += weights[column] * inputs[column]
        out[row] += total
    return out


@kernel
def shares_of(logits: ndarray, totals: ndarray) -> ndarray:
    """The first logit's share, then the worth of one unit of each total."""
    for part in range(len(totals)):
        if totals[part] == 0:
            logits[1 + part] = -np.inf
    shares = np.exp(logits - logits.max())
    shares /= shares.sum()
    for part in range(len(totals)):
        shares[1 + part] /= totals[part] or 1
    return shares


@kernel
def find(links: tuple, size: int, source: int, target: int) -> int:
    keys, starts = links[:2]
    index = first_at_least(keys, starts[source], starts[source + 1], source * size + target)
    return index if keys[index] == source * size + target else -1


@kernel
def drive(network: Network, rows: ndarray, signal: ndarray, lanes: tuple) -> tuple[ndarray, ndarray]:
    """Through the shared matrix and the table's `rows`, and the narrow signal that those read: (1, d), (1, rank)."""
    narrow, drive = apply(network.narrow, signal).reshape(1, -1), np.empty((1, len(lanes)), np.float32)
    product(network.table, rows.reshape(1, -1), narrow, drive, lanes)
    return drive + apply(network.shared, signal), narrow


@kernel
def read_signal(network: Network, memory: ndarray, signal: ndarray) -> None:
    size = len(signal)
    if not len(network.readout[1]):
        signal[:] = memory
        return
    read = apply(network.readout, memory)
    if len(read) > size:
        read = read[:size] / (np.float32(1) + np.exp(-read[:size])) * read[size:]
    signal[:] = (read - read.mean()) / np.sqrt(read.var() + 1e-5) * network.norm[0] + network.norm[1]


@kernel
def add_phrases(prior: Prior, recent: ndarray, signal: ndarray, probabilities: ndarray) -> None:
    _, starts, targets, cumulative = prior.phrases
    size, levels, unknown = len(probabilities), len(recent) - 1, len(starts) - 2
    contexts, totals, features = np.empty(levels, np.int64), np.empty(levels), np.zeros((5, levels), np.float32)
    for level in range(levels):
        path = recent[-2 - level] if recent[-2 - level] >= 0 else unknown
        for token in recent[-1 - level :]:
            entry = find(prior.phrases, size, path, max(token, 0))
            path = entry + size if entry >= 0 else unknown
        low, high = starts[path], starts[path + 1]
        total, documents = cumulative[high] - cumulative[low], cumulative[path - size + 1] - cumulative[path - size]
        contexts[level], totals[level] = path, total
        for feature, value in enumerate((total, high - low, documents)):
            features[feature, level] = math.log1p(value) / 2
        features[3, level], features[4, level] = total > 0, total / (total + documents + 1)
    hidden = np.tanh(apply(prior.from_counts, features.ravel()) + apply(prior.from_signal, signal))
    shares = shares_of(apply(prior.to_shares, hidden), totals)
    probabilities *= shares[0]
    for level, path in enumerate(contexts):
        for entry in range(starts[path], starts[path + 1]):
            probabilities[targets[entry]] += shares[1 + level] * (cumulative[entry + 1] - cumulative[entry])


@kernel
def flow(network: Network, prior: Prior, state: tuple, tokens: ndarray, out: ndarray, lanes: Any) -> None:
    """Read a token in each row of `state`. `out[0]` gets the next tokens' scaled strengths, and `out[1]` the prior."""
    size = len(network.target_bias)
    for row, token in enumerate(tokens):
        memory, signal, recent = state[0][row], state[1][row], state[2][row]
        rows = np.array([find(network.edges, size, recent[-1], token), network.node_rows[recent[-1]]])
        energy = drive(network, rows, signal, lanes)[0][0] + network.target_bias[token]
        for j, value in enumerate(energy):
            energy[j] = 0.5 * value * (1 + math.erf(value / math.sqrt(2))) + network.node_vectors[token, j]
        memory[:] = apply(network.write, np.concatenate((memory, energy)))
        read_signal(network, memory, signal)
        recent[:-1], recent[-1] = recent[1:].copy(), token

        source, (_, starts, targets) = tokens[row : row + 1], network.edges
        common, narrow = drive(network, network.node_rows[token : token + 1], signal, lanes)
        strengths, probabilities = out[0][row : row + 1], out[1][row : row + 1]
        all_strengths(network.table, starts, targets, network.target_bias, source, narrow, common, strengths, lanes)
        scores = strengths[0]
        scores *= np.float32(network.energy_scale)
        if len(prior.bigrams[0]):
            prior_after(*prior.bigrams, source, probabilities)
        if len(recent) > 1:
            add_phrases(prior, recent, signal, probabilities[0])


@kernel
def mix(gates: tuple, counts: tuple, tokens: ndarray, seen: ndarray, probabilities: ndarray) -> None:
    """Count a token in each row, and mix the heavy hitters into `probabilities`."""
    gate_in, gate_out, rarity, frequencies = gates
    rows, size = probabilities.shape
    advance(counts, tokens.reshape(rows, 1), np.ones((rows, 1), np.bool_), seen.reshape(rows, 1, NUM_EXPERTS, size))
    features = np.empty((rows, gate_in[0].shape[1]), np.float32)
    totals = np.empty((rows, len(gate_out[1]) - 1), np.float32)
    describe(probabilities, seen, rarity, frequencies[tokens], features, totals)
    for row in range(rows):
        shares = shares_of(apply(gate_out, np.tanh(apply(gate_in, features[row]))), totals[row])
        mixed, scale = probabilities[row], np.full(size, shares[0], np.float32)
        for topic in range(totals.shape[1] - NUM_EXPERTS):
            counted, worth = seen[row, TOPIC_PARTS[topic]], shares[1 + NUM_EXPERTS + topic]
            for token in range(size):
                scale[token] += worth * counted[token] * rarity[token]
        for token in range(size):
            mixed[token] = mixed[token] * scale[token] + np.float32(LEAST_PROBABILITY)
        for expert in range(NUM_EXPERTS):
            if totals[row, expert]:
                counted, worth = seen[row, expert], shares[1 + expert]
                for token in range(size):
                    mixed[token] += worth * counted[token]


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
