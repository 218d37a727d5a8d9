"""A model as NumPy views, since a token's arithmetic takes less time than dispatching tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..experts import NUM_EXPERTS, SKETCH_VIEWS
from . import counts, sketch, steps

Array = np.ndarray
NO_FLOATS, NO_INTEGERS = np.empty(0, np.float32), np.empty(0, np.int64)
NO_MAP = np.empty((0, 0), np.float32), NO_FLOATS


def array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy())


def linear(function: Callable[[Tensor], Tensor], inputs: int) -> steps.Linear:
    """An affine function's weight and bias. If an adapter wraps it, they are read off its values."""
    if type(function) is nn.Linear:
        bias = torch.zeros(function.out_features) if function.bias is None else function.bias
        return array(function.weight), array(bias)
    values = function(torch.eye(inputs + 1, inputs))
    return array((values[:-1] - values[-1]).T), array(values[-1])


def linears(*layers: nn.Linear) -> list[steps.Linear]:
    return [linear(layer, layer.in_features) for layer in layers]


def embeddings(layer: nn.Embedding) -> Array:
    return array(layer.weight if type(layer) is nn.Embedding else layer(torch.arange(len(layer.weight))))


def network_arrays(network: Any) -> steps.Network:
    config, signal = network.config, network.shared.in_features
    width, size, nodes = config.hidden_size, config.memory_size, torch.arange(config.vocab_size)
    shared, bias = linear(network.shared, signal)
    memory, sinusoids, is_mean = network.memory, network.sinusoids, config.memory == "mean"
    has_norm = config.readout and not config.signal_limit
    return steps.Network(
        table=array(network.edges(torch.float32)),
        edges=tuple(map(array, network.graph.tables()[0][:3])),
        node_rows=array(network.node_rows(nodes)),
        target_bias=array(network.targets()),
        node_vectors=embeddings(network.node_vectors) if config.node_terms else array(network.targets()),
        start_bias=embeddings(network.start_bias),
        frequencies=array(sinusoids.frequencies) if sinusoids else NO_FLOATS,
        lag=sinusoids.lag if sinusoids else 0,
        shared=(shared, bias + array(network.shared_bias)),
        narrow=linear(network.narrow, signal),
        write=NO_MAP if is_mean else linear(lambda x: memory(*x.split([size, width], dim=1), None), size + width),
        shares=array(memory.shares(config.max_positions)) if is_mean else NO_MAP[0],
        readout=linear(network.readout, size) if config.readout else NO_MAP,
        norm=(array(network.norm.weight), array(network.norm.bias)) if has_norm else (NO_FLOATS,) * 2,
        signal_limit=float(config.signal_limit),
        energy_scale=float(config.energy_scale),
    )


def prior_arrays(network: Any) -> steps.Prior:
    prior, phrases = network.graph.tables()[1], network.graph.phrases()
    tensors = prior.links.starts, prior.links.targets, prior.mass, prior.backoff, prior.unigram
    bigrams = tuple(array(tensor if network.config.bigram_prior else tensor[:0]) for tensor in tensors)
    if not phrases:
        return steps.Prior(bigrams, (NO_INTEGERS,) * 4, NO_MAP, NO_MAP, NO_MAP)
    gate = network.phrase_gate
    maps = linears(gate.from_counts, gate.from_signal, gate.to_shares)
    return steps.Prior(bigrams, tuple(map(array, (*phrases.links[:3], phrases.cumulative))), *maps)


def sketch_arrays(count_sketch: Any) -> tuple:
    tensors = count_sketch.cells, count_sketch.recent, count_sketch.length
    return tuple(map(array, count_sketch.rows)), *(tensor.numpy() for tensor in tensors)


class Stepper:
    """The model's `forward` with `logits_to_keep=1`. Its memory is the mean, or one that ignores position."""

    def __init__(self, model: PreTrainedModel, state: Any) -> None:
        network, config = model.network, model.config
        self.network, self.prior = network_arrays(network), prior_arrays(network)
        self.state = tuple(map(array, (state.memory, state.signal, state.recent, state.length)))
        self.lanes = (0,) * config.hidden_size
        self.check_length = network.check_length if network.memory.max_length else None
        self.counts: tuple = ()
        if not config.heavy_hitters:
            return
        mixer, frequencies = model.mixer, array(network.graph.tables()[1].totals)
        if config.count_sketch_bytes:
            maps = linears(mixer.gate_in, mixer.from_signal, mixer.gate_out)
            self.mixer = (*maps, array(mixer.token_weight), array(mixer.token_bias), frequencies)
            self.counts = sketch_arrays(state.counts)
            self.advance, self.mix, kinds = sketch.advance, steps.mix_sketch, len(SKETCH_VIEWS)
        else:
            self.mixer = (*linears(mixer.gate_in, mixer.gate_out), array(mixer.rarity()), frequencies)
            self.counts = tuple(tensor.numpy() for tensor in state.counts)
            self.advance, self.mix, kinds = counts.advance, steps.mix_table, NUM_EXPERTS
        self.seen = np.empty((len(state.length), 1, kinds, config.vocab_size), np.float32)

    def read(self, tokens: Array, mask: Array) -> None:
        """Take in (B, T) tokens, skipping masked ones."""
        if self.check_length:
            self.check_length((self.state[3] + mask.sum(axis=1)).max())
        steps.flow(self.network, self.state, tokens, mask, self.lanes)
        if not self.counts:
            return
        if tokens.shape[1] > 1:  # Only what follows the last token is looked up.
            self.advance(self.counts, tokens[:, :-1].copy(), mask[:, :-1].copy(), self.seen[:, :0].copy())
            tokens, mask = tokens[:, -1:].copy(), mask[:, -1:].copy()
        self.advance(self.counts, tokens, mask, self.seen)

    def logits(self) -> Array:
        """Of the token after those that were read."""
        scores = steps.score(self.network, self.prior, self.state, self.lanes)
        if self.counts:
            self.mix(self.mixer, self.state, self.seen[:, 0], scores)
        return scores
