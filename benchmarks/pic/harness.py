"""What PIC's benchmarks share: their options, scoring, and the files that the docs are made from."""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage
from pic_compressor.evaluation import default_cache
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS, AnswerCache, answer_scores
from pic_compressor.evaluation.report import summarize

DOCS = Path(__file__).parents[2] / "docs"
XQUAD = "google/xquad:xquad.en"
CHUNK = 12


def options(about: str | None, name: str, data: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
    parser.add_argument("--data", default=data, required=data is None, help="a file or a Hub dataset id")
    parser.add_argument("--json", type=Path, default=results_file(name))
    return parser


def results_file(name: str) -> Path:
    return DOCS / "results" / f"pic-{name}.json"


def save(path: Path, result: dict[str, Any]) -> None:
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(f"Wrote {path}", flush=True)


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def answer(model: PicCompressorModel, passages: Sequence[Passage], read: Any) -> list[list[str]]:
    """Every question's answer, from the contexts that `read` makes of a few texts at a time."""
    cache, answers = AnswerCache(model, default_cache(), MAX_NEW_TOKENS), []
    for at in tqdm(range(0, len(passages), CHUNK), delay=3, leave=False):
        chunk = passages[at : at + CHUNK]
        answers += cache.ask([[q.text for q in p.questions] for p in chunk], read([p.text for p in chunk]))
    return answers


def scored(passages: Sequence[Passage], answers: dict[str, list[list[str]]]) -> dict[str, Any]:
    """Each condition's F1 with its interval and, where one is named `full_text`, as a share of that."""
    return summarize({name: answer_scores(passages, given) for name, given in answers.items()})


def grouped(keys: Sequence[Any]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups
