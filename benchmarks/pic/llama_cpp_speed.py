"""Us beside llama.cpp on the same threads, with exact and with 8-bit weights. Every figure is kept in seconds.

`short` is a decoded token after a short prompt and `decode` one after the long text. `stored` is the first token from
a memory or a prompt cache in RAM, and `scratch` the first from the text.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

import pic_compressor
from pic_compressor import Memory, PicCompressorModel
from pic_compressor.files import read_text
from pic_compressor.model.inputs.layout import INSTRUCTION, QUESTION_LEAD

from . import harness, speed
from .contenders import ENDLESS, QUESTION, Clock
from .meters import now, seconds
from .workers import Remote

PRECISIONS: dict[str, dict[str, Any]] = {"F16": {}, "Q8_0": {"weight_bits": 8}}  # with our options for the like
SEGMENTS = {"lone": 0, "in_context": 128}  # context slots
FIGURES = ("short", "decode", "stored", "scratch")
DECODED, TRIAL_DECODED, WARM_TOKENS = 32, 6, 600
HOPELESS = 3  # times as slow as an earlier candidate, at both reading and decoding


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "llama.cpp", "It is timed at the greatest of --tokens; --rounds repeat no prefill."
    )
    group.add_argument("--llama_builds", nargs="+", metavar="NAME=PYTHON", help="Pythons that have llama_cpp")
    group.add_argument("--gguf", type=Path, help="a folder of files such as SmolLM2-135M-Instruct-Q8_0.gguf")
    group.add_argument("--checkpoints", nargs="+", help="folders, or names of shipped ones; default: --model")
    group.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    group.add_argument("--trial_tokens", type=int, default=512, help="prefilled by each build to find the quickest")


def quickest(trials: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each figure, the build and flags that took the least time."""
    best = {figure: min(trials, key=lambda trial: trial.get(figure, math.inf)) for figure in FIGURES}
    return {figure: {"build": trial["build"], "flash": trial["flash"]} for figure, trial in best.items()}


class LlamaCpp:
    """Its prompt cache holds the instruction too, so that it reads nothing but the question."""

    def __init__(self, model: PicCompressorModel, text: str, gguf: Path, builds: dict[str, str]) -> None:
        if not gguf.is_file():
            raise FileNotFoundError(f"There is no {gguf}.")
        layout, self.builds = model.layout, builds
        context = layout.sink + layout.ids(text) + layout.ids(INSTRUCTION + QUESTION_LEAD)
        self.setting = {"gguf": str(gguf.resolve()), "threads": torch.get_num_threads(), "context": context}
        self.setting |= {"question": layout.question(QUESTION)}

    def start(self, build: str, flash: bool) -> closing[Remote]:
        return closing(Remote(self.builds[build], "llama_cpp_worker", flash=flash, **self.setting))

    def trials(self, tokens: int) -> list[dict[str, Any]]:
        """Each build and flag at the full depth, but for those that a short prompt already shows to be hopeless."""
        trials: list[dict[str, Any]] = []
        for build, flash in tqdm([(build, flash) for build in self.builds for flash in (False, True)], desc="Trying"):
            with self.start(build, flash) as worker:
                times = worker.call(call="short", count=TRIAL_DECODED)
                if not any(all(times[name] > HOPELESS * other[name] for name in times) for other in trials):
                    worker.call(call="fill")
                    times |= worker.call(call="deep", count=TRIAL_DECODED)
                    times["scratch"] = worker.call(call="estimate_scratch", count=tokens)
                setting = {"build": build, "version": worker.call(call="version"), "flash": flash}
            trials.append(setting | {name: round(value, 5) for name, value in times.items()})
        return trials


def first_token(model: PicCompressorModel, memory: Memory) -> None:
    model.ask(QUESTION, memory, max_new_tokens=1, focus=False)


def from_scratch(model: PicCompressorModel, text: str, context_slots: int) -> tuple[float, Memory]:
    model.config.context_slots, start = context_slots, now()
    memory = model.compress(text, speed.RATIO)
    first_token(model, memory)
    return now() - start, memory


def per_token(model: PicCompressorModel, memory: Memory | None, count: int = DECODED) -> float:
    clock, prompt = Clock(), model.reader.tensor(model.layout.question(QUESTION))[None]
    model.generate(prompt, memory=memory, streamer=clock, max_new_tokens=count + 1, **ENDLESS)
    return (clock.times[-1] - clock.times[1]) / count


def race(model: PicCompressorModel, text: str, workers: dict[str, Remote], rounds: int) -> dict[str, Any]:
    """`workers` holds llama.cpp at its best for each figure."""
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    theirs["scratch"].append(workers["scratch"].call(call="scratch"))
    for name, context_slots in SEGMENTS.items():
        taken, memory = from_scratch(model, text, context_slots)
        ours[f"scratch_{name}"].append(taken)
    for _ in range(rounds):
        theirs["short"].append(workers["short"].call(call="short", count=DECODED)["short"])
        ours["short"].append(per_token(model, None))
        theirs["stored"].append(workers["stored"].call(call="deep", count=1)["stored"])
        ours["stored"].append(seconds(lambda: first_token(model, memory)))
        theirs["decode"].append(workers["decode"].call(call="deep", count=DECODED)["decode"])
        ours["decode"].append(per_token(model, memory))
    sides = {"pic": ours, "llama.cpp": theirs}
    return {side: {name: [round(t, 5) for t in times] for name, times in own.items()} for side, own in sides.items()}


@torch.no_grad()
def measure(options: argparse.Namespace, checkpoint: str, precision: str) -> tuple[str, dict[str, Any]]:
    """The decoder's name, and the result."""
    model = PicCompressorModel.from_pretrained(
        checkpoint, dtype=options.dtype, device_map="cpu", **PRECISIONS[precision]
    )
    decoder, source, tokens = model.decoder_name.split("/")[-1], read_text(options.text), max(options.tokens)
    text, builds = speed.excerpt(model, source, tokens), dict(build.split("=", 1) for build in options.llama_builds)
    peer = LlamaCpp(model, text, options.gguf / f"{decoder}-{precision}.gguf", builds)
    trials = peer.trials(options.trial_tokens)
    chosen = quickest(trials)

    _, memory = from_scratch(model, speed.excerpt(model, source, min(tokens, WARM_TOKENS)), SEGMENTS["in_context"])
    for context in (None, memory):  # every first call is paid
        per_token(model, context, 2)
    with ExitStack() as stack:
        picks = {figure: (own["build"], own["flash"]) for figure, own in chosen.items()}
        started = {pick: stack.enter_context(peer.start(*pick)) for pick in set(picks.values())}
        for worker in started.values():  # none is still loading while another is timed
            worker.call(call="version")
        times = race(model, text, {figure: started[pick] for figure, pick in picks.items()}, options.rounds)
    return decoder, {"hardware": speed.hardware(model), "tokens": tokens, "trials": trials, "chosen": chosen, **times}


def run(options: argparse.Namespace, file: Path) -> None:
    for checkpoint in options.checkpoints or [options.model]:
        for precision in options.precisions:
            decoder, result = measure(options, pic_compressor.CHECKPOINTS.get(checkpoint, checkpoint), precision)
            harness.keep(file, decoder, precision, result)
