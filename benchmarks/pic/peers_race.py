"""Gives the same texts to PIC and its peers, which shrink them before any question is known, and scores the replies.

The frozen decoder reads all that a method keeps: there is no focus and no answer adapter. Scores are saved as they
come, so a run that is stopped goes on from there.
"""

import argparse
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.decoder.branches import Tree

from . import harness
from .workers import Remote

TITLES = {
    "full_text": "Text",
    "kv": "PIC",
    "lone": "PIC, lone segments",
    "calibrated": "PIC, calibrated",
    "KVzip": "KVzip",
    "KVgrad": "KVgrad",
    "quantized": "4-bit cache",
    "no_context": "Nothing",
}
PEERS = ("KVzip", "KVgrad", "quantized")
RATIOS = (4, 16)
NUMBER_BYTES = 2


@dataclass
class Quiz:
    """A text and the questions about it, each with the most tokens of its reply. `score` gives each reply 0 to 100."""

    text: str
    tree: Tree
    limits: list[int]
    score: Callable[[list[list[int]]], list[float]]


@dataclass
class Outcome:
    """The replies to one quiz, and the bytes of what was kept of its text."""

    replies: list[list[int]]
    size: int


def row_names(method: str) -> list[str]:
    return [method] if method in (*harness.CONTROLS, "quantized") else [f"{method} {ratio}" for ratio in RATIOS]


def setup_digest(*shared: Any) -> str:
    """Stands for all that the methods must have in common, such as the decoder, the texts and the questions."""
    return hashlib.sha256(json.dumps(shared).encode()).hexdigest()[:12]


def add_options(parser: argparse.ArgumentParser, methods: Sequence[str]) -> None:
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--kvpress_python", help="the Python of an environment that has kvpress and hqq")


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if not options.kvpress_python and set(options.methods) & set(PEERS):
        parser.error(f"Give --kvpress_python, or --methods without {', '.join(PEERS)}.")
    return options


@dataclass
class Race:
    """`compressors` are PIC's methods, over `model`'s decoder.

    A press keeps as many cells as a memory has, and `spare_bytes` more for each, such as those that place PIC's cells.
    """

    model: PicCompressorModel
    compressors: Mapping[str, PicCompressorModel]
    kvpress_python: str
    spare_bytes: int = 0

    @cached_property
    def worker(self) -> Remote:
        model, learned = self.model, torch.cat([self.model.rebuild_token, self.model.prompt]).tolist()
        setting = {"name": model.config.base_model, "revision": model.config.base_revision, "device": str(model.device)}
        setting["dtype"] = str(model.dtype).removeprefix("torch.")
        return Remote(self.kvpress_python, "peers_worker", **setting, sink=len(model.layout.sink), learned=learned)

    def outcomes(self, method: str, quiz: Quiz) -> list[Outcome]:
        """One for each of the method's rows."""
        model, ids, layers = self.model, self.model.layout.ids(quiz.text), self.model.reader.architecture.compressed
        cell_bytes = 2 * layers[0].head_size * NUMBER_BYTES
        if method in self.compressors:
            return [compressed(self.compressors[method], quiz, ratio) for ratio in RATIOS]
        if method == "full_text":
            size = len(ids) * cell_bytes * sum(layer.kv_heads for layer in layers)
            return [Outcome(replies(model, quiz, quiz.text), size)]
        if method == "no_context":
            return [Outcome(replies(model, quiz, None), 0)]
        sizes = [math.ceil(len(ids) / ratio) * (1 + self.spare_bytes / cell_bytes) for ratio in RATIOS]
        prompts = [quiz.tree.stem + branch for branch in quiz.tree.branches]
        questions = {"prompts": prompts, "limits": quiz.limits, "stops": list(model.stop_ids)}
        found = self.worker.call(call="ask", method=method, context=model.layout.sink + ids, sizes=sizes, **questions)
        return [Outcome(**outcome) for outcome in found]

    def source(self, method: str, setup: str) -> dict[str, Any]:
        """What a row was measured on."""
        if method not in self.compressors:
            return {"setup": setup}
        model = self.compressors[method]
        return {"setup": setup, "compressor": model.compressor_digest, **harness.stamp(model)}

    def run(self, methods: Sequence[str], quizzes: Sequence[Quiz], setup: str, file: Path) -> None:
        """Add what the file lacks. A row starts again if its compressor or the `setup_digest` has changed."""
        result = harness.load(file)
        result.update(decoder=self.model.decoder_name, documents=len(quizzes))
        rows = result["rows"] = {name: row for name, row in result.get("rows", {}).items() if row["setup"] == setup}
        for method in methods:
            names, source = row_names(method), self.source(method, setup)
            if not source.items() <= rows.get(names[0], {}).items():
                rows |= {name: {**source, "tokens": 0, "bytes": 0, "scores": []} for name in names}
        done = {method: len(rows[row_names(method)[0]]["scores"]) for method in methods}
        jobs = [(method, quiz) for at, quiz in enumerate(quizzes) for method in methods if at >= done[method]]
        for method, quiz in tqdm(jobs, desc="Texts and methods"):
            for name, outcome in zip(row_names(method), self.outcomes(method, quiz), strict=True):
                rows[name]["scores"].append(" ".join(f"{score:.4g}" for score in quiz.score(outcome.replies)))
                rows[name]["tokens"] += len(self.model.layout.ids(quiz.text))
                rows[name]["bytes"] += outcome.size
            if method in PEERS:
                result["versions"] = self.worker.call(call="versions")
            harness.save(file, result, quiet=True)
        harness.save(file, result)


