"""Us and every peer, interleaved: compression, the first token, decoding, memory, scaling and training."""

import argparse
import platform
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.files import read_text
from pic_compressor.model.decoder.products import convolve

from . import contenders
from .costs import OTHER_MODELS, Sizes
from .kvpress_peer import KvPress
from .llmlingua import LlmLingua
from .meters import Peak, seconds

DOCUMENT = Path(__file__).parents[2] / "examples" / "lighthouse_railway.md"
RATIO = 4
BATCH, BATCH_TOKENS = 8, 512
SCALING_TOKENS = 4000


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
    parser.add_argument("--text", type=Path, default=DOCUMENT, help="repeated as needed")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048, 8000])
    parser.add_argument("--rounds", type=int, default=3, help="for single texts; batches run once")
    parser.add_argument("--device", default=str(torch.accelerator.current_accelerator(True) or "cpu"))
    parser.add_argument("--dtype", help="default: float32 on a CPU, else the model's own")
    parser.add_argument("--kvpress_python", help="the Python of an environment that has kvpress; without it, none")


def hardware(model: PicCompressorModel) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else name and name[1]
    return {
        "device": device or platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "torch": torch.__version__,
    }


def product_rate(model: PicCompressorModel) -> float:
    """Operations a second: the best of several large products, square and of the model's own shape."""
    side, config, rates = 2048 if model.device.type == "cpu" else 8192, model.decoder.config, []
    for inner, outer in ((side, side), (config.hidden_size, config.intermediate_size)):
        a, b = (torch.randn(rows, inner, device=model.device, dtype=model.dtype) for rows in (side, outer))
        for product in (torch.nn.functional.linear, convolve) * 3:
            rates.append(2 * side * inner * outer / seconds(partial(product, a, b)))
    return max(rates)


def excerpt(model: PicCompressorModel, source: str, count: int, row: int = 0) -> str:
    """`count` tokens of `source`, which is repeated as needed. Each row starts at another paragraph."""
    text = "\n\n".join([source] * (count // len(model.layout.ids(source)) + 3)).split("\n\n", row)[-1]
    return text[: model.layout.tokenize(text).starts[count]]


def scaling(model: PicCompressorModel, source: str) -> dict[str, Any]:
    """The long text is timed between runs of the short one."""
    short, long = (excerpt(model, source, count) for count in (SCALING_TOKENS, 10 * SCALING_TOKENS))
    sizes: list[int] = []
    short_times = [seconds(lambda: model.compress(short))]
    with Peak(model.device) as peak:
        long_time = seconds(lambda: sizes.append(model.compress(long).nbytes))
    short_times += [seconds(lambda: model.compress(short)) for _ in range(2)]
    return {
        "tokens": [SCALING_TOKENS, 10 * SCALING_TOKENS],
        "short_seconds": [round(value, 2) for value in short_times],
        "long_seconds": round(long_time, 2),
        "time_ratio": round(long_time / statistics.median(short_times), 2),
        "result_mb": round(sizes[0] / 1e6),
        "peak_mb_beyond_model_and_result": round((peak.bytes - sizes[0]) / 1e6),
    }


@torch.no_grad()
def run(options: argparse.Namespace, keep: Callable[[dict[str, Any]], None]) -> None:
    """`keep` is given the results so far, after each length."""
    model = PicCompressorModel.from_pretrained(options.model, dtype=options.dtype, device_map=options.device)
    shorten, source = LlmLingua(model.layout.ids, 4, model.dtype, model.device), read_text(options.text)
    methods: dict[str, Any] = {
        "plain": lambda texts, ratio: contenders.plain(model, texts),
        "kv": partial(contenders.pic, model),
        "LLMLingua-2": partial(contenders.lingua, model, shorten),
    }
    if options.kvpress_python:
        methods["kvpress"] = partial(contenders.kvpress, model, KvPress(options.kvpress_python, model))
    for measure in methods.values():  # every weight becomes resident, and every first call is paid
        measure([excerpt(model, source, 128)], 4)

    sizes = Sizes.of(model.decoder.config)
    result: dict[str, Any] = {"hardware": hardware(model), "product_rates": [], "runs": []}
    result["kv_operations"] = sizes.compress(RATIO)
    result["break_even"] = {
        name: own.break_even(4) for name, own in {model.decoder_name: sizes, **OTHER_MODELS}.items()
    }
    result["scaling"] = scaling(model, source)
    shapes = [(count, 1) for count in options.tokens] + [(n, BATCH) for n in options.tokens if n <= BATCH_TOKENS]
    for count, batch in tqdm(shapes, desc="Timing"):
        texts, in_window = [excerpt(model, source, count, row) for row in range(batch)], contenders.fits(model, count)
        for _ in range(options.rounds if batch == 1 and in_window else 1):
            result["product_rates"].append(round(product_rate(model)))
            for name, measure in methods.items():
                if in_window or name not in ("plain", "kvpress"):
                    case = {"method": name, "tokens": count, "batch": batch, "ratio": 1 if name == "plain" else RATIO}
                    result["runs"].append(case | measure(texts, RATIO))
        keep(result)
