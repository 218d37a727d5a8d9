"""Greedy decoding and sampling, with the stock loop's processors and criteria, on NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessor,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteria,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
)
from transformers.generation import BaseStreamer

from .processors import draw, forbid_repeats, keep_best, penalise_repeats
from .stepper import Array, Stepper, array


def processor_step(processor: LogitsProcessor) -> Callable[[Array, Array], Array]:
    """A logits processor for arrays. Those that default settings bring are spared the tensors."""
    if type(processor) in (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor):
        ends = processor.eos_token_id.tolist()
        least = getattr(processor, "min_length", None)
        least = processor.prompt_length_to_skip + processor.min_new_tokens if least is None else least

        def forbid_ending(ids: Array, scores: Array) -> Array:
            for end in ends if ids.shape[1] < least else ():
                scores[:, end : end + 1] = -np.inf
            return scores

        return forbid_ending
    if type(processor) is RepetitionPenaltyLogitsProcessor:
        skipped = np.asarray(0 if processor.prompt_ignore_length is None else processor.prompt_ignore_length, np.int64)
        return lambda ids, scores: penalise_repeats(ids, scores, processor.penalty, skipped.reshape(-1))
    if type(processor) is NoRepeatNGramLogitsProcessor:
        return lambda ids, scores: forbid_repeats(ids, scores, processor.ngram_size)
    if type(processor) is TemperatureLogitsWarper:
        return lambda ids, scores: scores / np.float32(processor.temperature)
    if type(processor) is TopKLogitsWarper:
        return lambda ids, scores: keep_best(scores, processor.top_k, processor.filter_value)
    return lambda ids, scores: array(processor(torch.from_numpy(ids), torch.from_numpy(scores)))


def criterion_step(criterion: StoppingCriteria) -> Callable[[Array], Any]:
    if type(criterion) is MaxLengthCriteria:
        return lambda ids: ids.shape[1] >= criterion.max_length
    if type(criterion) is EosTokenCriteria:
        ends = set(criterion.eos_token_id.flatten().tolist())
        return lambda ids: [token in ends for token in ids[:, -1].tolist()]
    return lambda ids: np.asarray(criterion(torch.from_numpy(ids), None), bool)


def decode(
    stepper: Stepper,
    input_ids: Tensor,
    mask: Tensor,
    processors: list[LogitsProcessor],
    criteria: list[StoppingCriteria],
    config: GenerationConfig,
    streamer: BaseStreamer | None,
) -> Tensor:
    """What the stock loop does. The pad id may lie outside the vocabulary, so padding is masked and never read."""
    ids = array(input_ids.long())
    stepper.read(ids, array(mask))
    changes, stops = list(map(processor_step, processors)), list(map(criterion_step, criteria))
    pads, finished = any(hasattr(criterion, "eos_token_id") for criterion in criteria), np.zeros(len(ids), bool)
    while True:
        scores = stepper.logits()
        for change in changes:
            scores = change(ids, scores)
        if config.do_sample:
            tokens = draw(scores, torch.rand(len(ids), dtype=torch.float64).numpy())
        else:
            tokens = scores.argmax(axis=1)
        if pads and finished.any():
            tokens[finished] = np.ravel(config.eos_token_id if config.pad_token_id is None else config.pad_token_id)[0]
        ids = np.concatenate([ids, tokens[:, None]], axis=1)
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens))
        for stop in stops:
            finished |= stop(ids)
        if finished.all():
            break
        stepper.read(tokens[:, None], ~(finished & pads)[:, None])
    if streamer is not None:
        streamer.end()
    return torch.from_numpy(ids)