def replies(model: PicCompressorModel, quiz: Quiz, context: Any) -> list[list[int]]:
    limits = torch.tensor(quiz.limits, device=model.device)
    criteria = [lambda written, scores, **_: written.shape[1] >= limits]
    return model.continue_trees(
        [model.layout.context(context)], [quiz.tree], max(quiz.limits), stopping_criteria=criteria
    )


def compressed(model: PicCompressorModel, quiz: Quiz, ratio: float) -> Outcome:
    memory = model.compress(quiz.text, ratio)
    size = memory.nbytes - memory.slots.nbytes + NUMBER_BYTES * memory.slots.numel()
    return Outcome(replies(model, quiz, memory), size)


def estimate(scores: list[list[float]]) -> dict[str, float]:
    """The mean of scores by text, with its 95% interval: from drawing texts or single questions, whichever is wider."""
    groupings = {"texts": scores, "questions": [[score] for text in scores for score in text]}
    return max(summarize({"row": groupings})["row"].values(), key=lambda found: found["high"] - found["low"])


def headline_cells(result: dict[str, Any]) -> list[str]:
    """PIC's scores at each ratio, and those of the better press and of the text."""
    means = {name: row["score"]["mean"] for name, row in figures(result).items()}
    best = max(("KVzip", "KVgrad"), key=lambda press: sum(means[name] for name in row_names(press)))
    ours, theirs = (" and ".join(f"{means[name]:.0f}" for name in row_names(method)) for method in ("kv", best))
    return [ours, f"{best}: {theirs}. The text: {means['full_text']:.0f}"]


def figures(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each finished row. PIC's paired `lead` over it is at the same ratio, or at 4x if the row has none."""
    found: dict[str, dict[str, Any]] = {}
    for name in (name for method in TITLES for name in row_names(method)):
        row, (method, _, ratio) = result["rows"].get(name), name.partition(" ")
        if row and len(row["scores"]) >= result["documents"]:
            scores = [list(map(float, line.split())) for line in row["scores"][: result["documents"]]]
            found[name] = {"method": method, "ratio": ratio, "title": TITLES[method] + f", {ratio}x" * bool(ratio)}
            found[name] |= {"scores": scores, "score": estimate(scores), "bytes": row["bytes"] / row["tokens"]}
    for row in found.values():
        ours = [name for method in ("kv", "calibrated") if (name := f"{method} {row['ratio'] or RATIOS[0]}") in found]
        if ours and row["method"] in ("full_text", *PEERS):
            row["lead"] = estimate(harness.differences(found[ours[0]]["scores"], row["scores"]))
    return found
