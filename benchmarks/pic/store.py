"""Every passage in one store: answers beside the right passage as text, time to the first token, and scaling."""

import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoModel

from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.evaluation import default_cache
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS, AnswerCache
from pic_compressor.store.memory_store import READS

from . import harness
from .meters import seconds


def fill(store: MemoryStore, passages: Sequence[Passage], first: int = 0) -> MemoryStore:
    for name, passage in enumerate(passages, start=first):
        store.add(str(name), passage.text)
    return store


def answers(store: MemoryStore, passages: Sequence[Passage], read: str) -> list[list[str]]:
    """What `store.ask` gives, with the questions that retrieve the same segments asked together."""
    questions = [question.text for passage in passages for question in passage.questions]
    hits = [tuple((s.document_id, s.start) for s in store.retrieve(question, "text")[1]) for question in questions]
    groups = [indices for key, indices in harness.grouped(hits).items() if key]
    cache, given = AnswerCache(store.model, default_cache(), MAX_NEW_TOKENS), [""] * len(questions)
    groups.sort(key=lambda indices: len(hits[indices[0]]))
    for at in range(0, len(groups), harness.CHUNK):
        chunk = groups[at : at + harness.CHUNK]
        contexts = [store.retrieve(questions[indices[0]], read)[0] for indices in chunk]
        asked = [[questions[index] for index in indices] for indices in chunk]
        for indices, own in zip(chunk, cache.ask(asked, [c[0] if len(c) == 1 else c for c in contexts]), strict=True):
            for index, text in zip(indices, own, strict=True):
                given[index] = text
    remaining = iter(given)
    return [[next(remaining) for _ in passage.questions] for passage in passages]


def recall(model: PicCompressorModel, passages: Sequence[Passage], folder: Path) -> dict[str, float]:
    store = fill(MemoryStore(folder, model, compress=False), passages)
    found = [
        [source.document_id == str(name) for source in store.retrieve(question.text, "text")[1]]
        for name, passage in enumerate(passages)
        for question in passage.questions
    ]
    shares = {"first": sum(any(own[:1]) for own in found), "read": sum(map(any, found))}
    return {"questions": len(found), **{name: round(100 * count / len(found), 1) for name, count in shares.items()}}


def quality(model: PicCompressorModel, passages: Sequence[Passage], folder: Path) -> dict[str, Any]:
    given, sizes = {"full_text": harness.answer(model, passages, list)}, {}
    for bits, reads in {8: READS, 16: ("memory",)}.items():
        store = fill(MemoryStore(folder / str(bits), model, bits=bits, compress=False), passages)
        stated, before = store.missing_bytes(), store.nbytes
        store.compress_missing()
        sizes[bits] = {"stated_mb": round(stated / 1e6, 1), "taken_mb": round((store.nbytes - before) / 1e6, 1)}
        given |= {f"{read}, {bits} bits": answers(store, passages, read) for read in reads}
    return {"documents": len(passages), "disk": sizes, "conditions": harness.scored(passages, given)}


def timing(model: PicCompressorModel, passages: Sequence[Passage], folder: Path) -> dict[str, Any]:
    """The small store holds every tenth passage. It is indexed before and after the large one."""
    few = passages[::10]
    small, large, again = (MemoryStore(folder / name, model) for name in ("small", "large", "again"))
    model.ask("Who?", model.compress("A warm-up."), 1)
    indexing = [seconds(partial(fill, *job)) for job in ((small, few), (large, passages), (again, few))]
    cases = {"small store": small.ask, "large store": large.ask} | {r: partial(large.ask, read=r) for r in READS}
    times: dict[str, list[float]] = {name: [] for name in (*cases, "right passage")}
    for passage in few:
        question = passage.questions[0].text
        for name, ask in cases.items():
            times[name].append(seconds(partial(ask, question, 1)))
        times["right passage"].append(seconds(partial(model.ask, question, passage.text, 1)))
    return {
        "documents": [len(few), len(passages)],
        "tokens": [sum(len(model.layout.ids(passage.text)) for passage in own) for own in (few, passages)],
        "indexing_seconds": [round(value, 2) for value in indexing],
        "first_token_seconds": {name: round(statistics.median(own), 3) for name, own in times.items()},
    }


def main() -> None:
    parser = harness.options(__doc__, "store", harness.XQUAD)
    parser.add_argument("--chinese", default="google/xquad:xquad.zh", help="for retrieval alone")
    parser.add_argument("--parts", nargs="+", choices=("quality", "timing"), default=("quality", "timing"))
    options = parser.parse_args()
    model, passages = AutoModel.from_pretrained(options.model), load_passages(options.data, "validation")
    result: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        if "quality" in options.parts:
            languages = {"English": passages, "Chinese": load_passages(options.chinese, "validation")}
            result["recall"] = {name: recall(model, own, Path(scratch, name)) for name, own in languages.items()}
            result["quality"] = quality(model, passages, Path(scratch))
        if "timing" in options.parts:
            result["timing"] = timing(model, passages, Path(scratch))
    harness.save(options.json, harness.load(options.json) | result)


if __name__ == "__main__":
    main()
