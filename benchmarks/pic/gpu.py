"""Compression, the first token and decoding after 30,000 tokens on a GPU, beside the plain decoder and the text.

The weights are random, at Qwen2.5-7B's size, so nothing is downloaded. Every row reads cells of its own. The plain
decoder's steps are bare: flash attention over a whole cache, between compiled layers, in a CUDA graph. PIC's go through
`generate`, which also chooses tokens and adds them to the cache.
"""

import argparse
import copy
import gc
import random
import string
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache, LogitsProcessor, PreTrainedTokenizerFast, Qwen2Config

from pic_compressor import Memory, PicCompressorConfig, PicCompressorModel
from pic_compressor.backends.cuda.compiling import has_failed
from pic_compressor.backends.cuda.graphs import Graph
from pic_compressor.backends.cuda.layers import Layers
from pic_compressor.calibration.fitting import CALIBRATED_SETTINGS
from pic_compressor.model.attention.architecture import AttentionLayer

from . import harness
from .meters import now, seconds
from .pages import table

QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
TOKENS, RATIO, QUESTION_TOKENS = 30_000, 4, 24
ROWS = (1, 16, 34, 96)  # 34 is as many whole caches as an H200 holds
WARM_STEPS, TIMED_STEPS = 8, 32  # compiling and recording fall within the first
REPEATS = 3
HEAD_SPREAD = 0.7  # of the heads' scores, so that their lengths differ as they do after calibration


