"""Sampling beside the decoding of BriLLM's authors, and beside distilgpt2, in CPU time on one thread."""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from modeling_brillm_cs import ENGLISH_CHECKPOINT, BrillmCsForCausalLM
from modeling_brillm_cs.brillm_format import BrillmFiles

from ..pic.pages import table
from .bits_per_byte import PEER
from .brillm_reference import ReferenceBrillm, write_random_brillm
from .harness import recorded, results_file, save_results

PROMPT = "The Yangtze is the longest river in China, and it rises in the"
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 16, 64, 5
AUTHORS_WIDTH, PUBLISHED_EDGES = 32, 1_000_000
AUTHORS = "The authors' decoding"

Sampler = Callable[[list[int]], object]


def sample(model: PreTrainedModel, prompt: list[int], kernels: bool = True, **settings: int) -> None:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    with patch.dict(os.environ, BRILLM_CS_KERNELS=str(int(kernels))):
        model.generate(torch.tensor([prompt]), do_sample=True, pad_token_id=0, **lengths, **settings)


def brillm_samplers(folder: Path, nodes: int, edges: int) -> dict[str, Sampler]:
    """The same random weights in their decoding and converted. Both sample from the whole vocabulary."""
    tokens = [chr(ord("一") + number) for number in range(nodes)]
    paths = write_random_brillm(folder, tokens, edges, AUTHORS_WIDTH)
    files = BrillmFiles(*paths)
    reference = ReferenceBrillm(files.tensors, tokens, files.frequencies > 0)
    return {
        AUTHORS: partial(reference.decode, new_tokens=NEW_TOKENS, sample=True),
        "The same weights, converted": partial(sample, BrillmCsForCausalLM.from_brillm(*paths), top_k=0),
    }


def race(samplers: dict[str, Sampler], prompt: list[int]) -> dict[str, float]:
    """Tokens a second, with the prompt's time included. A first round, which is not counted, draws the same text."""
    seconds: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(1 + ROUNDS):
        for name, sampler in samplers.items():
            random.seed(0)
            torch.manual_seed(0)
            started = time.process_time()
            sampler(prompt)
            seconds[name].append(time.process_time() - started)
    return {name: round(NEW_TOKENS / statistics.median(times[1:]), 1) for name, times in seconds.items()}


def tables() -> dict[str, str]:
    rows = [
        [name, "" if name == "distilgpt2" else f"{int(edges):,}", f"{rate:,.0f}", f"{rate / rates[AUTHORS]:.1f}"]
        for edges, rates in recorded("speed")["tokens_per_second"].items()
        for name, rate in rates.items()
    ]
    return {"speed": table(["Sampler", "Edges with a matrix", "Tokens a second", "Times the authors' speed"], rows)}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    model = BrillmCsForCausalLM.from_pretrained(ENGLISH_CHECKPOINT)
    prompt = AutoTokenizer.from_pretrained(ENGLISH_CHECKPOINT).encode(PROMPT)[:PROMPT_TOKENS]
    others: dict[str, Sampler] = {
        "BriLLM-CS, English": partial(sample, model),
        "BriLLM-CS, English, without Numba": partial(sample, model, kernels=False),
        "distilgpt2": partial(sample, AutoModelForCausalLM.from_pretrained(PEER, dtype=torch.float32)),
    }
    rates = {}
    for edges, samplers in ((model.config.num_edges, others), (PUBLISHED_EDGES, {})):
        with tempfile.TemporaryDirectory() as folder:
            rates[edges] = race(brillm_samplers(Path(folder), model.config.vocab_size, edges) | samplers, prompt)
        save_results(results_file("speed"), {"tokens_per_second": rates}, ENGLISH_CHECKPOINT)


if __name__ == "__main__":
    main()
