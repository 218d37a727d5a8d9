"""Time to the first token beside the plain decoder and a reused prefix cache, and how compression scales."""

import argparse
import json
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModel, DynamicCache

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.files import read_text

QUESTION = "When was the company founded?"
DOCUMENT = Path(__file__).parents[2] / "examples" / "lighthouse_railway.md"
QUICK_REPEATS = 5  # of a case that takes under a second, in each round


def first_tokens(model: PicCompressorModel, source: str, count: int) -> str:
    """`source`, repeated as needed, cut to `count` tokens."""
    text = "\n\n".join([source] * (count // len(model.layout.ids(source)) + 2))
    return text[: model.layout.tokenize(text).starts[count]]


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.no_grad()
def first_token(model: PicCompressorModel, text: str, rounds: int) -> dict[str, Any]:
    """Every case reads the same context, prompt and question. The peers run the stock model, with SDPA."""
    decoder, head = model.decoder, model.layout.sink + model.layout.ids(text)
    tree = model.question_tree([QUESTION])
    tail = tree.stem + tree.branches[0]
    memory, cache = model.compress(text), DynamicCache()
    decoder(inputs_embeds=model.embed(head)[None], cache=cache, logits_to_keep=1)

    def plain(ids: list[int], cache: DynamicCache | None = None) -> int:
        return int(decoder(inputs_embeds=model.embed(ids)[None], cache=cache, logits_to_keep=1).logits.argmax())

    def from_prefix_cache() -> None:
        plain(tail, cache)
        cache.crop(-len(tail))

    cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    cases: dict[str, tuple[Callable[[], Any], int]] = {
        "plain decoder": (lambda: plain(head + tail), 0),
        "compress, then ask": (lambda: model.ask(QUESTION, model.compress(text), max_new_tokens=1), 0),
        "reused full prefix cache": (from_prefix_cache, cache_bytes),
        "stored memory": (lambda: model.ask(QUESTION, memory, max_new_tokens=1), memory.nbytes),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, (function, stored) in cases.items():
            times[name] += [seconds(function) for _ in range(QUICK_REPEATS if stored else 1)]
    baseline = statistics.median(times["plain decoder"])
    return {
        name: {
            "seconds": round(statistics.median(own), 3),
            "range": [round(min(own), 3), round(max(own), 3)],
            "times_sooner": round(baseline / statistics.median(own), 2),
            "stored_mb": round(cases[name][1] / 1e6, 1),
        }
        for name, own in times.items()
    }


def scaling(model: PicCompressorModel, short: str, long: str) -> dict[str, Any]:
    """The long text is timed between runs of the short one. Memory is the process's resident size, every 5 ms."""
    process, done = psutil.Process(), threading.Event()
    model.ask(QUESTION, model.compress("Every weight is read once, so that all of the model is resident."), 1)
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher, results = threading.Thread(target=watch), []
    watcher.start()
    short_times = [seconds(lambda: model.compress(short))]
    long_time = seconds(lambda: results.append(model.compress(long).nbytes))
    short_times += [seconds(lambda: model.compress(short)) for _ in range(2)]
    done.set()
    watcher.join()
    return {
        "short_seconds": [round(value, 2) for value in short_times],
        "long_seconds": round(long_time, 2),
        "time_ratio": round(long_time / statistics.median(short_times), 2),
        "result_mb": round(results[0] / 1e6),
        "peak_mb_beyond_model_and_result": round((max(sizes) - sizes[0] - results[0]) / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
    parser.add_argument("--text", type=Path, default=DOCUMENT)
    parser.add_argument("--tokens", type=int, default=4096, help="the context of the first-token measure")
    parser.add_argument("--scaling_tokens", type=int, default=4000, help="timed beside ten times as many; 0 skips it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    model, source = AutoModel.from_pretrained(options.model), read_text(options.text)
    result: dict[str, Any] = {"threads": torch.get_num_threads(), "dtype": str(model.dtype), "tokens": options.tokens}
    if count := options.scaling_tokens:  # first, while the process holds nothing but the model
        texts = (first_tokens(model, source, tokens) for tokens in (count, 10 * count))
        result["scaling"] = {"tokens": [count, 10 * count], **scaling(model, *texts)}
    result["first_token"] = first_token(model, first_tokens(model, source, options.tokens), options.rounds)
    print(report := json.dumps(result, indent=1))
    if options.json:
        options.json.write_text(report + "\n")


if __name__ == "__main__":
    main()
