"""Compress a document once, answer questions from its memory, and compare with reading the text."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoModel

import pic_compressor

QUESTIONS = {  # each with words that a right answer holds
    "When was the Skerrow Light Railway Company founded?": "1871",
    "What was the Lathe Viaduct built of?": "granite",
    "What was the name of the steamer that was wrecked on the reef?": "Amber Star",
    "What did islanders call the petrol railcar?": "Biscuit Tin",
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

    # Each side reads its context once for all of the questions.
    contexts = {"text": text, "memory": memory}
    runs = {name: timed(model.ask_many, [list(questions)], [context]) for name, context in contexts.items()}
    for at, (question, expected) in enumerate(questions.items()):
        print(f"{question}  (the document says: {expected})")
        for name, ((answers,), _) in runs.items():
            print(f"  {name + ':':8}{' '.join(answers[at].split())}")
    print()
    for name, ((answers,), seconds) in runs.items():
        right = sum(words.lower() in answer.lower() for words, answer in zip(questions.values(), answers, strict=True))
        included = f", or {seconds + compression:.1f} s with the compression" if name == "memory" else ""
        print(f"From the {name}: {right} of {len(questions)} right in {seconds:.1f} s{included}")


if __name__ == "__main__":
    main(Path(__file__).with_name("lighthouse_railway.md").read_text(encoding="utf-8"), QUESTIONS)
