"""The equations, one token and one edge at a time, sharing no code with the model."""

import math
from collections import Counter, defaultdict

import torch
from torch.nn.functional import gelu


def encoding(position, width):
    waves = [math.sin, math.cos]
    return torch.tensor([waves[i % 2](position / 10_000 ** (2 * (i // 2) / width)) for i in range(width)])


def remember(memory, config, history):
    """The state, computed from the whole history at once."""

    def sketch(matrix, energies):
        shares = len(matrix) // len(config.sketch_decays)
        decay = torch.tensor(config.sketch_decays).repeat_interleave(shares)
        return sum((decay**age * (matrix @ e) for age, e in enumerate(reversed(energies))), torch.zeros(len(matrix)))

    if config.memory == "mean":
        return (memory.position_weights[: len(history)].softmax(0).T @ torch.stack(history)).flatten()
    if config.memory == "projection":
        matrix = torch.cat(list(memory.signs[: len(history)].float()), dim=1)
        return matrix @ torch.cat(history) / config.memory_size**0.5
    if config.memory == "hybrid":
        k = config.recent_steps
        recent = ([torch.zeros(config.hidden_size)] * k + history)[-k:]
        return torch.cat([*reversed(recent), sketch(memory.matrix, history[:-k])])
    if config.memory == "learned":
        return memory.gain * sketch(memory.up @ memory.down, history)
    return sketch(memory.matrix, history)


def edge(model, u, v):
    """The matrix and bias of the edge u -> v."""
    network, config = model.network, model.config
    own = network.graph.edges.tolist()
    rows = [own.index(key)] if (key := u * config.vocab_size + v) in own else []
    matrix, bias = network.shared.weight, network.shared_bias
    if config.node_terms:
        rows, bias = [*rows, len(own) + u], bias + network.target_bias[v]
    narrow = network.narrow.weight if config.edge_rank else torch.eye(matrix.shape[1])
    for row in rows:
        matrix, bias = matrix + network.edges.weight[row, :-1].T @ narrow, bias + network.edges.weight[row, -1]
    return matrix, bias


def documents_with(passages):
    """How many passages each n-gram of up to five tokens ends in. `passages` has a (token, passage) for each token."""
    tokens = [token for token, _ in passages]
    found = {
        (tuple(tokens[end - n : end]), passages[end - 1][1]) for n in range(2, 6) for end in range(n, len(tokens) + 1)
    }
    return Counter(gram for gram, _ in found)


def prior(model, counts, text, signal):
    """P(v) after `text`, from `documents_with`."""
    network, size = model.network, model.config.vocab_size
    bigrams = network.graph.tables()[1].after(torch.tensor(text[-1:]))[0]
    if model.config.prior_order == 2:
        return bigrams
    contexts = [tuple(([-1] * n + text)[-n:]) for n in range(2, model.config.prior_order)]

    def mass(*gram):
        return 4.0 * (counts[gram] - 1) + (len(gram) <= model.config.complete_order) if counts[gram] else 0.0

    masses = torch.tensor([[mass(*context, v) for v in range(size)] for context in contexts])
    totals, spread = masses.sum(1), torch.tensor([mass(*context) for context in contexts])
    sizes = torch.cat([totals, (masses > 0).sum(1), spread]).log1p() / 2
    gate = network.phrase_gate
    features = torch.cat([sizes, totals.sign(), totals / (totals + spread + 1)])
    odds = gate.to_shares((gate.from_counts(features) + gate.from_signal(signal)).tanh()).exp()
    mixed = odds[0] * bigrams + (odds[1:] / totals.clamp(min=1)) @ masses
    return mixed / (odds[0] + odds[1:] @ totals.sign())


def flow(model, tokens):
    """‖E_v‖ for every v after every token, (T, V), and each token's signal."""
    network, config = model.network, model.config
    width, history, rows, signals = config.hidden_size, [], [], []
    energy = gelu(1 / width + network.start_bias.weight[tokens[0]] + config.position_encoding * encoding(0, width))
    for i, u in enumerate(tokens):
        history.append(energy + network.node_vectors.weight[u] if config.node_terms else energy)
        z = remember(network.memory, config, history)
        if config.readout:
            z, half = network.readout(z), config.signal_size
            z = network.norm(z[:half] * z[:half].sigmoid() * z[half:] if half else z)
        signals.append(z)
        shift = config.position_encoding * encoding(i + 1, width)
        energies = [gelu(w @ z + b + shift) for w, b in (edge(model, u, v) for v in range(config.vocab_size))]
        rows.append(torch.stack(energies).norm(dim=1))
        energy = energies[tokens[(i + 1) % len(tokens)]]
    return torch.stack(rows), signals


def followers(tokens, context, start=0):
    """How often each token at or after `start` followed the last `context` tokens."""
    ending = tokens[len(tokens) - context :]
    return Counter(tokens[i] for i in range(max(start, context), len(tokens)) if tokens[i - context : i] == ending)


def kneser_ney(stream, size, order):
    """Returns probability(context, token), by Chen and Goodman's recursion."""
    counts = {order: Counter(zip(*(stream[i:] for i in range(order)), strict=False))}
    for n in range(order - 1, 0, -1):
        counts[n] = Counter(gram[1:] for gram in set(zip(*(stream[i:] for i in range(n + 1)), strict=False)))
    after, discounts = defaultdict(dict), {}
    for n, table in counts.items():
        have = Counter(table.values())
        n1, n2, n3, n4 = (max(have[k], 1) for k in (1, 2, 3, 4))
        y = n1 / (n1 + 2 * n2)
        raw = 1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3
        discounts[n] = [0] + [min(max(d, 0.1), k + 0.95) for k, d in enumerate(raw)]
        for gram, count in table.items():
            after[gram[:-1]][gram[-1]] = count

    def probability(context, token):
        lower = probability(context[1:], token) if context else 1 / size
        if not (seen := after.get(tuple(context))):
            return lower
        d, count = discounts[len(context) + 1], seen.get(token, 0)
        return (count - d[min(count, 3)] + lower * sum(d[min(c, 3)] for c in seen.values())) / sum(seen.values())

    return probability
