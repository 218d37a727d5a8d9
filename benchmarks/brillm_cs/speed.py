"""Training against the straightforward way, and the cost of a long text. `python -m benchmarks` calls `generation`.

Times are process CPU time on one thread, so other work on the machine does not count.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from modeling_brillm_cs import ENGLISH_CHECKPOINT, BrillmCsConfig, BrillmCsForCausalLM, BrillmCsState
from modeling_brillm_cs.configuration_brillm_cs import VERSION_1
from modeling_brillm_cs.edges import strength

from .harness import LENGTH, Corpus, results_file, save_results, settings_of, train_quietly

NEGATIVES = 400
PROMPTS = {
    "zh": "长江是中国最长的河流，它发源于青",
    "en": "The Yangtze is the longest river in China, and it rises in the",
}
PATHS = ("kernels", "plain")


@contextmanager
def using(path: str) -> Iterator[None]:
    with patch.dict(os.environ, BRILLM_CS_KERNELS=str(int(path == "kernels"))):
        yield


def seconds(work: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    started = time.process_time()
    work(*args, **kwargs)
    return time.process_time() - started


def straightforward_rate(model: BrillmCsForCausalLM, stream: Tensor, rows: int, steps: int = 2) -> float:
    """Tokens a second when each of 400 negatives gathers its matrix, and Adam updates the whole table."""
    network, config = model.network, model.config
    optimizer, (edges, prior) = torch.optim.Adam(network.parameters(), fused=True), network.graph.tables()

    def step() -> None:
        starts = torch.randint(len(stream) - LENGTH, (rows, 1))
        tokens, table = stream[starts + torch.arange(LENGTH + 1)].long(), network.edges.weight
        trace = network(table, tokens[:, :-1], None, network.empty_state(rows))
        sources, signals = trace.nodes.flatten(), trace.signals.flatten(0, 1)
        negatives = torch.randint(config.vocab_size, (len(sources), NEGATIVES))
        targets = torch.cat([tokens[:, 1:].reshape(-1, 1), negatives], dim=1)
        found = edges.find(sources[:, None], targets)
        matrices = table.index_select(0, found.clamp(min=0).flatten()).unflatten(0, found.shape)
        own = (torch.nn.functional.pad(signals, (0, 1), value=1.0)[:, None, None] @ matrices)[:, :, 0]
        common = network.common_drive(table, sources, trace.lengths.flatten(), signals, signals)
        drives = own * (found >= 0)[..., None] + common[:, None] + network.targets()[targets]
        scores = config.energy_scale * strength(drives) + prior.of(sources[:, None], targets).log()
        optimizer.zero_grad()
        (-scores.log_softmax(1)[:, 0].mean()).backward()
        optimizer.step()

    step()
    return rows * LENGTH / statistics.median(seconds(step) for _ in range(steps))


def trainer_rate(model: BrillmCsForCausalLM, stream: Tensor, steps: int, **arguments: Any) -> float:
    """Tokens a second through the whole `Trainer.train` call."""
    train_quietly(model, stream, **{**arguments, "max_steps": 1})
    started = time.process_time()
    trainer = train_quietly(model, stream, **{**arguments, "max_steps": steps})
    return steps * trainer.args.train_batch_size * LENGTH / (time.process_time() - started)


def training(stream: Tensor, checkpoint: str) -> dict[str, Any]:
    """The checkpoint's recipe and the defaults, beside a model without phrases, trained our way and the plain way."""

    def fresh(**settings: Any) -> BrillmCsForCausalLM:
        return BrillmCsForCausalLM.from_corpus(BrillmCsConfig(**settings), stream)

    architecture, arguments = settings_of(checkpoint)
    rates = {
        "straightforward, without phrases": straightforward_rate(fresh(**VERSION_1), stream, rows=8),
        "without phrases": trainer_rate(fresh(**VERSION_1), stream, 120),
        "defaults": trainer_rate(fresh(), stream, 120),
        "shipped recipe": trainer_rate(fresh(**architecture), stream, 120, **arguments),
    }
    return {"tokens_per_second": {name: round(rate) for name, rate in rates.items()}}


def generation(model: BrillmCsForCausalLM, tokens: int = 64, repeats: int = 3) -> dict[str, Any]:
    text = PROMPTS[model.config.run["data"]["language"]]
    prompt = torch.tensor([AutoTokenizer.from_pretrained(model.name_or_path).encode(text)[:16]])
    peer = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)

    def rate(generator: PreTrainedModel, sample: bool) -> float:
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": sample, "pad_token_id": 0}
        generator.generate(prompt, max_new_tokens=2, pad_token_id=0)
        return tokens / statistics.median(seconds(generator.generate, prompt, **settings) for _ in range(repeats))

    results = {}
    for mode, sample in (("greedy", False), ("sampling", True)):
        rates = {"distilgpt2": rate(peer, sample)}
        for path in PATHS:
            with using(path):
                rates[path] = rate(model, sample)
        results[mode] = {
            "tokens_per_second": {name: round(value, 1) for name, value in rates.items()},
            "ratio": {path: round(rates[path] / rates["distilgpt2"], 1) for path in PATHS},
        }
    return results


@torch.no_grad()
def long_text(model: BrillmCsForCausalLM, text: Tensor, marks: tuple[int, int] = (2000, 100_000)) -> dict[str, Any]:
    """Both states go on to read the same 300 tokens, one at a time, in alternating rounds."""
    states = [model(text[None, :mark], logits_to_keep=1).cache for mark in marks]
    following = text[None, marks[1] : marks[1] + 300].split(1, dim=1)

    def decode(state: BrillmCsState) -> None:
        for token in following:
            model(token, cache=state)

    rounds = [[seconds(decode, copy.deepcopy(state)) for state in states] for _ in range(7)]
    times = [statistics.median(column) / len(following) for column in zip(*rounds, strict=True)]
    return {
        "tokens_read": marks,
        "state_bytes": [state.nbytes for state in states],
        "microseconds_per_token": [round(value * 1e6) for value in times],
        "time_ratio": round(times[1] / times[0], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the training text")
    parser.add_argument("--model", default=ENGLISH_CHECKPOINT)
    parser.add_argument("--output", type=Path, default=results_file("speed"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    corpus, model = Corpus.load(options.model, options.data), BrillmCsForCausalLM.from_pretrained(options.model)
    text = torch.cat(corpus.held_out).long()
    results = {
        "long_text": long_text(model, text),
        "generation": generation(model),
        "training": training(corpus.stream, options.model),
    }
    save_results(options.output, results)
    print(options.output.read_text())


if __name__ == "__main__":
    main()
