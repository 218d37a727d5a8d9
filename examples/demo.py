"""Compress a document once, answer questions from its memory, and compare with reading the text."""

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

    memory, compression = timed(model.compress, text)
    ratio = memory.num_tokens / len(memory)
    print(f"{len(text.split()):,} words, {memory.num_tokens:,} tokens -> {len(memory):,} slots ({ratio:.1f}x)")
    print(f"Compressed once, in {compression:.1f} s\n")
    memory_total = text_total = 0.0
    for question, expected in questions.items():
        from_memory, memory_seconds = timed(model.ask, question, memory)
        from_text, text_seconds = timed(model.ask, question, text)
        memory_total, text_total = memory_total + memory_seconds, text_total + text_seconds
        print(f"{question}  (the document says: {expected})")
        print(f"  memory       {memory_seconds:5.2f} s  {from_memory}")
        print(f"  uncompressed {text_seconds:5.2f} s  {from_text}")
    print(f"\nFrom memory: {memory_total:.1f} s, or {compression + memory_total:.1f} s with the compression")
    print(f"Uncompressed: {text_total:.1f} s")


if __name__ == "__main__":
    main(Path(__file__).with_name("lighthouse_railway.md").read_text(encoding="utf-8"), QUESTIONS)
