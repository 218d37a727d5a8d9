"""One reply: chooses each token, and turns the tokens into text that ends before any stop string."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..model.inputs.layout import Layout

MIN_TEMPERATURE = 1e-5  # below it, logits overflow, and the choice is the greedy one anyway
BROKEN = "\ufffd"  # what the first bytes of a character decode to


@dataclass(frozen=True)
class Sampling:
    """OpenAI's and vLLM's options. `top_logprobs` is None where no log-probabilities are wanted."""

    max_tokens: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ValueError(f"The longest reply must be at least 1 token, not {self.max_tokens}.")
        if "" in self.stop:
            raise ValueError("A stop string is empty.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    def processors(self) -> LogitsProcessorList:
        steps = [RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))] if self.repetition_penalty else []
        if not self.is_greedy:
            steps += [TemperatureLogitsWarper(float(self.temperature))]
            steps += [TopKLogitsWarper(self.top_k)] if self.top_k else []
            steps += [TopPLogitsWarper(self.top_p)] if self.top_p is not None else []
            steps += [MinPLogitsWarper(self.min_p)] if self.min_p else []
        return LogitsProcessorList(steps)


@dataclass(frozen=True)
class Scored:
    """A token's text and its log-probability before any penalty or temperature, with the likeliest tokens'."""

    token: str
    logprob: float
    top: list[tuple[str, float]]


@dataclass(frozen=True)
class Update:
    """What one token adds to reply number `index`. Its last has a `finish_reason`, "stop" or "length"."""

    index: int
    text: str
    scored: Scored | None
    finish_reason: str | None


class Reply:
    def __init__(
        self, layout: Layout, stop_ids: set[int], prompt_ids: list[int], sampling: Sampling, limit: int, index: int
    ) -> None:
        self.layout, self.stop_ids, self.prompt_ids = layout, stop_ids, prompt_ids
        self.sampling, self.limit, self.index = sampling, limit, index
        self.ids: list[int] = []
        self._processors, self._random = sampling.processors(), torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:  # each of n replies has its own seed, far from those that users count through
            self._random.manual_seed((sampling.seed + index * 0x9E3779B97F4A7C15) % 2**64)
        self._context = self._decoded = 0  # tokens between these are decoded again, since they shape the next's text
        self._held = ""  # text that may be the start of a stop string

    def advance(self, logits: Tensor) -> Update:
        """Choose a token from (vocabulary,) logits in float32, on the CPU."""
        token = self._choose(logits)
        is_stop = token in self.stop_ids
        self.ids.append(token)
        reason = "stop" if is_stop else "length" if len(self.ids) >= self.limit else None
        text, has_stopped = self._cut(self._decode(len(self.ids) - is_stop, bool(reason)), bool(reason))
        scored = None if is_stop or self.sampling.top_logprobs is None else self._score(logits, token)
        return Update(self.index, text, scored, "stop" if has_stopped else reason)

    def _choose(self, logits: Tensor) -> int:
        sampling = self.sampling
        if sampling.logit_bias:
            biases = logits.new_tensor(list(sampling.logit_bias.values()))
            logits = logits.index_add(0, torch.tensor(list(sampling.logit_bias)), biases)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = torch.bincount(torch.tensor(self.ids, dtype=torch.long), minlength=len(logits))
            logits = (
                logits - counts * (sampling.frequency_penalty or 0) - (counts > 0) * (sampling.presence_penalty or 0)
            )
        if self._processors:
            logits = self._processors(torch.tensor([self.prompt_ids + self.ids]), logits[None])[0]
        if sampling.is_greedy:
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(0), 1, generator=self._random))

    def _decode(self, end: int, is_final: bool) -> str:
        """The text that the tokens up to `end` add, once its last character is whole."""
        text = self.layout.text(self.ids[self._context : end])
        new = text[len(self.layout.text(self.ids[self._context : self._decoded])) :]
        if not is_final and (not new or new.endswith(BROKEN)):
            return ""
        self._context, self._decoded = self._decoded, end
        return new

    def _cut(self, new: str, is_final: bool) -> tuple[str, bool]:
        """The text that can be released, and whether a stop string follows it."""
        text, stops = self._held + new, self.sampling.stop
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)], True
        open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        end = len(text) if is_final else next(open_ends, len(text))
        self._held = text[end:]
        return text[:end], False

    def _score(self, logits: Tensor, token: int) -> Scored:
        logprobs = logits.log_softmax(0)
        values, ids = logprobs.topk(self.sampling.top_logprobs or 0)
        top = [(self._spelling(id), value) for id, value in zip(ids.tolist(), values.tolist(), strict=True)]
        return Scored(self._spelling(token), float(logprobs[token]), top)

    def _spelling(self, token: int) -> str:
        """Decoded after itself, since some tokenizers drop the space that opens a text."""
        return self.layout.text([token, token])[len(self.layout.text([token])) :] or self.layout.text([token])
