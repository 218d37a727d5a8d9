"""RULER by kvpress's protocol, on any decoder: PIC beside KVzip, KVgrad and a 4-bit cache, at equal bytes.

By default the cases are those of kvpress's leaderboard. `ruler_cases` writes cheaper ones, with the same columns.
"""

import argparse
import random
from collections import Counter
from typing import Any

import torch

from _brillm_pic.sources import read_rows
from pic_compressor import PicCompressorModel
from pic_compressor.model.decoder.branches import Tree
from pic_compressor.model.hub.card_tables import interval
from pic_compressor_cli.inputs import checkpoint_path, load_checkpoint

from . import harness, peers_race
from .pages import table
from .peers_race import PEERS, Quiz, Race

LEADERBOARD = "simonjegou/ruler:4096"
COLUMNS = ("context", "question", "answer_prefix", "answer", "task", "max_new_tokens")
COMPRESSORS = ("kv", "lone", "calibrated")
ROUTE_BYTES = 8  # beside each of PIC's cells: its head, its place and its score

Case = dict[str, Any]


def load_cases(source: str) -> list[list[Case]]:
    """The cases of each context. The contexts are shuffled, so that the first few are a sample of every task."""
    cases = [dict(row) for _, row in read_rows(source, "test", COLUMNS)]
    groups = [[cases[at] for at in group] for group in harness.grouped([case["context"] for case in cases]).values()]
    return random.Random(0).sample(groups, len(groups))


def score(reply: str, case: Case) -> float:
    """RULER's: the share of the answers that the reply holds. Its tasks of questions accept any one of them."""
    found = [answer.lower() in reply.lower() for answer in case["answer"]]
    return 100 * (any(found) if case["task"].startswith("qa") else sum(found) / len(found))


def make_quiz(model: PicCompressorModel, cases: list[Case]) -> Quiz:
    layout = model.layout
    branches = [layout.ids(case["question"]) + layout.turn_end + layout.ids(case["answer_prefix"]) for case in cases]
    return Quiz(
        text=cases[0]["context"],
        tree=Tree([], branches),
        limits=[int(case["max_new_tokens"]) for case in cases],
        score=lambda replies: list(map(score, map(layout.text, replies), cases)),
    )


def load_compressor(method: str, model: PicCompressorModel, options: argparse.Namespace) -> PicCompressorModel:
    if method == "lone":
        path = checkpoint_path(options.model)
        return PicCompressorModel.from_pretrained(path, decoder=model.decoder, context_slots=0)
    if method == "kv" or is_calibrated(model):
        return model
    if options.calibrated:
        return PicCompressorModel.from_pretrained(options.calibrated, decoder=model.decoder)
    return PicCompressorModel.from_decoder(model.decoder, tokenizer=model.tokenizer)


def is_calibrated(model: PicCompressorModel) -> bool:
    return [stage["objective"] for stage in model.record.get("stages", [])] == ["calibration"]


def score_table(result: dict[str, Any]) -> str:
    tasks = [task for line in result["tasks"] for task in line.split()]
    counts, lines = Counter(tasks), []
    for row in peers_race.figures(result).values():
        totals = dict.fromkeys(counts, 0.0)
        for task, points in zip(tasks, (points for context in row["scores"] for points in context), strict=True):
            totals[task] += points
        means = [f"{totals[task] / count:.0f}" for task, count in counts.items()]
        scores = [interval(row[key], 0) if key in row else "" for key in ("score", "lead")]
        lines.append([row["title"], *means, *scores, f"{row['bytes']:,.0f}"])
    header = [f"{task} ({count})" for task, count in counts.items()]
    return table(["The decoder reads", *header, f"All ({len(tasks)})", "PIC's lead", "Bytes a token"], lines)


def tables() -> dict[str, str]:
    return {"ruler": score_table(harness.recorded("ruler"))}


def headline() -> list[str]:
    result = harness.recorded("ruler")
    cases = sum(len(line.split()) for line in result["tasks"])
    what = f"Score on {cases} cases adapted from RULER, in texts of 4,000 tokens, at 4x and 16x (135M)"
    return [what, *peers_race.headline_cells(result)]


def main() -> None:
    parser = harness.options(__doc__, "ruler", LEADERBOARD)
    peers_race.add_options(parser, ["full_text", *COMPRESSORS, *PEERS])
    parser.add_argument("--contexts", type=int, help="stop after this many; a later run with more goes on from there")
    parser.add_argument("--calibrated", help="a saved result of from_decoder, in place of calibrating now")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(True) or "cpu")
    options = peers_race.parse(parser)
    contexts = load_cases(options.data)
    model = load_checkpoint(options.model, device_map=torch.device(options.device), answer_rank=0)
    setup = peers_race.setup_digest(model.config.base_model, model.layout.sink, str(model.dtype), contexts)
    contexts = contexts[: options.contexts]
    # A plain decoder has no trained compressor.
    methods = [method for method in options.methods if method not in ("kv", "lone") or not is_calibrated(model)]
    compressors = {method: load_compressor(method, model, options) for method in methods if method in COMPRESSORS}
    tasks = [" ".join(case["task"] for case in cases) for cases in contexts]
    harness.save(options.json, harness.load(options.json) | {"tasks": tasks, "documents": len(tasks)}, quiet=True)
    quizzes = [make_quiz(model, cases) for cases in contexts]
    Race(model, compressors, options.kvpress_python, ROUTE_BYTES).run(methods, quizzes, setup, options.json)
    print(score_table(harness.load(options.json)))


if __name__ == "__main__":
    main()
