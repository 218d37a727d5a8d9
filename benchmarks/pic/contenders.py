"""The stock decoder and our reader in the same bare loop, from a context to its first token and on.

A measurement holds the seconds to `prepare` a context, the seconds to the `first` token once it is stored, the tokens
a second to `decode`, and the stored `bytes`.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from pic_compressor import PicCompressorModel
from pic_compressor.model.attention.cache import MemoryCache

from .meters import cache_bytes, now, seconds

QUESTION = "When was the company founded?"
ENDLESS: dict[str, Any] = {"do_sample": False, "eos_token_id": None}  # as every peer decodes: the likeliest token
ROUNDS, DECODED_TOKENS = 3, 8
HEADER = ("Preparing, s", "First token, s", "Tokens a second", "Stored MB")
Step = Callable[[list[int]], int]  # reads tokens after those that it has read, and gives the next


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


def loop(model: PicCompressorModel, start: Callable[[], Step]) -> dict[str, float]:
    """Medians of a few rounds. `start` gives a step that has read the context and nothing more."""
    tree, firsts, rates = model.question_tree([QUESTION]), [], []
    for _ in range(ROUNDS):
        began = now()
        token = (step := start())(tree.stem + tree.branches[0])
        firsts.append((first := now()) - began)
        for _ in range(DECODED_TOKENS):
            token = step([token])
        rates.append(DECODED_TOKENS / (now() - first))
    return {"first": statistics.median(firsts), "decode": statistics.median(rates)}


def stock(model: PicCompressorModel, embeddings: Tensor) -> dict[str, float]:
    """The unchanged decoder with SDPA. For each figure it has the better of a growing and a preallocated cache."""

    def forward(cache: Any, inputs: Tensor) -> int:
        return int(model.decoder(inputs_embeds=inputs[None], cache=cache, logits_to_keep=1).logits.argmax())

    def start(cache: Any) -> Step:
        if extra := int(cache.get_seq_length()) - len(embeddings):
            cache.crop(-extra)
        return lambda ids: forward(cache, model.embed(ids))

    model.reader.load_weights()
    growing = DynamicCache()
    result = {"prepare": seconds(lambda: forward(growing, embeddings)), "bytes": cache_bytes(growing)}
    fixed = StaticCache(model.decoder.config, len(embeddings) + model.question_tree([QUESTION]).height + DECODED_TOKENS)
    for index, layer in enumerate(growing.layers):
        fixed.update(layer.keys, layer.values, index)
    runs = [loop(model, partial(start, cache)) for cache in (growing, fixed)]
    return result | {"first": min(run["first"] for run in runs), "decode": max(run["decode"] for run in runs)}


@torch.no_grad()
def through_reader(model: PicCompressorModel, context: Any) -> dict[str, float]:
    """A text or a memory through our own kernels, with the answer adapter."""
    reader, began = model.reader, now()
    stored = reader.prefill([model.layout.context(context)])
    result = {"prepare": now() - began, "bytes": stored.nbytes}
    stored.adapter = model.question_tree([QUESTION]).adapter

    def step(cache: MemoryCache, ids: list[int]) -> int:
        return int(reader.logits(reader.read(cache, [model.embed(ids)], keep=1)).argmax())

    return result | loop(model, lambda: partial(step, stored.fork([0])))


def cells(run: dict[str, float], peer: dict[str, float]) -> list[str]:
    """A measurement under `HEADER`, with how many times as fast as the peer it is."""
    times = [f"{run[key]:.3g} ({peer[key] / run[key]:.1f}x)" for key in ("prepare", "first")]
    rate = f"{run['decode']:.1f} ({run['decode'] / peer['decode']:.1f}x)" if "decode" in run else ""
    return [*times, rate, f"{run['bytes'] / 1e6:.1f}"]
