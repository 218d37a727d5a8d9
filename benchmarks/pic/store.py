"""Every passage in one store: what the search finds, and what it declines. No compressor has a part in this.

`tuning` is `retrieval` on SQuAD's training articles, on which the search's weights and thresholds were chosen.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoModel

from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card_tables import interval
from pic_compressor.store.terms import count_terms

from . import harness
from .pages import table

PARTS = ("tuning", "retrieval")
SETUPS: dict[str, dict[str, Any]] = {
    "default": {"embedder": "english"},
    "unranked": {"embedder": "english", "rerank": False},
    "words": {"embedder": "none"},
    "multilingual": {"embedder": "multilingual"},
}
TITLES = {"default": "Default", "unranked": "`rerank=False`", "multilingual": "Multilingual", "words": "BM25 alone"}
REWORDED = Path(__file__).with_name("reworded.json")
STRIDE = 400  # paragraphs of SQuAD's training set: about ten articles
Asked = dict[str, list[tuple[str, str | None]]]  # for each kind, questions with the document that answers them


def fill(store: MemoryStore, passages: Sequence[Passage]) -> MemoryStore:
    for name, passage in enumerate(passages):
        if str(name) not in store:
            store.add(str(name), passage.text)
    return store


def questions(passages: Sequence[Passage], reworded: dict[str, str], others: Sequence[Passage]) -> Asked:
    """A reworded question counts only if it shares no term with its passage."""
    unshared = {n: q for n, q in reworded.items() if not count_terms(q) & count_terms(passages[int(n)].text)}
    return {
        "literal": [(passage.questions[0].text, str(name)) for name, passage in enumerate(passages)],
        "reworded": [(question, name) for name, question in unshared.items()],
        "absent": [(passage.questions[0].text, None) for passage in others],
    }


def search(store: MemoryStore, asked: Asked) -> dict[str, Any]:
    """In percent: the questions whose right document comes `first`, and those that are `answered`, not declined."""
    scores = {}
    for kind, cases in asked.items():
        found = [(store.search(question, 1), name) for question, name in cases]
        scores[kind] = {
            "first": [[100.0 * any(source.document_id == name for source in best)] for best, name in found],
            "answered": [[100.0 * any(source.score >= store.min_score for source in best)] for best, _ in found],
        }
    return summarize(scores)


def retrieval(model: PicCompressorModel, passages: Sequence[Passage], asked: Asked, folder: Path) -> dict[str, Any]:
    stores = {name: MemoryStore(folder / setup["embedder"], model, **setup) for name, setup in SETUPS.items()}
    setups = {name: search(fill(store, passages), asked) for name, store in stores.items()}
    counts = {kind: len(cases) for kind, cases in asked.items()}
    return {"documents": len(passages), "questions": counts, "setups": setups}


def tables() -> dict[str, str]:
    recorded = harness.recorded("store")["retrieval"]
    columns = {
        "Literal questions, found first": ("literal", "first"),
        "Reworded, found first": ("reworded", "first"),
        "Reworded, passed on": ("reworded", "answered"),
        "Absent, passed on": ("absent", "answered"),
    }
    header = [f"{heading} ({recorded['questions'][kind]})" for heading, (kind, _) in columns.items()]
    rows = [
        [title, *(interval(recorded["setups"][name][kind][measure], 0) for kind, measure in columns.values())]
        for name, title in TITLES.items()
    ]
    return {"search": table(["Search", *header], rows)}


def main() -> None:
    parser = harness.options(__doc__, "store", harness.XQUAD)
    parser.add_argument("--squad", default="rajpurkar/squad", help="for tuning, and for subjects that the store lacks")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    model, passages = AutoModel.from_pretrained(options.model), load_passages(options.data, "validation")
    squad, reworded = load_passages(options.squad, "train"), harness.load(REWORDED)
    asked = questions(passages, reworded["test"], squad[100::STRIDE] + squad[210::STRIDE])
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "tuning":
                stored = [passage for at in range(0, len(squad), STRIDE) for passage in squad[at : at + 5]][:240]
                tuned = questions(stored, reworded["tuning"], squad[150::STRIDE] + squad[270::STRIDE])
                result = retrieval(model, stored, tuned | {"literal": tuned["literal"][::3]}, Path(scratch))
            else:
                result = retrieval(model, passages, asked, Path(scratch))
        harness.save(options.json, harness.load(options.json) | {part: harness.stamp() | result})


if __name__ == "__main__":
    main()
