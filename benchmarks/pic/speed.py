"""Speed and answers side by side, on one document of 8,000 tokens. The parts `speed` and `answers` run apart."""

import platform
import random
import re
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from pic_compressor import Memory, MemoryStore, PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.model.hub.card_tables import interval

from . import contenders, harness
from .meters import now, seconds
from .pages import table

DOCUMENT = Path(__file__).parents[2] / "examples" / "lighthouse_railway.md"
TOKENS, RATIO = 8000, 4
QUESTIONS_EACH = 2  # of a paragraph
TIMED_QUESTIONS = 7
SMALL, LARGE = "SmolLM2-135M", "SmolLM2-1.7B"  # as the results name them
WAYS = {
    "stock": "The whole text, through the stock decoder",
    "full_text": "The whole text, through our kernels",
    "memory": "The whole memory",
    "focus": "The memory with focus, as `ask` reads it",
    "retrieval": "Retrieved segments, as text",
}


def hardware(model: PicCompressorModel) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else name and name[1]
    return {
        "device": device or platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "torch": torch.__version__,
    }


def excerpt(model: PicCompressorModel, source: str, count: int, row: int = 0) -> str:
    """`count` tokens of `source`, which is repeated as needed. Each row starts at another paragraph."""
    text = "\n\n".join([source] * (count // len(model.layout.ids(source)) + 3)).split("\n\n", row)[-1]
    return text[: model.layout.tokenize(text).starts[count]]


def paragraphs(model: PicCompressorModel, source: str, tokens: int) -> list[Passage]:
    """As many of the first paragraphs as fit in `tokens`, each with a few of its questions."""
    rng, chosen = random.Random(0), []
    for passage in load_passages(source, "validation"):
        if (tokens := tokens - len(model.layout.ids("\n\n" + passage.text))) < 0:
            break
        chosen.append(Passage(passage.text, rng.sample(passage.questions, min(QUESTIONS_EACH, len(passage.questions)))))
    return chosen


def indexed(model: PicCompressorModel, text: str) -> MemoryStore:
    """The store's default search, which here always gives its best segments."""
    store = MemoryStore(None, model, compress=False, min_score=0)
    store.add("document", text)
    return store


def ask_retrieved(model: PicCompressorModel, store: MemoryStore, question: str, **options: Any) -> str:
    return model.ask(question, store.retrieve(question, read="text")[0], **options)


@torch.no_grad()
def speed(model: PicCompressorModel, text: str, questions: Sequence[str]) -> dict[str, dict[str, float]]:
    def first_token(ask: Callable[..., str]) -> float:
        return statistics.median(seconds(partial(ask, question, max_new_tokens=1)) for question in questions)

    ids = model.layout.sink + model.layout.ids(text)
    ways = {"stock": contenders.stock(model, model.embed(ids)), "full_text": contenders.through_reader(model, text)}
    began, memory = now(), model.compress(text, RATIO)
    stored = {"prepare": now() - began, "bytes": memory.nbytes}
    ways["memory"] = contenders.through_reader(model, memory) | stored
    ways["focus"] = stored | {"first": first_token(partial(model.ask, context=memory))}
    began, store = now(), indexed(model, text)
    stored = {"prepare": now() - began, "bytes": store.nbytes}
    return ways | {"retrieval": stored | {"first": first_token(partial(ask_retrieved, model, store))}}


def answers(model: PicCompressorModel, text: str, passages: Sequence[Passage], ways: Sequence[str]) -> dict[str, Any]:
    questions = [question.text for passage in passages for question in passage.questions]
    memory: Memory | None = model.compress(text, RATIO) if {"memory", "focus"} & set(ways) else None
    askers: dict[str, Callable[[], Any]] = {
        "full_text": lambda: model.ask_many([questions], [text], focus=False)[0],
        "memory": lambda: model.ask_many([questions], [memory], focus=False)[0],
        "focus": lambda: model.ask_many([questions], [memory])[0],
        "retrieval": lambda: map(partial(ask_retrieved, model, indexed(model, text)), questions),
    }
    scores: dict[str, Any] = {}
    for way in tqdm(ways):
        given = iter(askers[way]())
        scores |= harness.scored(passages, {way: [[next(given) for _ in passage.questions] for passage in passages]})
    return {way: {"f1": score["f1"]} for way, score in scores.items()}


def tables() -> dict[str, str]:
    recorded = harness.recorded("speed")
    times, scores = recorded["speed"][SMALL]["ways"], recorded[SMALL]
    rows = [
        [title, interval(scores[way]["f1"], 0) if way in scores else "", *contenders.cells(times[way], times["stock"])]
        for way, title in WAYS.items()
    ]
    large = [[WAYS[way], interval(score["f1"], 0)] for way, score in recorded[LARGE].items()]
    return {
        "at-length": table(["The decoder reads", "F1", *contenders.HEADER], rows),
        "at-length-1.7b": table(["The 1.7B reads", "F1"], large),
    }


def main() -> None:
    parser = harness.options(__doc__, "speed", harness.XQUAD)
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--parts", nargs="+", choices=("speed", "answers"), default=("speed", "answers"))
    parser.add_argument("--ways", nargs="+", choices=list(WAYS)[1:], default=list(WAYS)[1:], help="for the answers")
    harness.add_weight_bits(parser)
    options = parser.parse_args()
    model = harness.load_model(options)
    decoder = harness.short_name(model)
    stamp, passages = harness.stamp(model), paragraphs(model, options.data, options.tokens)
    text = "\n\n".join(passage.text for passage in passages)
    if "speed" in options.parts:
        questions = [passage.questions[0].text for passage in random.Random(0).choices(passages, k=TIMED_QUESTIONS)]
        speed(model, excerpt(model, text, 64), questions[:1])  # every first call is paid
        result = {"hardware": hardware(model), "ways": speed(model, text, questions)}
        harness.keep(options.json, "speed", decoder, stamp | result)
    if "answers" in options.parts:
        sizes = harness.sizes(passages) | {"tokens": len(model.layout.ids(text)), "precision": harness.precision(model)}
        for way, score in answers(model, text, passages, options.ways).items():
            harness.keep(options.json, decoder, way, stamp | sizes | score)


if __name__ == "__main__":
    main()
