"""Answers from documents as long as those that are timed, so that speed and quality stand side by side."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages

from . import harness
from .kvpress_peer import KvPress
from .llmlingua import LlmLingua
from .speed import RATIO
from .speed_tables import TOKENS


def documents(model: PicCompressorModel, passages: Sequence[Passage]) -> list[list[Passage]]:
    """Runs of paragraphs that fill `TOKENS`. Each paragraph keeps one of its questions."""
    rng, tokens = random.Random(0), 0
    runs: list[list[Passage]] = [[]]
    for passage in passages:
        size = len(model.layout.ids("\n\n" + passage.text))
        if tokens + size > TOKENS:
            runs, tokens = [*runs, []], 0
        runs[-1].append(Passage(passage.text, [rng.choice(passage.questions)]))
        tokens += size
    return runs[:-1]


def main() -> None:
    parser = harness.options(__doc__, "at-length", harness.XQUAD)
    parser.add_argument("--documents", type=int, default=2)
    parser.add_argument("--ways", nargs="+", help="such as kv and focus; the others keep their results")
    parser.add_argument("--kvpress_python", help="the Python of an environment that has kvpress")
    options = parser.parse_args()
    if not options.kvpress_python and "kvpress" in (options.ways or ["kvpress"]):
        parser.error("Give --kvpress_python, or --ways without kvpress.")
    # A peer's cache is read by the plain decoder, so no method has the answer adapter.
    model = PicCompressorModel.from_pretrained(options.model, answer_rank=0)
    runs = documents(model, load_passages(options.data, "validation"))[: options.documents]
    joined = [Passage("\n\n".join(p.text for p in run), [p.questions[0] for p in run]) for run in runs]
    asked, texts = [[q.text for q in own.questions] for own in joined], [own.text for own in joined]
    memories = model.compress(texts, RATIO)
    ways: dict[str, Callable[[], Any]] = {
        **{name: partial(harness.answer, model, joined, read) for name, read in harness.CONTROLS.items()},
        "kv": lambda: model.ask_many(asked, memories, focus=False),
        "focus": lambda: model.ask_many(asked, memories),
        "LLMLingua-2": lambda: model.ask_many(asked, list(map(LlmLingua(model.layout.ids, RATIO), texts))),
        "kvpress": lambda: list(map(partial(KvPress(options.kvpress_python, model).answer, ratio=RATIO), joined)),
    }
    answers = {}
    for name in options.ways or ways:
        print(name, flush=True)
        answers[name] = [[own] for row in ways[name]() for own in row]
    conditions = harness.scored([passage for run in runs for passage in run], answers)
    conditions = harness.load(options.json).get("conditions", {}) | conditions
    tokens = [len(model.layout.ids(text)) for text in texts]
    harness.save(options.json, {**harness.sizes(joined), "tokens": tokens, "conditions": conditions})


if __name__ == "__main__":
    main()
