"""The options by which a reply's tokens are chosen, and by which it ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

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

MIN_TEMPERATURE = 1e-5  # below it, logits overflow, and the choice is the greedy one anyway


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
    is_looping: Callable[[str], bool] | None = None  # ends a reply, by its text so far

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ValueError(f"The longest reply must be at least 1 token, not {self.max_tokens}.")
        if "" in self.stop:
            raise ValueError("A stop string is empty.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    def for_reply(self, index: int) -> "Sampling":
        """Each of n replies has its own seed, far from those that users count through."""
        return replace(self, n=1, seed=None if self.seed is None else (self.seed + index * 0x9E3779B97F4A7C15) % 2**64)


class Sampler:
    """Chooses the tokens of reply number `index`."""

    def __init__(self, sampling: Sampling, prompt_ids: list[int], index: int) -> None:
        self.sampling, self.is_greedy = sampling, sampling.is_greedy
        self._prompt_ids, self._processors, self._random = prompt_ids, LogitsProcessorList(), torch.Generator()
        if sampling.repetition_penalty not in (None, 1):
            self._processors.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty or 1)))
        else:
            self._prompt_ids = []
        if not self.is_greedy:
            self._processors += [TemperatureLogitsWarper(float(sampling.temperature))]
            self._processors += [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
            self._processors += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p not in (None, 1) else []
            self._processors += [MinPLogitsWarper(sampling.min_p)] if sampling.min_p else []
        if (seed := sampling.for_reply(index).seed) is None:
            self._random.seed()
        else:
            self._random.manual_seed(seed)

    def choose(self, logits: Tensor, ids: list[int]) -> int:
        """The token after the reply's `ids`, from (vocabulary,) logits in float32, on the CPU."""
        sampling = self.sampling
        if sampling.logit_bias:
            biases = logits.new_tensor(list(sampling.logit_bias.values()))
            logits = logits.index_add(0, torch.tensor(list(sampling.logit_bias)), biases)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = torch.bincount(torch.tensor(ids, dtype=torch.long), minlength=len(logits))
            logits = logits - counts * (sampling.frequency_penalty or 0)
            logits = logits - (counts > 0) * (sampling.presence_penalty or 0)
        if self._processors:
            logits = self._processors(torch.tensor([self._prompt_ids + ids], dtype=torch.long), logits[None])[0]
        if self.is_greedy:
            return int(logits.numpy().argmax())  # many times quicker than PyTorch's
        (allowed,) = logits.isfinite().nonzero(as_tuple=True)  # a draw takes time for each token that is offered
        return int(allowed[torch.multinomial(logits[allowed].softmax(0), 1, generator=self._random)])
