"""Greedy decoding and sampling on NumPy views, since a token's arithmetic takes less time than dispatching tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessor,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteria,
    TopKLogitsWarper,
)
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from ..experts import NUM_EXPERTS
from . import steps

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


def network_arrays(network: Any) -> steps.Network:
    config, signal = network.config, network.shared.in_features
    width, size, nodes = config.hidden_size, config.memory_size, torch.arange(config.vocab_size)
    shared, bias = linear(network.shared, signal)
    return steps.Network(
        table=array(network.edges(torch.float32)),
        edges=tuple(map(array, network.graph.tables()[0][:3])),
        node_rows=array(network.node_rows(nodes)),
        target_bias=array(network.targets()),
        node_vectors=array(network.node_vectors(nodes) if config.node_terms else network.targets()),
        shared=(shared, bias + array(network.shared_bias)),
        narrow=linear(network.narrow, signal),
        write=linear(lambda x: network.memory(*x.split([size, width], dim=1), None), size + width),
        readout=linear(network.readout, size) if config.readout else NO_MAP,
        norm=(array(network.norm.weight), array(network.norm.bias)) if config.readout else (NO_FLOATS,) * 2,
        energy_scale=float(config.energy_scale),
    )


def prior_arrays(network: Any) -> steps.Prior:
    prior, phrases = network.graph.tables()[1], network.graph.phrases()
    tensors = prior.links.starts, prior.links.targets, prior.mass, prior.backoff, prior.unigram
    bigrams = tuple(array(tensor if network.config.bigram_prior else tensor[:0]) for tensor in tensors)
    if not phrases:
        return steps.Prior(bigrams, (NO_INTEGERS,) * 4, NO_MAP, NO_MAP, NO_MAP)
    gate = network.phrase_gate
    maps = (linear(layer, layer.in_features) for layer in (gate.from_counts, gate.from_signal, gate.to_shares))
    return steps.Prior(bigrams, tuple(map(array, (*phrases.links[:3], phrases.cumulative))), *maps)


class Stepper:
    """The model's `forward` for one token in every row. Its memory must be linear, and the same at every position."""

    def __init__(self, model: PreTrainedModel, state: Any) -> None:
        network, gates, rows, size = model.network, model.gates, len(state.length), model.config.vocab_size
        self.network, self.prior = network_arrays(network), prior_arrays(network)
        self.state, self.lanes = (
            tuple(map(array, (state.memory, state.signal, state.recent))),
            (0,) * model.config.hidden_size,
        )
        maps = (linear(layer, layer.in_features) for layer in (gates.gate_in, gates.gate_out))
        self.gates = (*maps, array(gates.rarity()), array(network.graph.tables()[1].totals))
        self.counts = state.counts and tuple(tensor.numpy() for tensor in state.counts)
        self.out, self.seen = np.ones((2, rows, size), np.float32), np.empty((rows, NUM_EXPERTS, size), np.float32)

    def __call__(self, tokens: Array) -> Array:
        """Read one token in each row, and return the logits that follow. Only NumPy vectorises exp and log."""
        steps.flow(self.network, self.prior, self.state, tokens, self.out, self.lanes)
        strengths, prior = self.out
        if not self.counts:
            return strengths + np.log(prior)
        probabilities = np.exp(strengths - strengths.max(axis=1, keepdims=True)) * prior
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        steps.mix(self.gates, self.counts, tokens, self.seen, probabilities)
        return np.log(probabilities)


def processor_step(processor: LogitsProcessor) -> Callable[[Array, Array], Array]:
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
    if type(processor) is RepetitionPenaltyLogitsProcessor:
        skipped = np.asarray(0 if processor.prompt_ignore_length is None else processor.prompt_ignore_length, np.int64)
        return lambda ids, scores: steps.penalise_repeats(ids, scores, processor.penalty, skipped.reshape(-1))
    if type(processor) is NoRepeatNGramLogitsProcessor:
        return lambda ids, scores: steps.forbid_repeats(ids, scores, processor.ngram_size)
    if type(processor) is TopKLogitsWarper:

        def keep_best(ids: Array, scores: Array) -> Array:
            at = max(scores.shape[1] - processor.top_k, 0)
            return np.where(scores < np.partition(scores, at, axis=1)[:, at, None], processor.filter_value, scores)

        return keep_best
    return lambda ids, scores: array(processor(torch.from_numpy(ids), torch.from_numpy(scores)))


def criterion_step(criterion: StoppingCriteria) -> Callable[[Array], Any]:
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
    model: PreTrainedModel,
    input_ids: Tensor,
    first: ModelOutput,
    processors: list[LogitsProcessor],
    criteria: list[StoppingCriteria],
    config: GenerationConfig,
    streamer: BaseStreamer | None,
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
