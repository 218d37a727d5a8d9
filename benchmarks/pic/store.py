"""Every passage in one store: what is found and declined, disk, and scaling.

`tuning` is `retrieval` on SQuAD's training articles, on which the search's weights and thresholds were chosen.
"""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModel

from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.evaluation.report import summarize
from pic_compressor.store.terms import count_terms
from pic_compressor.store.vectors import read_vectors, write_vectors

from . import harness

PARTS = ("tuning", "retrieval", "scale")
SETUPS: dict[str, dict[str, Any]] = {
    "default": {"embedder": "english"},
    "unranked": {"embedder": "english", "rerank": False},
    "words": {"embedder": "none"},
    "multilingual": {"embedder": "multilingual"},
}
REWORDED = Path(__file__).with_name("reworded.json")
STRIDE = 400  # paragraphs of SQuAD's training set: about ten articles
LARGE = 100_000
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
    scores, times = {}, []
    for kind, own in asked.items():
        first, answered = [], []
        for question, name in own:
            start = time.process_time()
            best = store.search(question, 1)
            times.append(time.process_time() - start)
            first.append([100.0 * any(source.document_id == name for source in best)])
            answered.append([100.0 * any(source.score >= store.min_score for source in best)])
        scores[kind] = {"first": first, "answered": answered}
    timing = {"median": round(1000 * statistics.median(times), 1), "mean": round(1000 * statistics.mean(times), 1)}
    return {**summarize(scores), "cpu_ms": timing}


def retrieval(model: PicCompressorModel, passages: Sequence[Passage], asked: Asked, folder: Path) -> dict[str, Any]:
    stores = {name: MemoryStore(folder / own["embedder"], model, **own) for name, own in SETUPS.items()}
    setups = {name: search(fill(store, passages), asked) for name, store in stores.items()}
    return {"documents": len(passages), "questions": {kind: len(own) for kind, own in asked.items()}, "setups": setups}


def enlarge(store: MemoryStore, copies: int) -> None:
    """Repeats the store's rows, which takes seconds where adding and embedding as much text would take an hour."""
    with store._database.writing() as connection:
        (step,) = connection.execute("SELECT max(id) FROM segments").fetchone()
        vectors = [pair for ids, block in read_vectors(connection) for pair in zip(ids.tolist(), block, strict=True)]
        connection.execute("CREATE TEMP TABLE shifts (by)")
        connection.executemany("INSERT INTO shifts VALUES (?)", [(step * copy,) for copy in range(1, copies)])
        for statement in (
            "INSERT INTO documents (id, name) SELECT id + by, name || '/' || by FROM shifts, documents",
            "INSERT INTO texts (document, text) SELECT document + by, text FROM shifts, texts",
            """INSERT INTO segments (id, document, start, end, slots, terms)
                SELECT id + by, document + by, start, end, slots, terms FROM shifts, segments""",
            "DROP INDEX postings_by_segment",  # which only removal uses
            "INSERT INTO postings SELECT term, segment + by, count FROM postings CROSS JOIN shifts ORDER BY 1, 2",
            "UPDATE revision SET number = number + 1",
        ):
            connection.execute(statement)
        write_vectors(connection, {id + step * copy: vector for copy in range(1, copies) for id, vector in vectors})


def scale(model: PicCompressorModel, passages: Sequence[Passage], asked: Asked, folder: Path) -> dict[str, Any]:
    """Without the ranker, whose time does not depend on the store's size."""
    store, few = fill(MemoryStore(folder, model, rerank=False), passages), {"literal": asked["literal"][::3]}
    with store._database.reading() as connection:
        (segments,) = connection.execute("SELECT count(*) FROM segments").fetchone()
    disk = store.nbytes / sum(len(passage.text.encode()) for passage in passages)
    small, copies = search(store, few)["cpu_ms"], int(np.ceil(LARGE / segments))
    enlarge(store, copies)
    tracemalloc.start()
    store.search("The first search loads the vectors.")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    times = [small, search(store, few)["cpu_ms"]]
    sizes = {"disk_over_text": round(disk, 1), "peak_mb": round(peak / 1e6)}
    return {"segments": [segments, segments * copies], "cpu_ms": times, **sizes}


def main() -> None:
    parser = harness.options(__doc__, "store", harness.XQUAD)
    parser.add_argument("--chinese", default="google/xquad:xquad.zh", help="for retrieval alone")
    parser.add_argument("--squad", default="rajpurkar/squad", help="for tuning, and for subjects that the store lacks")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    model, passages = AutoModel.from_pretrained(options.model), load_passages(options.data, "validation")
    squad, reworded = load_passages(options.squad, "train"), harness.load(REWORDED)
    asked = questions(passages, reworded["test"], squad[100::STRIDE] + squad[210::STRIDE])
    with tempfile.TemporaryDirectory() as scratch:
        english = Path(scratch, "english")
        for part in sorted(options.parts, key=PARTS.index):
            if part == "tuning":
                own = [passage for at in range(0, len(squad), STRIDE) for passage in squad[at : at + 5]][:240]
                tuned = questions(own, reworded["tuning"], squad[150::STRIDE] + squad[270::STRIDE])
                result = retrieval(model, own, tuned | {"literal": tuned["literal"][::3]}, Path(scratch, "tuning"))
            elif part == "retrieval":
                result = retrieval(model, passages, asked, Path(scratch))
                chinese = load_passages(options.chinese, "validation")
                store = fill(MemoryStore(None, model, embedder="none"), chinese)  # as the default searches Chinese
                result["chinese"] = search(store, {"literal": questions(chinese, {}, [])["literal"]})
            else:
                result = scale(model, passages, asked, english)
            harness.save(options.json, harness.load(options.json) | {part: result})


if __name__ == "__main__":
    main()
