"""A model for lm-evaluation-harness, named `pic`. It needs the `lm-eval` extra.

`python -m pic_compressor.integrations.lm_eval` is the harness's own command line, with this model known to it.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from tqdm.auto import tqdm

from ..engine.jobs import Job
from ..engine.prompts import Prompt
from ..engine.replies import Sampling
from ..model.decoder.insertions import to_inputs
from ..model.inputs.segments import text_edges
from ..model.modeling_pic import PicCompressorModel
from .assistant import DEFAULT_CHECKPOINT, Assistant

MAX_TOKENS = 256  # the harness's default
ROLLING_TOKENS = 512


@register_model("pic")
class PicLM(LM):
    """Reads each prompt's long part as memory, and its end as text. A prompt that cannot fit is refused, not cut.

    Args:
        pretrained: a `PicCompressorModel`, or a checkpoint's folder or Hub id.
        ratio: tokens for each slot; 1 gives the plain decoder's scores.
        ask: generate as `model.ask` does, with the task prompt. A prompt's last line is then the question, and all
            before it is compressed, however short.
        device, dtype: for a checkpoint.
        batch_size, max_batch_size: the harness passes them, but batches are formed as replies end.

    Example:
        >>> lm_eval.simple_evaluate(PicLM(model, ratio=4), tasks=["boolq"])
    """

    def __init__(
        self,
        pretrained: PicCompressorModel | str = DEFAULT_CHECKPOINT,
        ratio: float | None = None,
        ask: bool = False,
        device: str | None = None,
        dtype: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, str):
            usable = None if str(device).startswith("cuda") and not torch.cuda.is_available() else device
            pretrained = PicCompressorModel.from_pretrained(pretrained, dtype=dtype, device_map=usable)
        self.model, self.ratio, self.ask, self.assistant = pretrained, ratio, ask, Assistant(pretrained)
        self._compress = lru_cache(maxsize=8)(partial(pretrained.compress, ratio=ratio))  # questions share passages

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return [self._score(*request.args) for request in tqdm(requests, "Scoring", disable=disable_tqdm)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each stretch of a text is scored after as much of what precedes it as half a window could hold as text."""
        totals, size = [], min(ROLLING_TOKENS, self.model.window // 4)
        for request in tqdm(requests, "Scoring", disable=disable_tqdm):
            (text,), back = request.args, self.model.window // 2 // size
            edges = [at for _, at in text_edges(self.model.layout.tokenize(text), size)]
            stretches = enumerate(pairwise(edges))
            totals.append(sum(self._score(text[edges[max(i - back, 0)] : a], text[a:b])[0] for i, (a, b) in stretches))
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        with ThreadPoolExecutor(1 if self.ask else self.assistant.engine.max_batch) as threads:
            replies = threads.map(lambda request: self._generate(*request.args), requests)
            return list(tqdm(replies, "Generating", len(requests), disable=disable_tqdm))

    def _job(self, context: str, sampling: Sampling) -> Job:
        prompter, cache = self.assistant.prompter, self.assistant.cache
        if not context:
            return Job(Prompt([prompter.opening or [self.model.tokenizer.eos_token_id]]), sampling, cache)
        return Job(prompter.text(context, cache, self.ratio), sampling, cache)

    @torch.no_grad()
    def _score(self, context: str, continuation: str) -> tuple[float, bool]:
        words = context.rstrip()  # a space belongs to the token that follows it
        if not (ids := self.model.layout.ids(context[len(words) :] + continuation)):
            return 0.0, True
        job = self._job(words, Sampling())
        job.prompt.room(self.model.window, len(ids))
        parts = [part for part, _ in job.read_parts(self.model)]
        inputs = to_inputs([[*parts, ids[:-1]]], 0, self.model.device)
        logprobs = self.model(**inputs, logits_to_keep=len(ids)).logits[0].float().log_softmax(-1)
        return float(logprobs[range(len(ids)), ids].sum()), logprobs.argmax(-1).tolist() == ids

    def _generate(self, context: str, given: dict[str, Any]) -> str:
        options = dict(given)
        limits = [options.pop(name, None) for name in ("max_gen_toks", "max_new_tokens", "max_tokens")]
        limit, until = next(filter(None, limits), MAX_TOKENS), options.pop("until", None) or []
        stops, samples = [until] if isinstance(until, str) else until, options.pop("do_sample", None)
        options["temperature"] = 0.0 if samples is False else options.get("temperature", float(bool(samples)))
        sampling = Sampling(max_tokens=limit, stop=list(filter(None, stops)), **options)
        if self.ask:
            return self._answer(context, sampling, limit)
        return "".join(update.text for update in self.assistant.engine.updates(self._job(context, sampling)))

    def _answer(self, prompt: str, sampling: Sampling, limit: int) -> str:
        text, _, question = (part.strip() for part in prompt.strip().rpartition("\n"))
        if not text or not sampling.is_greedy:
            raise ValueError("With ask, decoding is greedy, and a prompt is a text and then a question on one line.")
        answer = self.model.ask(question, text if self.ratio == 1 else self._compress(text), limit)
        return min([answer, *(answer.partition(stop)[0] for stop in sampling.stop)], key=len)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
