"""The loop of greedy and sampled decoding, which the stock `generate` runs as its `custom_generate`.

Processors, criteria and streamers are called as in the stock loop, a token at a time, and sampling draws the same
random numbers. But a step goes straight to the reader, and may find its logits ready from a draft.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from ..attention.transfers import HOST
from .drafting import Drafter, Lookahead

if TYPE_CHECKING:
    from ..causal_lm import PicCausalLM

Kept = tuple[Tensor, ...] | None  # a tensor for each step, if the caller asks for them


@dataclass(frozen=True)
class SamplingLoop:
    """`drafters` are none, or one for each row. Unless the cache `is_kept`, a row that has ended costs nothing."""

    drafters: Sequence[Drafter]
    streamer: BaseStreamer | None
    is_kept: bool

    def __call__(
        self,
        model: "PicCausalLM",
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor | GenerateDecoderOnlyOutput:
        config, cache = generation_config, model_kwargs["cache"]
        padding = _padding(config, stopping_criteria)
        kept_scores: Kept = () if config.return_dict_in_generate and config.output_scores else None
        kept_logits: Kept = () if config.return_dict_in_generate and config.output_logits else None
        are_done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        logits, lookahead = _read_prompt(model, input_ids, model_kwargs), Lookahead(model.reader, cache, self.drafters)
        try:
            while True:
                logits = logits.to(input_ids.device, torch.float32, copy=config.return_dict_in_generate is True)
                scores = logits_processor(input_ids, logits)
                kept_scores = None if kept_scores is None else (*kept_scores, scores)
                kept_logits = None if kept_logits is None else (*kept_logits, logits)
                tokens = _choose(scores, config.do_sample)
                if padding is not None:
                    tokens = tokens.masked_fill(are_done, padding)
                input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
                are_done = are_done | stopping_criteria(input_ids, kept_scores)
                chosen, done = torch.stack([tokens, are_done]).tolist()  # the one wait for the device
                if self.streamer is not None:
                    self.streamer.put(torch.tensor(chosen))
                if all(done):
                    break
                if any(done) and padding is not None and not self.is_kept:
                    cache.finish(done)
                logits = lookahead.logits_after(chosen, limit=config.max_length - input_ids.shape[1] - 1)
        finally:
            lookahead.forget_drafts()
        if self.streamer is not None:
            self.streamer.end()
        if not config.return_dict_in_generate:
            return input_ids
        return GenerateDecoderOnlyOutput(sequences=input_ids, scores=kept_scores, logits=kept_logits, cache=cache)


def _read_prompt(model: "PicCausalLM", input_ids: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
    """The logits that follow it. The cache may have read its start."""
    name = "input_ids" if model_kwargs.get("inputs_embeds") is None else "inputs_embeds"
    inputs = {"input_ids": input_ids, **model_kwargs}[name][:, model_kwargs["cache"].get_seq_length() :]
    return model(**{**model_kwargs, name: inputs.to(model.device)}, return_dict=True).logits[:, -1]


def _padding(config: GenerationConfig, criteria: StoppingCriteriaList) -> int | None:
    """What follows a row's end. Without an end token, `generate` lets every row write until all are done."""
    if not any(hasattr(criterion, "eos_token_id") for criterion in criteria):
        return None
    given = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    return None if given is None else int(torch.as_tensor(given).flatten()[0])


def _choose(scores: Tensor, do_sample: bool | None) -> Tensor:
    if do_sample:
        return torch.multinomial(scores.softmax(dim=-1), 1)[:, 0]
    if scores.device == HOST and scores.dtype is torch.float32:  # NumPy is many times quicker at this
        return torch.from_numpy(scores.numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)
