"""Us beside llama.cpp on the same threads, in 16 and in 8 bits. Each side has a process, and waits for the other.

Times are kept in seconds. `scratch` is the first token from the text, and `stored` the first from a memory or a prompt
cache in RAM. `decode` is a further token after the text, and `short` one after a short prompt. `estimate` is `scratch`,
reckoned from a sample of the text.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from _brillm_pic.progress import working
from pic_compressor import PicCompressorModel
from pic_compressor.files import read_text
from pic_compressor_cli.inputs import checkpoint_path

from . import harness, speed
from .contenders import QUESTION
from .pages import table
from .workers import Remote

PRECISIONS = {"exact": "F16", "16": "F16", "8": "Q8_0"}  # llama.cpp's, by our `weight_bits`
WEIGHT_BITS = {"exact": None, "16": 16, "8": 8}
PARTS = ("pic", "llama.cpp", "rounds", "short")
FIGURES = {
    "scratch": "First token from the text, s",
    "stored": "First token from a stored state, s",
    "decode": "Tokens a second after the text",
    "short": "Tokens a second after a short prompt",
}
RATES = ("decode", "short")
CALLS = {"short": ("short",), "long": ("stored", "decode")}  # of a worker, and their figures
LARGE, SMALL = "SmolLM2-1.7B-Instruct", "SmolLM2-135M-Instruct"


def rounds(ours: Remote, peer: Remote, call: str, count: int, repeats: int) -> dict[str, Any]:
    """In turn. llama.cpp tries both kinds of attention, and goes on with those that were quicker at some figure."""
    runs: dict[Any, list[dict[str, float]]] = defaultdict(list)
    flags = {True, False}
    for _ in range(repeats):
        runs["pic"].append(ours.call(call=call, count=count))
        for flash in flags:
            runs[flash].append(peer.call(call=call, count=count, flash=flash))
        chosen = {name: min(flags, key=lambda flash: min(run[name] for run in runs[flash])) for name in CALLS[call]}
        flags = set(chosen.values())
    return {
        name: {
            "pic": [run[name] for run in runs["pic"]],
            "llama.cpp": [run[name] for run in runs[flash]],
            "flash": flash,
        }
        for name, flash in chosen.items()
    }


class Race:
    """One decoder's. A prefill leaves its state in a file, which serves the later rounds in any precision."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.checkpoint = options, checkpoint_path(options.model)
        model = PicCompressorModel.from_pretrained(self.checkpoint, device_map="cpu")
        self.decoder = model.decoder_name.split("/")[-1]
        self.text = speed.excerpt(model, read_text(options.text), options.tokens)
        self.about = harness.stamp(model) | {"hardware": speed.hardware(model), "tokens": options.tokens}
        tree, ids = model.question_tree([QUESTION]), model.layout.ids(self.text)
        stem, question = (  # a learned task prompt has no ids, so some of the text's stand for it
            [token if token < model.config.vocab_size else ids[at] for at, token in enumerate(part)]
            for part in (tree.stem, tree.branches[0])
        )
        self.prompt = {"context": model.layout.sink + ids + stem, "question": question}
        options.states.mkdir(parents=True, exist_ok=True)

    def start(self, side: str, weights: str) -> closing[Remote]:
        options = self.options
        state = options.states.resolve() / f"{self.decoder}-{options.tokens}.{side}"
        setting: dict[str, Any] = self.prompt | {"threads": torch.get_num_threads(), "state": str(state)}
        if side == "pic":
            setting |= {"checkpoint": self.checkpoint, "weight_bits": WEIGHT_BITS[weights], "text": self.text}
            return closing(Remote(sys.executable, "llama_cpp_our_worker", **setting))
        if not (gguf := options.gguf.resolve() / f"{self.decoder}-{PRECISIONS[weights]}.gguf").is_file():
            raise FileNotFoundError(f"There is no {gguf}.")
        return closing(Remote(options.llama_python, "llama_cpp_worker", gguf=str(gguf), **setting))

    def keep(self, weights: str, figures: dict[str, Any]) -> None:
        result = harness.load(self.options.json).get(self.decoder, {}).get(weights, {})
        result |= {name: result.get(name, {}) | sides for name, sides in figures.items()}
        harness.keep(
            self.options.json, self.decoder, weights, result | self.about | {"build": self.options.llama_build}
        )

    def prefill(self, side: str, *all_weights: str) -> None:
        """Several of our weights may meet the same of llama.cpp's."""
        with self.start(side, all_weights[0]) as worker, working(f"Reading the text with {side}"):
            times = by_figure(side, worker.call(call="scratch"))
        for weights in all_weights:
            self.keep(weights, times)

    def decode(self, all_weights: list[str], is_long: bool) -> None:
        """These of our weights meet the same of llama.cpp's."""
        sizes, peer_estimate = (self.options.decoded, self.options.rounds), None
        with self.start("llama.cpp", all_weights[0]) as peer:
            for weights in all_weights:
                with self.start("pic", weights) as ours:
                    for worker in (ours, peer):  # neither is still loading while the other is timed
                        worker.call(call="ready")
                    self.keep(weights, rounds(ours, peer, "short", *sizes))
                    if is_long:
                        peer_estimate = peer_estimate or peer.call(call="restore")
                        self.keep(weights, by_figure("llama.cpp", peer_estimate))
                        self.keep(weights, by_figure("pic", ours.call(call="restore")))
                        self.keep(weights, rounds(ours, peer, "long", *sizes))
                        self.keep(weights, by_figure("text", ours.call(call="whole_text", count=sizes[0])))


