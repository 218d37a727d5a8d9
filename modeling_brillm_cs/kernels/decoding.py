"""Greedy decoding and sampling on NumPy views, since a token's arithmetic takes less time than dispatching tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import vectorize
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopKLogitsWarper,
)

from ..experts import NUM_EXPERTS, NUM_FEATURES
from . import counts as count_kernels
from . import edges as edge_kernels

Array = np.ndarray


@vectorize(["float32(float32)"], cache=True)
def gelu(x: float) -> float:
    return 0.5 * x * (1 + math.erf(x / math.sqrt(2)))


def array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy())


def affine(function: Callable[[Tensor], Tensor], inputs: int) -> Callable[[Array], Array]:
    """An affine function, read off its values, so that it holds whatever adapter wraps it."""
    values = array(function(torch.eye(inputs + 1)[:, :inputs]))
    matrix, bias = values[:-1] - values[-1], values[-1]
    return lambda x: x @ matrix + bias


class Stepper:
    """The model's `forward` for one token in every row. Its memory must be linear, and the same at every position."""

    def __init__(self, model: Any, state: Any) -> None:
        network, config = model.network, model.config
        self.config, self.network, rows = config, network, len(state.node)
        width, size, (edges, prior) = config.hidden_size, config.memory_size, network.graph.tables()
        self.table, self.targets, self.lanes = (
            array(network.edges(torch.float32)),
            array(network.targets()),
            (0,) * width,
        )
        self.vectors = (
            array(network.node_vectors(torch.arange(config.vocab_size))) if config.node_terms else self.targets
        )
        self.shared = affine(lambda z: network.shared(z) + network.shared_bias, width)
        self.write = affine(lambda x: network.memory(*x.split([size, width], dim=1), None), size + width)
        if config.readout:
            self.readout, self.norm = (
                affine(network.readout, size),
                (array(network.norm.weight), array(network.norm.bias)),
            )
        self.gate_in = affine(model.gates.gate_in, NUM_FEATURES)
        self.gate_out = affine(model.gates.gate_out, model.gates.gate_out.in_features)
        self.edge_keys, self.edges = array(edges.keys), (array(edges.starts), array(edges.targets))
        self.prior = tuple(
            map(array, (prior.links.starts, prior.links.targets, prior.mass, prior.backoff, prior.unigram))
        )
        self.frequencies, self.node_rows = (
            array(prior.totals),
            array(network.node_rows(torch.arange(config.vocab_size))),
        )
        self.node, self.memory, self.signal = map(array, (state.node, state.memory, state.signal))
        self.counts = state.counts and tuple(tensor.numpy() for tensor in state.counts)
        self.active = np.ones((rows, 1), bool)
        self.seen = np.empty((rows, 1, NUM_EXPERTS, config.vocab_size), np.float32)

    def drive(self, rows: Array) -> Array:
        own = np.empty_like(self.signal)
        edge_kernels.product(self.table, rows, self.signal, own, self.lanes)
        return own + self.shared(self.signal)

    def __call__(self, tokens: Array) -> Array:
        """Read one token in each row, and return the logits that follow."""
        wanted = self.node * self.config.vocab_size + tokens
        found = self.edge_keys.searchsorted(wanted)
        rows = np.array([np.where(self.edge_keys[found] == wanted, found, -1), self.node_rows[self.node]]).T.copy()
        energy = gelu(self.drive(rows) + self.targets[tokens]) + self.vectors[tokens]
        self.node, self.signal = tokens, self.write(np.concatenate([self.memory, energy], axis=1))
        self.memory = self.signal
        if self.config.readout:
            read = self.readout(self.memory)
            read -= read.sum(axis=1, keepdims=True) / read.shape[1]
            spread = np.sqrt((read * read).sum(axis=1, keepdims=True) / read.shape[1] + self.network.norm.eps)
            self.signal = read / spread * self.norm[0] + self.norm[1]
        return self.mixed(self.scores())

    def scores(self) -> Array:
        scores, prior = np.empty((2, len(self.node), len(self.targets)), np.float32)
        drives = self.drive(self.node_rows[self.node, None])
        edge_kernels.all_strengths(
            self.table, *self.edges, self.targets, self.node, self.signal, drives, scores, self.lanes
        )
        scores *= self.config.energy_scale
        if self.config.bigram_prior:
            count_kernels.prior_after(*self.prior, self.node, prior)
            scores += np.log(prior)
        return scores

    def mixed(self, scores: Array) -> Array:
        if not self.counts:
            return scores
        count_kernels.advance(self.counts, self.node[:, None].copy(), self.active, self.seen)
        seen = self.seen.reshape(len(scores), NUM_EXPERTS, -1)
        features, totals = (np.empty((len(scores), size), np.float32) for size in (NUM_FEATURES, NUM_EXPERTS))
        count_kernels.describe(seen, self.frequencies[self.node], features, totals)
        probabilities = np.exp(scores - scores.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        count_kernels.mix(self.gate_out(np.tanh(self.gate_in(features))), probabilities, seen, totals, scores)
        return np.log(scores)


def processor_step(processor: Any) -> Callable[[Array, Array], Array]:
    """A logits processor for arrays. Those that default settings bring are spared the tensors."""
    if type(processor) in (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor):
        ends = array(processor.eos_token_id)
        least = getattr(processor, "min_length", None)
        least = processor.prompt_length_to_skip + processor.min_new_tokens if least is None else least

        def forbid_ending(ids: Array, scores: Array) -> Array:
            if ids.shape[1] < least:
                scores[:, ends[ends < scores.shape[1]]] = -np.inf
            return scores

        return forbid_ending
    if type(processor) is TopKLogitsWarper:

        def keep_best(ids: Array, scores: Array) -> Array:
            at = max(scores.shape[1] - processor.top_k, 0)
            return np.where(scores < np.partition(scores, at, axis=1)[:, at, None], processor.filter_value, scores)

        return keep_best
    return lambda ids, scores: array(processor(torch.from_numpy(ids), torch.from_numpy(scores)))


def criterion_step(criterion: Any) -> Callable[[Array], Any]:
    if type(criterion) is MaxLengthCriteria:
        return lambda ids: ids.shape[1] >= criterion.max_length
    if type(criterion) is EosTokenCriteria:
        ends = array(criterion.eos_token_id)
        return lambda ids: (ids[:, -1:] == ends).any(axis=1)
    return lambda ids: np.asarray(criterion(torch.from_numpy(ids), None), bool)


def draw(scores: Array) -> Array:
    """A sample from each row, by the exponential race that `torch.multinomial` runs, so a seed gives the same text."""
    best = scores.max(axis=1, keepdims=True)
    if not np.isfinite(best).all():
        raise RuntimeError("No token can be sampled: the scores are all minus infinity, or are not numbers.")
    waits = torch.empty(scores.shape, dtype=torch.float32).exponential_().numpy()
    return (np.exp(scores - best) / waits).argmax(axis=1)


def decode(
    model: Any, input_ids: Tensor, first: Any, processors: list, criteria: list, config: Any, streamer: Any
) -> Tensor:
    """What the stock loop does after `first`, the model's output for the prompt."""
    step, ids, scores = Stepper(model, first.cache), array(input_ids), array(first.logits[:, -1])
    changes, stops = list(map(processor_step, processors)), list(map(criterion_step, criteria))
    pads, finished = any(hasattr(criterion, "eos_token_id") for criterion in criteria), np.zeros(len(ids), bool)
    while True:
        for change in changes:
            scores = change(ids, scores)
        tokens = draw(scores) if config.do_sample else scores.argmax(axis=1)
        if pads and finished.any():
            tokens[finished] = np.ravel(config.eos_token_id if config.pad_token_id is None else config.pad_token_id)[0]
        ids = np.concatenate([ids, tokens[:, None]], axis=1)
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens))
        for stop in stops:
            finished |= stop(ids)
        if finished.all():
            break
        scores = step(tokens * ~finished)  # the pad id may lie outside the vocabulary, and kernels check no bounds
    if streamer is not None:
        streamer.end()
    return torch.from_numpy(ids)
