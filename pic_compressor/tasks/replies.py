"""Writes a chat's free reply: with no thoughts in it, no loop, and a note of whether it was cut."""

import re
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn import functional as F
from transformers import StoppingCriteriaList, TextIteratorStreamer

from ..model.decoder.generation import greedy_unless_asked
from ..model.modeling_pic import PicCompressorModel
from ..store import Answer
from .loops import before_loop

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "typical_p")
THOUGHT = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)\s*", re.DOTALL)

Options = dict[str, Any]


def without_thought(model: PicCompressorModel, reply: str) -> str:
    """Where the template opens the thought, a reply holds only its end."""
    if model.layout.thought_end and "</think>" in reply:
        return reply.partition("</think>")[2].lstrip()
    return THOUGHT.sub("", reply)


def write_reply(
    model: PicCompressorModel, turns: list[dict[str, Any]], max_new_tokens: int, options: Options
) -> Answer:
    """A thought that the template opens is closed at once: it would take all of a chat's small budget."""
    if options.get("temperature") != 0 and any(map(options.get, SAMPLING_OPTIONS)):
        options = {"do_sample": True, **options}
    inputs = model.prepare_inputs(turns)
    if closing := model.layout.thought_end:
        inputs["input_ids"] = torch.cat([inputs["input_ids"], inputs["input_ids"].new_tensor([closing])], dim=1)
        inputs["attention_mask"] = F.pad(inputs["attention_mask"], (0, len(closing)), value=1)
    width = inputs["input_ids"].shape[1]

    def loops(ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        texts = map(model.layout.text, ids[:, width:].tolist())
        return torch.tensor([before_loop(text)[1] for text in texts], device=ids.device)

    options = _with_criterion(greedy_unless_asked(model.generation_config, options), loops)
    ids = model.generate(**inputs, max_new_tokens=max_new_tokens, **options)[0, width:].tolist()
    reply, has_looped = before_loop(THOUGHT.sub("", model.layout.text(ids)))
    is_at_limit = len(ids) >= max_new_tokens and ids[-1] not in model.stop_ids
    return Answer(reply.strip(), is_cut=has_looped or is_at_limit)


def stream_reply(
    model: PicCompressorModel, write: Callable[[Options], Answer], options: Options
) -> Generator[str, None, Answer]:
    """The pieces of the reply that `write` gives under `options`, and then the whole of it."""
    pieces, stop = TextIteratorStreamer(model.tokenizer, skip_prompt=True, skip_special_tokens=True), threading.Event()
    options = _with_criterion(options | {"streamer": pieces}, lambda *args, **kwargs: stop.is_set())
    with ThreadPoolExecutor(1) as worker:
        result, written, sent = worker.submit(write, options), "", ""
        result.add_done_callback(lambda _: pieces.text_queue.put(pieces.stop_signal))  # after an error too
        try:
            for piece in pieces:
                written += piece
                if new := before_loop(THOUGHT.sub("", written), is_whole=False)[0].lstrip()[len(sent) :]:
                    sent += new
                    yield new
        finally:
            stop.set()
    answer = result.result()
    if rest := answer.text[len(sent) :]:
        yield rest
    return answer


def _with_criterion(options: Options, criterion: Callable[..., Any]) -> Options:
    return options | {"stopping_criteria": StoppingCriteriaList([*options.get("stopping_criteria", ()), criterion])}
