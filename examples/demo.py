"""Store a document once, and answer from its memories: each answer with its quote, or declined."""

import textwrap
import time
from pathlib import Path

from transformers import AutoModel

import pic_compressor
from pic_compressor.files import load_document

DOCUMENT = Path(__file__).parents[1] / "LICENSE"  # the Apache License 2.0
QUESTIONS = [
    "Which version of the license is this?",
    "What percentage of an entity's shares gives control of it?",
    "Can I use the licensor's trademarks?",
    "How do I apply the license to my own work?",
    "How much does a commercial license cost?",  # it does not say
]


def main(document: Path, questions: list[str]) -> None:
    model = AutoModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)
    store = pic_compressor.MemoryStore(None, model)
    store.add(document.name, load_document(document))

    start = time.perf_counter()
    memory = store.get(document.name)
    sizes = f"{memory.num_tokens:,} tokens in {len(memory):,} slots"
    print(f"{document.name}: {sizes}, compressed once in {time.perf_counter() - start:.1f} s")

    for question in questions:
        answer = store.ask(question)
        print(f"\n{question}\n{paragraph(answer.text, '  ')}")
        if answer.quote:
            print(paragraph(answer.quote.text, "    > "))
            verdict = "the closest passage" if answer.declined else f"confidence {answer.confidence:.2f}"
            print(f"    {answer.quote.document_id}, line {answer.quote.line}; {verdict}")


def paragraph(text: str, margin: str) -> str:
    return textwrap.fill(" ".join(text.split()), 110, initial_indent=margin, subsequent_indent=margin)


if __name__ == "__main__":
    main(DOCUMENT, QUESTIONS)
