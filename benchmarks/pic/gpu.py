"""Decoding after 30,000 tokens on a GPU, beside the plain decoder with a static, compiled cache.

The weights are random, at Qwen2.5-7B's size, so nothing is downloaded. Every row reads cells of its own.
"""

import argparse
import gc
import random
import string
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoModelForCausalLM, LogitsProcessor, PreTrainedTokenizerFast, Qwen2Config, StaticCache

from pic_compressor import Memory, PicCompressorConfig, PicCompressorModel
from pic_compressor.calibration.fitting import CALIBRATED_SETTINGS

from . import harness
from .meters import now

QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
RESULTS = harness.results_file("gpu")
TOKENS, RATIO, PROMPT_TOKENS = 30_000, 4, 4
WARM_STEPS, TIMED_STEPS = 8, 32  # compiling and recording fall within the first
FEWER_ROWS = 0.97  # of a batch that does not fit are tried next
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


def tokens_per_second(model: Any, ids: Tensor, **options: Any) -> float:
    clock, steps = Clock(), WARM_STEPS + TIMED_STEPS
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps, logits_processor=[clock], **options)
    return len(ids) * TIMED_STEPS / (clock.times[1] - clock.times[0])


def from_memory(model: PicCompressorModel, memory: Memory, rows: int) -> float:
    """Copies of a memory count as different ones, so that no cells are shared."""
    ids = torch.ones(rows, PROMPT_TOKENS, dtype=torch.long, device=model.device)
    return tokens_per_second(model, ids, memory=[replace(memory) for _ in range(rows)])


def filled_cache(decoder: Any, tokens: int, rows: int) -> tuple[Tensor, StaticCache]:
    """Ids, and a cache that stands for all but the last. A step takes as long over random states as over a text's."""
    config, cache = decoder.config, StaticCache(decoder.config, max_cache_len=tokens + WARM_STEPS + TIMED_STEPS + 8)
    shape = config.num_key_value_heads, tokens, config.hidden_size // config.num_attention_heads
    states = torch.randn(shape, dtype=decoder.dtype, device=decoder.device).expand(rows, *shape)
    for layer in range(config.num_hidden_layers):
        cache.update(states, states, layer)
    return torch.ones(rows, tokens + 1, dtype=torch.long, device=decoder.device), cache


def from_text(decoder: Any, tokens: int, rows: int) -> float:
    """On a GPU, `generate` compiles the steps over a static cache. Its first step is plain, and must fit too."""
    ids, cache = filled_cache(decoder, tokens, rows)
    return tokens_per_second(decoder, ids, cache=cache)


def release() -> None:
    torch.compiler.reset()  # compiled graphs hold their cache, and a second batch size would make their shapes dynamic
    gc.collect()
    torch.cuda.empty_cache()


def largest_batch(decode: Callable[[int], float], rows: int) -> tuple[int, float]:
    """The most rows that fit, from `rows` down, and the tokens a second that they give."""
    while rows:
        release()
        try:
            return rows, decode(rows)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # the compiler wraps an `OutOfMemoryError` in one of its own
                raise
            rows = int(rows * FEWER_ROWS)
    raise ValueError("Not even one row fits on this device.")


def measure(model: PicCompressorModel, tokens: int, free_bytes: int) -> dict[str, Any]:
    """`free_bytes` bounds the search for the largest batch. The memory itself waits on the host, as a text would."""
    model.compress(random_text(model.config.segment_size + 1))
    start = now()
    memory = model.compress(random_text(tokens))
    result: dict[str, Any] = {"tokens": tokens, "ratio": RATIO, "compression_seconds": now() - start}
    memory = memory.to("cpu")
    contenders = {
        "pic": (partial(from_memory, model, memory), memory.slots.nbytes),
        "plain": (partial(from_text, model.decoder, tokens), memory.slots.nbytes // len(memory) * tokens),
    }
    for name, (decode, row_bytes) in contenders.items():
        (_, alone), (rows, together) = largest_batch(decode, 1), largest_batch(decode, free_bytes // row_bytes)
        result[name] = {"batch_1_tokens_per_second": alone, "rows": rows, "largest_batch_tokens_per_second": together}
        print(name, result[name], flush=True)
    release()
    return result | {"pic_over_plain": {name: own / result["plain"][name] for name, own in result["pic"].items()}}


def run(file: Path = RESULTS) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    model = random_model(QWEN_7B, torch.device("cuda"), torch.bfloat16)
    release()
    result = measure(model, TOKENS, torch.cuda.mem_get_info()[0])
    print("PIC over plain", result["pic_over_plain"])
    harness.save(file, {"device": torch.cuda.get_device_name(), "torch": torch.__version__, **result})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=RESULTS)
    run(parser.parse_args().json)
