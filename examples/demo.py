"""Compress a document once, answer questions from its memories, and compare with reading the text."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoModel

import pic_compressor

QUESTIONS = {
    "When was the Skerrow Light Railway Company founded?": "1871",
    "What was the Lathe Viaduct built of?": "granite",
    "What was the name of the steamer that was wrecked on the reef?": "the Amber Star",
    "What did islanders call the petrol railcar?": "the Biscuit Tin",
    "What is the battery locomotive named?": "Petrel",
}


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main(text: str, questions: dict[str, str]) -> None:
    model = AutoModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)
    model.ask("What is this?", model.compress("A warm-up, so that neither side pays for the first call."))

    with tempfile.TemporaryDirectory() as folder:
        store = pic_compressor.MemoryStore(folder, model, budget=float("inf"))
        _, compression = timed(store.add, "document", text)
        memory = store.get("document")
        ratio = memory.num_tokens / len(memory)
        print(f"{len(text.split()):,} words, {memory.num_tokens:,} tokens -> {len(memory):,} slots ({ratio:.1f}x)")
        print(f"Compressed once, in {compression:.1f} s\n")
        readers: dict[str, Callable[[str], str]] = {
            "retrieved memory": lambda question: store.ask(question, read="memory").text,
            "whole memory": lambda question: model.ask(question, memory),
            "uncompressed": lambda question: model.ask(question, text),
        }
        totals = dict.fromkeys(readers, 0.0)
        for question, expected in questions.items():
            print(f"{question}  (the document says: {expected})")
            for name, read in readers.items():
                answer, seconds = timed(read, question)
                totals[name] += seconds
                print(f"  {name:16} {seconds:5.2f} s  {answer}")
    print()
    for name, total in totals.items():
        included = "" if name == "uncompressed" else f", or {total + compression:.1f} s with the compression"
        print(f"All questions, {name}: {total:.1f} s{included}")


if __name__ == "__main__":
    main(Path(__file__).with_name("lighthouse_railway.md").read_text(encoding="utf-8"), QUESTIONS)
