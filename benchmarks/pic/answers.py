"""Questions on three real folders: how many answers are right, wrong and declined, and whether the quote holds them.

The questions are model-labelled, and were written before any answer was seen. Only their `tune` half shaped the code.
"""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.model.hub.card import current_record
from pic_compressor.store import Answer
from pic_compressor.store.answers.confidence import MIN_CONFIDENCE
from pic_compressor.store.folders import sync

from . import harness
from .pages import table
from .real_folders import fetch

QUESTIONS = Path(__file__).with_name("folder_questions.json")
READS = {"default": None, "memory": "memory", "text": "text"}
TITLES = {
    "default": "by default",
    "memory": "from memory alone",
    "text": "from text alone",
    "unwithheld": "withholding none",
}
GROUPS = {
    "docs": "Software docs",
    "legal": "Licences",
    "tables": "Tables",
    "fact": "Facts, in docs and licences",
    "yes-no": "Yes or no, in docs and licences",
    "how-to": "How to, in docs and licences",
}
COLUMNS = ["Answerable", "Right", "Wrong", "Declined", "The quote holds it", "Unanswerable, declined"]
DISK = 2e9  # for the memories that the questions need
BANDS = (0.0, 0.25, 0.5, 0.75)  # of confidence, each from there to the next


@dataclass(frozen=True)
class Case:
    """A question without `answers` has none in its folder."""

    folder: str
    half: str
    kind: str
    question: str
    file: str | None
    answers: list[str]

    def is_held_by(self, text: str) -> bool:
        """Case and spacing are ignored. A number or a short word counts only if it stands whole."""
        for answer in self.answers:
            pattern = r"\s+".join(map(re.escape, answer.split()))
            if len(answer) <= 4 or not re.search("[a-zA-Z]", answer):
                pattern = rf"(?<![^\W_])(?<!\d\.){pattern}(?![^\W_]|\.\d*[1-9])"
            if re.search(pattern, text, re.IGNORECASE):
                return True
        return False


def load_cases(half: str) -> list[Case]:
    return [Case(**case) for case in json.loads(QUESTIONS.read_bytes())["questions"] if case["half"] == half]


def open_stores(model: PicCompressorModel, cache: Path) -> dict[str, MemoryStore]:
    """A store of each folder, which withholds no answer and otherwise has the default settings."""
    stores, home = {}, cache / current_record(model)["weights"]
    for name, folder in fetch(cache / "folders").items():
        stores[name] = MemoryStore(home / name, model, budget=DISK, min_confidence=0)
        sync(stores[name], [folder])
    return stores


def withhold(answer: Answer) -> Answer:
    """The answer as a store gives it by default."""
    is_unsure = answer.confidence is not None and answer.confidence < MIN_CONFIDENCE
    return replace(answer, declined=answer.declined or is_unsure)


def count(cases: Sequence[Case], answers: Sequence[Answer]) -> dict[str, int]:
    """`right`, `wrong`, `declined` and `quoted` are of the answerable questions."""
    pairs = [(case, answer) for case, answer in zip(cases, answers, strict=True) if case.answers]
    given = [case.is_held_by(answer.text) for case, answer in pairs if not answer.declined]
    absent = [answer.declined for case, answer in zip(cases, answers, strict=True) if not case.answers]
    return {
        "answerable": len(pairs),
        "right": sum(given),
        "wrong": len(given) - sum(given),
        "declined": len(pairs) - len(given),
        "quoted": sum(bool(answer.quote and case.is_held_by(answer.quote.text)) for case, answer in pairs),
        "unanswerable": len(absent),
        "unanswerable_declined": sum(absent),
    }


def count_by(field: str, cases: Sequence[Case], answers: Sequence[Answer]) -> dict[str, dict[str, int]]:
    groups = harness.grouped([getattr(case, field) for case in cases])
    return {name: count([cases[at] for at in group], [answers[at] for at in group]) for name, group in groups.items()}


def calibration(cases: Sequence[Case], answers: Sequence[Answer]) -> list[dict[str, float]]:
    """For each band of confidence, how many of the answers in it were right. `answers` have none withheld."""
    given = [(case, answer) for case, answer in zip(cases, answers, strict=True) if not answer.declined]
    bands = harness.grouped([max(edge for edge in BANDS if edge <= (answer.confidence or 0)) for _, answer in given])
    return [
        {"from": edge, "answers": len(band), "right": sum(given[at][0].is_held_by(given[at][1].text) for at in band)}
        for edge, band in sorted(bands.items())
    ]


def measure(stores: dict[str, MemoryStore], cases: Sequence[Case], read: str) -> dict[str, Any]:
    unwithheld = [stores[case.folder].ask(case.question, read=READS[read]) for case in tqdm(cases, desc=read)]
    answers = list(map(withhold, unwithheld))
    return {
        "all": count(cases, answers),
        "unwithheld": count(cases, unwithheld),
        "groups": count_by("folder", cases, answers) | count_by("kind", cases, answers),
        "calibration": calibration(cases, unwithheld),
    }


def cells(counts: dict[str, int]) -> list[str]:
    absent = f"{counts['unanswerable_declined']} of {counts['unanswerable']}" if counts["unanswerable"] else ""
    return [*(str(counts[name]) for name in ("answerable", "right", "wrong", "declined", "quoted")), absent]


def tables() -> dict[str, str]:
    recorded, rows = harness.recorded("answers"), []
    for decoder, results in recorded.items():
        counts = {read: result["all"] for read, result in results.items()}
        counts["unwithheld"] = results["default"]["unwithheld"]
        rows += [[f"{decoder}, {TITLES[read]}", *cells(row)] for read, row in counts.items()]
    default = recorded["SmolLM2-135M"]["default"]
    groups = [[title, *cells(default["groups"][name])] for name, title in GROUPS.items()]
    bands = [
        [f"{band['from']:.2f} to {band['from'] + BANDS[1]:.2f}", str(band["answers"]), str(band["right"])]
        for band in default["calibration"]
    ]
    return {
        "folders": table(["The store", *COLUMNS], rows),
        "folder-groups": table(["Questions", *COLUMNS], groups),
        "confidence": table(["Confidence", "Answers", "Right"], bands),
    }


def headline() -> list[str]:
    default, text = (harness.recorded("answers")["SmolLM2-135M"][read]["all"] for read in ("default", "text"))
    form = "{right} right, {wrong} wrong, {declined} declined"
    what = f"Answers to {default['answerable']} model-labelled questions about real folders (135M)"
    return [what, form.format(**default), f"The same search, reading text alone: {form.format(**text)}"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", type=Path, default=Path("runs/answers"), help="for the folders and their stores")
    harness.add_weight_bits(parser)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--reads", nargs="+", choices=READS, default=list(READS))
    parser.add_argument("--every", type=int, default=1, help="ask only one question in so many")
    parser.add_argument("--json", type=Path, default=harness.results_file("answers"))
    options = parser.parse_args()
    model = harness.load_model(options)
    setting = harness.stamp(model) | {"precision": harness.precision(model)}
    stores, cases = open_stores(model, options.cache), load_cases("test")[:: options.every]
    for read in options.reads:
        harness.keep(options.json, harness.short_name(model), read, setting | measure(stores, cases, read))


if __name__ == "__main__":
    main()
