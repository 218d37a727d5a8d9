"""Each method's way from text to its first token and on. All read the same context, task prompt and question.

A measurement holds seconds for `compress`, from `scratch` and from what is `stored`; tokens a second for `decode`;
and the `peak` and stored `bytes`.
"""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from pic_compressor import PicCompressorModel

from .kvpress_peer import KvPress
from .llmlingua import LlmLingua
from .meters import DECODED_TOKENS, STORED_REPEATS, Peak, now, reuse, seconds

QUESTION = "When was the company founded?"
ENDLESS: dict[str, Any] = {"do_sample": False, "eos_token_id": None}  # as every peer decodes: the likeliest token
Measurement = dict[str, Any]


def question_ids(model: PicCompressorModel) -> list[int]:
    tree = model.question_tree([QUESTION])
    return tree.stem + tree.branches[0]


def fits(model: PicCompressorModel, positions: float) -> bool:
    return len(model.layout.sink) + positions + len(question_ids(model)) + DECODED_TOKENS + 2 <= model.window


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


def pic(model: PicCompressorModel, texts: Sequence[str], ratio: float) -> Measurement:
    def ask() -> None:
        model.ask_many([[QUESTION]] * len(texts), memories, max_new_tokens=1, focus=False)

    with Peak(model.device) as peak:
        start, memories = now(), model.compress(list(texts), ratio)
        result: Measurement = {"compress": now() - start, "bytes": sum(memory.nbytes for memory in memories)}
        if is_read := fits(model, len(memories[0])):
            ask()
            result["scratch"] = now() - start
    if is_read:
        clock, prompt = Clock(), model.reader.tensor(model.layout.question(QUESTION)).expand(len(texts), -1)
        model.generate(prompt, memory=memories, streamer=clock, max_new_tokens=DECODED_TOKENS + 1, **ENDLESS)
        result["decode"] = len(texts) * DECODED_TOKENS / (clock.times[-1] - clock.times[1])
        result["stored"] = [seconds(ask) for _ in range(STORED_REPEATS)]
    return {**result, "peak": peak.bytes}


def stock(model: PicCompressorModel, texts: Sequence[str]) -> tuple[Any, Tensor, DynamicCache]:
    """The unchanged decoder with SDPA, up to its first token. Rows are cut to one length, so none needs a mask."""
    cache, tail = DynamicCache(), model.embed(question_ids(model)).expand(len(texts), -1, -1)

    def step(inputs: Tensor, offset: int, cache: Any = cache) -> Tensor:
        embeddings = inputs if inputs.is_floating_point() else model.reader.embed(inputs)
        return model.decoder(inputs_embeds=embeddings, cache=cache, logits_to_keep=1).logits.argmax(dim=-1)

    step(torch.cat([model.reader.embed(model.reader.tensor(contexts(model, texts))), tail], dim=1), 0)
    return step, tail, cache


def contexts(model: PicCompressorModel, texts: Sequence[str]) -> Any:
    rows = [model.layout.sink + model.layout.ids(text) for text in texts]
    return [row[: min(map(len, rows))] for row in rows]


def reuse_best(model: PicCompressorModel, step: Any, tail: Tensor, cache: DynamicCache) -> Measurement:
    """With the better, in each measure, of a growing cache and a preallocated one."""
    length = cache.get_seq_length() - tail.shape[1]
    fixed = StaticCache(model.decoder.config, length + tail.shape[1] + DECODED_TOKENS)
    for index, layer in enumerate(cache.layers):
        fixed.update(layer.keys, layer.values, index)
    first, second = (reuse(partial(step, cache=own), tail, own, length) for own in (cache, fixed))
    quicker = min(first["stored"], second["stored"], key=statistics.median)
    return {**first, "stored": quicker, "decode": max(first["decode"], second["decode"])}


def plain(model: PicCompressorModel, texts: Sequence[str]) -> Measurement:
    """Its `stored` figures are those of the reused full prefix cache."""
    with Peak(model.device) as peak:
        start, state = now(), stock(model, texts)
        scratch = now() - start
    return {"scratch": scratch, "peak": peak.bytes, **reuse_best(model, *state)}


def lingua(model: PicCompressorModel, shorten: LlmLingua, texts: Sequence[str], ratio: float) -> Measurement:
    """What it stores is the shorter text, which the decoder reads again for each question."""
    shorten.ratio = ratio
    with Peak(model.device) as peak:
        start, short = now(), list(map(shorten, texts))
        result: Measurement = {"compress": now() - start, "bytes": sum(len(text.encode()) for text in short)}
        if is_read := fits(model, len(model.layout.ids(short[0]))):
            state = stock(model, short)
            result["scratch"] = now() - start
    if is_read:
        result["stored"] = [result["scratch"] - result["compress"]]
        result["decode"] = reuse_best(model, *state)["decode"]
    return {**result, "peak": peak.bytes}


def kvpress(model: PicCompressorModel, worker: KvPress, texts: Sequence[str], ratio: float) -> Measurement:
    return worker.call(call="speed", contexts=contexts(model, texts), tail=question_ids(model), ratio=ratio)
