"""A fact at each depth of a book: is it found by retrieval, by hierarchy, and from its own paragraph as text?"""

import re
import tempfile
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import AutoModel

from pic_compressor import MemoryStore
from pic_compressor.data import load_texts
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS, AnswerCache, default_cache

from . import harness

FACTS = [  # invented, so that the decoder cannot know them
    ("The innkeeper's grey parrot was named Tolliver.", "What was the innkeeper's parrot named?", "Tolliver"),
    ("The combination of the iron safe was 4729.", "What was the combination of the safe?", "4729"),
    ("The harbour bell had been cast in Antwerp.", "Where had the harbour bell been cast?", "Antwerp"),
    ("The miller hid his savings inside a violin case.", "Where did the miller hide his savings?", "violin"),
    ("The old customs house burned down in 1763.", "When did the customs house burn down?", "1763"),
    ("The schoolmaster cured his cough with juniper tea.", "What cured the schoolmaster's cough?", "juniper"),
    ("The ferryman charged eleven pence for the crossing.", "How much did the ferryman charge?", "eleven"),
    ("The chapel's weathervane was shaped like a salmon.", "What shape did the weathervane have?", "salmon"),
]
DEPTHS = range(0, 101, 10)
SEGMENT_RATIO, WHOLE_SLOTS = 32, 2048  # the two levels of the hierarchy


def plant(book: str, depth: int, fact: str) -> tuple[str, str]:
    """The book with `fact` at the end of the paragraph at that depth, and that paragraph."""
    paragraphs = list(re.finditer(r"[^\n]*\S[^\n]*", book))
    chosen = next((p for p in paragraphs if p.end() >= len(book) * depth / 100), paragraphs[-1])
    return f"{book[: chosen.end()]} {fact}{book[chosen.end() :]}", f"{chosen[0]} {fact}"


def main() -> None:
    parser = harness.options(__doc__, "needle")
    parser.add_argument("--hierarchy_facts", type=int, default=3, help="how many of the facts the hierarchy is asked")
    options = parser.parse_args()
    model, book = AutoModel.from_pretrained(options.model), max(load_texts(options.data), key=len)
    found: dict[str, dict[int, list[bool]]] = {}
    reader = AnswerCache(model, default_cache(), MAX_NEW_TOKENS)
    with tempfile.TemporaryDirectory() as scratch:
        # Each store compresses a segment when it is first read, and again only if the fact has changed it.
        store = MemoryStore(Path(scratch, "segments"), model, budget=float("inf"), compress=False)
        coarse = MemoryStore(Path(scratch, "coarse"), model, SEGMENT_RATIO, budget=float("inf"), compress=False)
        for depth in tqdm(DEPTHS, desc="Depths"):
            for number, (fact, question, answer) in enumerate(FACTS):
                text, paragraph = plant(book, depth, fact)
                store.add("book", text)
                contexts: dict[str, Any] = {"paragraph": paragraph}
                contexts |= {read: store.retrieve(question, read)[0] for read in ("memory", "text")}
                if number < options.hierarchy_facts:
                    coarse.add("book", text)
                    contexts["hierarchy"] = model.compress(coarse.get("book"), slots=WHOLE_SLOTS)
                    coarse.add("book", book)
                store.add("book", book)
                for name, context in contexts.items():
                    is_found = answer.lower() in reader.ask([[question]], [context])[0][0].lower()
                    found.setdefault(name, {}).setdefault(depth, []).append(is_found)
    counts = {name: {depth: [sum(own), len(own)] for depth, own in by.items()} for name, by in found.items()}
    harness.save(options.json, {"words": len(book.split()), "found_and_asked": counts})


if __name__ == "__main__":
    main()
