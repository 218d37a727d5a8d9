"""The model's `forward` for one token in every row. A linear map is a pair (weight, bias)."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..experts import LEAST_PROBABILITY, NUM_EXPERTS, NUM_SKETCH_FEATURES, PAIR_VIEW, READER_WIDTH, TOPIC_PARTS
from . import sketch
from .counts import describe, first_at_least, prior_after
from .edges import all_strengths, product
from .elementary import log, normalise
from .simd import kernel

Linear = tuple[ndarray, ndarray]


class Network(NamedTuple):
    """A part that the model lacks is empty."""

    table: ndarray
    edges: tuple  # keys, starts, targets
    node_rows: ndarray
    target_bias: ndarray
    node_vectors: ndarray
    start_bias: ndarray
    frequencies: ndarray  # of the position encoding
    lag: int
    shared: Linear
    narrow: Linear
    write: Linear  # from the memory and an energy to the next memory
    shares: ndarray  # which take the place of `write` in the mean memory
    readout: Linear
    norm: Linear
    signal_limit: float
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
    if network.signal_limit:
        signal[:] = np.minimum(np.maximum(read, -network.signal_limit), network.signal_limit)
    else:
        signal[:] = (read - read.mean()) / np.sqrt(read.var() + 1e-5) * network.norm[0] + network.norm[1]


@kernel
def add_position(network: Network, position: int, drive: ndarray) -> None:
    for j, frequency in enumerate(network.frequencies):
        angle = np.float32(max(position - network.lag, 0)) * frequency
        drive[j] += math.cos(angle) if j % 2 else math.sin(angle)


@kernel
def remember(network: Network, memory: ndarray, energy: ndarray, position: int) -> None:
    if not len(network.shares):
        memory[:] = apply(network.write, np.concatenate((memory, energy)))
        return
    for j in range(len(memory)):
        memory[j] += network.shares[position, j // len(energy)] * (energy[j % len(energy)] - memory[j])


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
def flow(network: Network, state: tuple, tokens: ndarray, mask: ndarray, lanes: Any) -> None:
    """Read (B, T) tokens into `state`, skipping masked ones."""
    memories, signals, recents, lengths = state
    size = len(network.target_bias)
    for row, column in np.ndindex(tokens.shape):
        if not mask[row, column]:
            continue
        token, memory, signal, recent = tokens[row, column], memories[row], signals[row], recents[row]
        if lengths[row]:
            rows = np.array([find(network.edges, size, recent[-1], token), network.node_rows[recent[-1]]])
            energy = drive(network, rows, signal, lanes)[0][0] + network.target_bias[token]
        else:
            energy = network.start_bias[token] + np.float32(1 / len(lanes))
        add_position(network, lengths[row], energy)
        for j, value in enumerate(energy):
            energy[j] = 0.5 * value * (1 + math.erf(value / math.sqrt(2))) + network.node_vectors[token, j]
        remember(network, memory, energy, lengths[row])
        read_signal(network, memory, signal)
        for j in range(len(recent) - 1):
            recent[j] = recent[j + 1]
        recent[-1] = token
        lengths[row] += 1


@kernel
def score(network: Network, prior: Prior, state: tuple, lanes: Any) -> ndarray:
    """The network's score for each next token, in each row of `state`."""
    _, signals, recents, lengths = state
    _, starts, targets = network.edges
    size = len(network.target_bias)
    out, probabilities = np.empty((len(lengths), size), np.float32), np.ones((1, size), np.float32)
    for row in range(len(lengths)):
        signal, recent = signals[row], recents[row]
        source = recent[-1:]
        common, narrow = drive(network, network.node_rows[source], signal, lanes)
        add_position(network, lengths[row], common[0])
        strengths = out[row : row + 1]
        all_strengths(network.table, starts, targets, network.target_bias, source, narrow, common, strengths, lanes)
        if len(prior.bigrams[0]):
            prior_after(*prior.bigrams, source, probabilities)
        if len(recent) > 1:
            add_phrases(prior, recent, signal, probabilities[0])
        scores, priors = out[row], probabilities[0]
        for token in range(size):
            scores[token] = np.float32(network.energy_scale) * scores[token] + log(priors[token])
    return out


@kernel
def mix_table(gates: tuple, state: tuple, seen: ndarray, scores: ndarray) -> None:
    """Make `scores` the log-probabilities of the mixture with what the table has `seen`."""
    gate_in, gate_out, rarity, frequencies = gates
    probabilities, tokens = normalise(scores), state[2][:, -1]
    rows, size = probabilities.shape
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
        for token in range(size):
            scores[row, token] = log(mixed[token])


@kernel
def mix_sketch(reader: tuple, state: tuple, estimates: ndarray, scores: ndarray) -> None:
    """Make `scores` log-probabilities, with the reader's corrections from the sketch's `estimates`."""
    gate_in, from_signal, gate_out, token_weight, token_bias, frequencies = reader
    probabilities, signals, tokens = normalise(scores), state[1], state[2][:, -1]
    rows = len(tokens)
    features, gate = np.empty((rows, NUM_SKETCH_FEATURES), np.float32), np.empty((rows, 2, READER_WIDTH), np.float32)
    shares = np.empty(rows, np.float32)
    sketch.describe(probabilities, estimates, frequencies[tokens], features)
    for row in range(rows):
        hidden = np.tanh(apply(gate_in, features[row]) + apply(from_signal, signals[row]))
        outputs = apply(gate_out, hidden)
        for j in range(2 * READER_WIDTH):
            gate[row, j // READER_WIDTH, j % READER_WIDTH] = outputs[j]
        shares[row] = outputs[-1]
    corrections = np.empty_like(scores)
    sketch.corrections(scores, estimates, gate, token_weight, token_bias, corrections)
    for row in range(rows):
        logs, changes = scores[row], corrections[row]
        for token in range(len(logs)):
            logs[token] += changes[token]
        sketch.add_copies(logs, shares[row], estimates[row, PAIR_VIEW])
    normalise(scores)
