"""Questions on three real folders: how many answers are right, wrong and declined, and whether the quote holds them.

The questions are model-labelled, and were written before any answer was seen. Only their `tune` half shaped the code.
"""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.store import Answer
from pic_compressor.store.answers.confidence import MIN_CONFIDENCE
from pic_compressor.store.folders import sync

from . import harness
from .real_folders import fetch
from .remembered import remembering, weights_digest

QUESTIONS = Path(__file__).with_name("folder_questions.json")
READS = {"default": None, "memory": "memory", "text": "text"}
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


@contextmanager
def open_stores(model: PicCompressorModel, cache: Path) -> Iterator[dict[str, MemoryStore]]:
    """A store of each folder, with the default settings. What they compute is kept in `cache`."""
    folders = fetch(cache / "folders")
    with remembering(cache / "results.sqlite", model):
        stores = {name: MemoryStore(cache / weights_digest(model) / name, model, budget=DISK) for name in folders}
        for name, store in stores.items():
            sync(store, [folders[name]])
        yield stores


def ask_all(
    stores: dict[str, MemoryStore], cases: Sequence[Case], read: str | None, min_confidence: float = MIN_CONFIDENCE
) -> list[Answer]:
    for store in stores.values():
        store.min_confidence = min_confidence
    return [stores[case.folder].ask(case.question, read=read) for case in tqdm(cases, leave=False, disable=None)]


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


def measure(stores: dict[str, MemoryStore], cases: Sequence[Case], reads: Sequence[str]) -> dict[str, Any]:
    """The control, `unwithheld`, gives every answer of the first way of reading, whatever its confidence."""
    answers = {name: ask_all(stores, cases, READS[name]) for name in reads}
    answers["unwithheld"] = ask_all(stores, cases, READS[reads[0]], min_confidence=0)
    return {
        "reads": {name: count(cases, given) for name, given in answers.items()},
        "folders": count_by("folder", cases, answers[reads[0]]),
        "kinds": count_by("kind", cases, answers[reads[0]]),
        "calibration": calibration(cases, answers["unwithheld"]),
    }


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", type=Path, default=Path("runs/answers"), help="for folders, stores and readings")
    parser.add_argument("--weight_bits", type=int, choices=(8,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--half", choices=("test", "tune"), default="test")
    parser.add_argument("--reads", nargs="+", choices=READS, default=list(READS))
    parser.add_argument("--every", type=int, default=1, help="ask only one question in so many")
    parser.add_argument("--json", type=Path, default=harness.results_file("answers"))
    options = parser.parse_args()
    model = harness.load_model(options)
    with open_stores(model, options.cache) as stores:
        result = measure(stores, load_cases(options.half)[:: options.every], options.reads)
    result["precision"] = harness.precision(model)
    harness.keep(options.json, options.half, harness.short_name(model), result)


if __name__ == "__main__":
    main()
