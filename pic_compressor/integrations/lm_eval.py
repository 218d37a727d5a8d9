"""A model for lm-evaluation-harness, named `pic`. It needs the `lm-eval` extra.

`python -m pic_compressor.integrations.lm_eval` is the harness's own command line, with this model known to it.
"""

import copy
import inspect
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm.auto import tqdm
from transformers import PreTrainedConfig

from ..engine.jobs import Job
from ..engine.planning import PromptTooLong
from ..engine.replies import Form
from ..engine.sampling import Sampling
from ..model.configuration_pic import PicCompressorConfig
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .assistant import DEFAULT_CHECKPOINT, Assistant

ROLLING_TOKENS = 512
CHANGING_WEIGHTS = ("peft", "delta", "gguf_file", "autogptq", "gptqmodel", "tp_plan")


@register_model("pic")
class PicLM(HFLM):
    """Reads each prompt's long part as memory, and its end as text. A prompt that cannot fit is refused, not cut.

    Args:
        pretrained: a `PicCompressorModel`; or the folder or Hub id of a checkpoint, or of a decoder to calibrate.
        ratio: tokens for each slot. With 1, this is the harness's own `hf` model.
        ask: generate as `model.ask` does, with the task prompt. A prompt's last line is then the question, and all
            before it is compressed, however short.
        options: those of the `hf` model.

    Example:
        >>> lm_eval.simple_evaluate(PicLM(model, ratio=4), tasks=["boolq"])
    """

    def __init__(
        self,
        pretrained: PicCompressorModel | str = DEFAULT_CHECKPOINT,
        ratio: float | None = None,
        ask: bool = False,
        **options: Any,
    ) -> None:
        if str(options.get("device", "cuda")).startswith("cuda") and not torch.cuda.is_available():
            options["device"] = "cpu"
        if isinstance(pretrained, str) and _is_checkpoint(pretrained, options):
            pretrained = _load(pretrained, options)
        self.ratio, self.ask, self.may_cut = ratio, ask, options.get("max_length") is not None
        self._compress = lru_cache(maxsize=8)(self._compressed)  # questions share passages
        if isinstance(pretrained, str):
            super().__init__(pretrained, **options)
        else:
            self.pic = pretrained
            given = {"tokenizer": copy.deepcopy(pretrained.tokenizer)}  # the harness changes its settings
            super().__init__(pretrained.decoder, **given | options)
            self.pretrained = pretrained.decoder_name

    @cached_property
    def pic(self) -> PicCompressorModel:
        return PicCompressorModel.from_decoder(self.model, tokenizer=copy.deepcopy(self.tokenizer))

    @cached_property
    def assistant(self) -> Assistant:
        return Assistant(self.pic)

    def _loglikelihood_tokens(self, requests: Any, disable_tqdm: bool = False, **options: Any) -> Any:
        if self.ratio != 1:
            return [self._score(*ids) for _, *ids in tqdm(requests, "Scoring", disable=disable_tqdm)]
        for _, context, continuation in requests:
            self._check_length(len(context) + len(continuation) - 1)
        return super()._loglikelihood_tokens(requests, disable_tqdm, **options)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each stretch of a text is scored after as much of what precedes it as half a window could hold as text."""
        if self.ratio == 1:
            return super().loglikelihood_rolling(requests, disable_tqdm)
        totals, back = [], self.pic.window // 2
        size = min(ROLLING_TOKENS, back // 2)
        for request in tqdm(requests, "Scoring", disable=disable_tqdm):
            ids = [self.prefix_token_id, *self.tok_encode(request.args[0])]
            starts = range(1, len(ids), size)
            totals.append(sum(self._score(ids[max(at - back, 0) : at], ids[at : at + size])[0] for at in starts))
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        asked = [(request.args[0], normalize_gen_kwargs(request.args[1], self.max_gen_toks)) for request in requests]
        if self.ratio == 1 and not self.ask:
            for context, options in asked:
                self._check_length(len(self.tok_encode(context)) + options["max_gen_toks"])
            return super().generate_until(requests, disable_tqdm)
        encoded = [self.tok_encode(context) for context, _ in asked]  # threads cannot share the tokenizer
        with ThreadPoolExecutor(1 if self.ask else self.assistant.engine.max_batch) as threads:
            replies = threads.map(self._generate, asked, encoded)
            return list(tqdm(replies, "Generating", len(requests), disable=disable_tqdm))

    def _check_length(self, tokens: int) -> None:
        """The harness would drop the prompt's start. It may, where `max_length` was given."""
        if tokens > self.max_length and not self.may_cut:
            raise PromptTooLong(f"it needs {tokens:,} positions, and the decoder's window holds {self.max_length:,}")

    def _job(self, ids: list[int], sampling: Sampling) -> Job:
        prompt = self.assistant.chats.prompter.ids(ids, self.ratio or self.pic.config.ratio)
        return Job(prompt, sampling, self.assistant.cache, Form(continues=True))

    @torch.no_grad()
    def _score(self, context: list[int], ids: list[int]) -> tuple[float, bool]:
        if not ids:
            return 0.0, True
        job, reader = self._job(context, Sampling(max_tokens=len(ids))), self.pic.reader
        deque(job.prefill(self.pic), maxlen=0)
        if job.positions + len(ids) > self.pic.window:
            raise PromptTooLong(f"with its continuation, it needs more than the window of {self.pic.window:,}")
        cache, state = job.hand_over()
        states = torch.cat([state, reader.read(cache, [ids[:-1]])])
        logprobs = reader.logits(states).float().log_softmax(-1)
        return float(logprobs[range(len(ids)), ids].sum()), logprobs.argmax(-1).tolist() == ids

    def _generate(self, asked: tuple[str, Any], ids: list[int]) -> str:
        context, options = asked[0], dict(asked[1])
        limit, stops = options.pop("max_gen_toks"), list(filter(None, options.pop("until", ())))
        options["temperature"] = options.get("temperature", 1.0) if options.pop("do_sample", False) else 0.0
        thought_end = self.think_end_token
        thought_end = self.tok_decode([thought_end], False) if isinstance(thought_end, int) else thought_end
        if self.ask:
            reply = self._answer(context, limit, options["temperature"])
        else:
            job = self._job(ids, Sampling(max_tokens=limit, stop=() if thought_end else stops, **options))
            reply = "".join(update.text for update in self.assistant.engine.updates(job))
        return postprocess_generated_text(reply, stops, thought_end)

    def _answer(self, prompt: str, limit: int, temperature: float) -> str:
        text, _, question = (part.strip() for part in prompt.strip().rpartition("\n"))
        if not text or temperature:
            raise ValueError("With ask, decoding is greedy, and a prompt is a text and then a question on one line.")
        return str(self.pic.ask(question, text if self.ratio == 1 else self._compress(text), limit))

    def _compressed(self, text: str) -> Memory:
        return self.pic.compress(text, self.ratio)


def _is_checkpoint(name: str, options: dict[str, Any]) -> bool:
    place = {key: options[key] for key in ("revision", "subfolder") if key in options}
    return PreTrainedConfig.get_config_dict(name, **place)[0].get("model_type") == PicCompressorConfig.model_type


def _load(name: str, options: dict[str, Any]) -> PicCompressorModel:
    """Takes from `options` those for loading."""
    if given := [key for key in CHANGING_WEIGHTS if options.get(key)]:
        raise ValueError(f"{given[0]} would change the checkpoint's decoder. Give that decoder as pretrained.")
    known = inspect.signature(HFLM.__init__).parameters.keys() - {"revision", "subfolder", "dtype"}
    loading = {key: options.pop(key) for key in options.keys() - known}
    device = "auto" if options.pop("parallelize", False) else options.get("device", "cuda")
    loading.setdefault("device_map", device)
    return PicCompressorModel.from_pretrained(name, **loading)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