def by_figure(side: str, times: dict[str, float]) -> dict[str, Any]:
    return {figure: {side: [taken]} for figure, taken in times.items()}


def medians(result: dict[str, Any], figure: str) -> tuple[float, float]:
    """Ours, and llama.cpp's."""
    return statistics.median(result[figure]["pic"]), statistics.median(result[figure]["llama.cpp"])


def cell(figure: str, taken: float, peer: float | None = None) -> str:
    shown = f"{1 / taken if figure in RATES else taken:.3g}"
    return f"{shown} ({peer / taken:.2f}x)" if peer else shown


def rows(weights: str, result: dict[str, Any]) -> list[list[str]]:
    """llama.cpp, our memory, and the text through our kernels. An estimate is compared with an estimate."""
    is_timed = result.get("scratch", {}).keys() >= {"pic", "llama.cpp"}

    def cells(side: str) -> Iterator[str]:
        first = "scratch" if is_timed and side != "text" else "estimate"
        for figure in (first, "stored", "decode", "short"):
            times = {name: statistics.median(result[figure].get(name, [0])) for name in (side, "llama.cpp")}
            shown = (
                cell(figure, times[side], None if side == "llama.cpp" else times["llama.cpp"]) if times[side] else ""
            )
            yield f"about {shown}" if figure == "estimate" else shown
        yield f"{result['peak'][side][0] / 1e9:.2f}" if side in result.get("peak", ()) else ""

    return [
        ["llama.cpp", PRECISIONS[weights], *cells("llama.cpp")],
        ["PIC, 4x", title(weights), *cells("pic")],
        ["The text through our kernels", title(weights), *cells("text")],
    ]


def title(weights: str) -> str:
    return f"{weights} bits" if WEIGHT_BITS[weights] else weights


def tables() -> dict[str, str]:
    recorded = harness.recorded("llama-cpp")
    large = [row for name in PRECISIONS if name in recorded[LARGE] for row in rows(name, recorded[LARGE][name])]
    small = [
        [PRECISIONS[name], title(name), cell("short", peer), cell("short", ours, peer)]
        for name, (ours, peer) in ((name, medians(result, "short")) for name, result in recorded[SMALL].items())
    ]
    return {
        "llama-cpp": table(["Engine", "Weights", *FIGURES.values(), "Peak GB"], large, left=2),
        "llama-cpp-135m": table(["llama.cpp's weights", "Ours", "llama.cpp, tokens a second", "PIC"], small, left=2),
    }


def headline() -> list[str]:
    result = harness.recorded("llama-cpp")[LARGE]["8"]
    times = {figure: medians(result, figure) for figure in ("scratch", "stored", "decode")}
    f1 = {way: f"{score['f1']['mean']:.0f}" for way, score in harness.recorded("speed")[speed.LARGE].items()}

    def cells(side: int) -> str:
        scratch, stored, decode = (cell(figure, pair[side]) for figure, pair in times.items())
        return f"{scratch} s; {stored} s; {decode}"

    what = "first token from the text; from a stored state; then tokens a second"
    return [
        f"The 1.7B in 8 bits on a CPU, at {result['tokens']:,} tokens: {what}",
        f"{cells(0)}. F1 from the whole memory: {f1['memory']}",
        f"llama.cpp: {cells(1)}. F1 from the whole text: {f1['full_text']}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-1.7b", help="a checkpoint, or a shipped one's name")
    parser.add_argument(
        "--gguf", type=Path, required=True, help="a folder of files such as SmolLM2-1.7B-Instruct-F16.gguf"
    )
    parser.add_argument("--llama_python", required=True, help="a Python that has llama_cpp")
    parser.add_argument("--llama_build", default="", help="how it was built, for the record")
    parser.add_argument("--weight_bits", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--text", type=Path, default=speed.DOCUMENT, help="repeated as needed")
    parser.add_argument("--tokens", type=int, default=speed.TOKENS)
    parser.add_argument("--decoded", type=int, default=6, help="tokens in a round")
    parser.add_argument("--rounds", type=int, default=3, help="they repeat no prefill")
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS[:3], help="each side's prefill, then the rest"
    )
    parser.add_argument("--states", type=Path, default=Path("runs/llama-cpp"), help="where the prefills are kept")
    parser.add_argument("--json", type=Path, default=harness.results_file("llama-cpp"))
    options = parser.parse_args()
    race = Race(options)
    for _, group in groupby(options.weight_bits, PRECISIONS.get):
        all_weights = list(group)
        for weights in all_weights if "pic" in options.parts else ():
            race.prefill("pic", weights)
        if "llama.cpp" in options.parts:
            race.prefill("llama.cpp", *all_weights)
        if {"rounds", "short"} & set(options.parts):
            race.decode(all_weights, is_long="rounds" in options.parts)


if __name__ == "__main__":
    main()