def random_model(sizes: dict[str, int], device: torch.device, dtype: torch.dtype) -> PicCompressorModel:
    """Its tokens are bytes, and no token ends a reply."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<s>")
    torch.manual_seed(0)
    with device:
        decoder = AutoModelForCausalLM.from_config(Qwen2Config(**sizes), dtype=dtype)
    config = PicCompressorConfig(ratio=RATIO, context_slots=CALIBRATED_SETTINGS["context_slots"])
    model: Any = PicCompressorModel(config, decoder, tokenizer)
    torch.nn.init.normal_(model.compressor.selector.head_score, std=HEAD_SPREAD)
    return model


def random_text(tokens: int, seed: int = 0) -> str:
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " " * 6, k=tokens))


class Clock(LogitsProcessor):
    """Notes when the timed steps begin and end."""

    def __init__(self) -> None:
        self.steps, self.times = 0, list[float]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.steps += 1
        if self.steps in (WARM_STEPS, WARM_STEPS + TIMED_STEPS):
            self.times.append(now())
        return scores


class WholeCache:
    """The plain decoder's attention in a bare step. It takes as long over random states as over a text's."""

    def __init__(self, model: PicCompressorModel, rows: int, tokens: int) -> None:
        self.position_ids = torch.full((rows,), tokens, device=model.device)
        self.cells = [
            torch.randn(2, rows, layer.kv_heads, tokens, layer.head_size, dtype=model.dtype, device=model.device)
            for layer in model.reader.architecture.cached
        ]

    def store(self, layer: AttentionLayer, keys: Tensor, values: Tensor) -> None:
        pass

    def read(self, layer: AttentionLayer, queries: Tensor) -> Tensor:
        grouped, (keys, values) = queries.unflatten(1, (layer.kv_heads, -1)), self.cells[layer.cache_index]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(grouped, keys, values).flatten(1, 2)


def plain_rate(model: PicCompressorModel, tokens: int, rows: int) -> float:
    layers, attention = Layers(model.reader.decoder), WholeCache(model, rows, tokens)
    ids = torch.ones(rows, dtype=torch.long, device=model.device)

    def next_ids(ids: Tensor) -> Tensor:
        return model.reader.decoder.logits(layers.normed(layers.run(model.reader.embed(ids), attention))).argmax(dim=1)

    step = partial(Graph(next_ids, [ids], None), [ids]) if ids.is_cuda else partial(next_ids, ids)
    return rows / (milliseconds(lambda: [step() for _ in range(TIMED_STEPS)]) / 1000 / TIMED_STEPS)


def generation_rate(model: PicCompressorModel, rows: int, **context: Any) -> float:
    ids, clock = torch.ones(rows, 1, dtype=torch.long, device=model.device), Clock()
    model.generate(ids, max_new_tokens=WARM_STEPS + TIMED_STEPS, logits_processor=[clock], draft=False, **context)
    return rows * TIMED_STEPS / (clock.times[1] - clock.times[0])


def memory_rate(model: PicCompressorModel, memory: Memory, rows: int) -> float:
    """Copies of a memory count as different ones, so that no cells are shared."""
    return generation_rate(model, rows, memory=[replace(memory) for _ in range(rows)])


def text_rate(model: PicCompressorModel, prefix: Any, rows: int) -> float:
    cache = copy.deepcopy(prefix)
    cache.batch_repeat_interleave(rows)
    return generation_rate(model, rows, cache=cache)


def rates(decode: Callable[[int], float], batches: tuple[int, ...]) -> dict[str, float]:
    """Tokens a second, in each batch that fits on the device."""
    found = {}
    with suppress(torch.OutOfMemoryError):
        for rows in batches:
            gc.collect()
            found[f"Tokens a second, {rows} rows"] = decode(rows)
    return found


def milliseconds(function: Callable[[], Any]) -> float:
    """The median, after a call that may compile."""
    function()
    return 1000 * median(seconds(function) for _ in range(REPEATS))


@torch.no_grad()
def measure(model: PicCompressorModel, tokens: int, batches: tuple[int, ...]) -> dict[str, dict[str, float]]:
    """For each way to read the text, its figures."""
    text, reader = random_text(tokens), model.reader
    ids = model.layout.ids(text)
    question = torch.ones(1, QUESTION_TOKENS, dtype=torch.long, device=model.device)

    def plain_prefill() -> DynamicCache:
        cache = DynamicCache()
        model.decoder(reader.tensor(ids)[None], cache=cache, logits_to_keep=1)
        return cache

    def first_token(read: Any, cache: Any) -> None:
        read(question, cache=cache, logits_to_keep=1)
        cache.crop(-QUESTION_TOKENS)

    def from_memory(memory: Memory) -> dict[str, float]:
        return {
            "First token, a memory's first use, ms": milliseconds(
                lambda: model(question, memory=replace(memory), logits_to_keep=1)
            ),
            "First token, ms": milliseconds(lambda: model(question, memory=memory, logits_to_keep=1)),
            **rates(partial(memory_rate, model, memory), batches),
        }

    plain = {
        "Reading the text, ms": milliseconds(plain_prefill),
        "First token, ms": milliseconds(partial(first_token, model.decoder, plain_prefill())),
        **rates(partial(plain_rate, model, tokens), batches),
    }
    prefix = reader.prefill([[ids]])
    as_text = {
        "Reading the text, ms": milliseconds(lambda: reader.prefill([[ids]])),
        "First token, ms": milliseconds(partial(first_token, model, prefix)),
        **rates(partial(text_rate, model, prefix), batches),
    }
    memory = model.compress(text)
    return {
        "The plain decoder": plain,
        "The text, through PIC's kernels": as_text,
        "Memory": {"Reading the text, ms": milliseconds(lambda: model.compress(text)), **from_memory(memory)},
        "Memory in 8 bits": from_memory(memory.quantize(8)),
    }


def report(figures: dict[str, dict[str, float]]) -> str:
    names = dict.fromkeys(name for column in reversed(figures.values()) for name in column)
    rows = [[name, *(f"{x[name]:,.0f}" if name in x else "" for x in figures.values())] for name in names]
    return table(["", *figures], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=harness.results_file("gpu"))
    file = parser.parse_args().json
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    model = random_model(QWEN_7B, torch.device("cuda"), torch.bfloat16)
    figures = measure(model, TOKENS, ROWS)
    print(report(figures))
    machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "fell_back": has_failed.is_set()}
    harness.save(file, harness.stamp() | machine | {"tokens": TOKENS, "ratio": RATIO, "figures": figures})


if __name__ == "__main__":
    main()
