"""PIC beside the strongest ways to shrink a cache: F1 and bytes on fixed questions, and the time to compress.

Scores are saved as they come, so a run that is stopped goes on from there.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from pic_compressor import Memory, PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS
from pic_compressor.evaluation.metric import overlap, words
from pic_compressor.model.answer_text import AnswerEnd

from . import harness, meters, speed
from .kvpress_peer import KvPress

RATIOS = (4, 16)
ROWS = {  # for each method, the name of its row at each ratio
    **{method: {method: 1} for method in harness.CONTROLS},
    **{method: {f"{method} {ratio}": ratio for ratio in RATIOS} for method in ("kv", "KVzip", "KVgrad")},
    "quantized": {"quantized": 1},
}
OURS = (*harness.CONTROLS, "kv")
PARTS = ("quality", "time")
NUMBER_BYTES = 2
BATCH = 12

Outcome = dict[str, tuple[list[str], int]]  # for each row, one paragraph's answers and bytes


def memory_bytes(memory: Memory) -> int:
    """With the numbers that say where each cell belongs."""
    tensors = [memory.slots, *(memory.routes.tensors if memory.routes else ())]
    return NUMBER_BYTES * sum(tensor.numel() for tensor in tensors)


class Methods:
    def __init__(self, model: PicCompressorModel, kvpress_python: str) -> None:
        self.model, self.kvpress_python = model, kvpress_python

    @cached_property
    def worker(self) -> KvPress:
        return KvPress(self.kvpress_python, self.model, "peers_worker")

    def context(self, passage: Passage) -> list[int]:
        return self.model.layout.sink + self.model.layout.ids(passage.text)

    def outcomes(self, method: str, passages: list[Passage]) -> Iterator[Outcome]:
        if method not in OURS:
            yield from (self.theirs(method, passage) for passage in passages)
            return
        for at in range(0, len(passages), BATCH):
            rows = {name: self.ours(method, passages[at : at + BATCH], ratio) for name, ratio in ROWS[method].items()}
            yield from (dict(zip(rows, own, strict=True)) for own in zip(*rows.values(), strict=True))

    def ours(self, method: str, passages: list[Passage], ratio: float) -> list[tuple[list[str], int]]:
        model, config, texts = self.model, self.model.decoder.config, [passage.text for passage in passages]
        if method == "kv":
            contexts = model.compress(texts, ratio)
            sizes = list(map(memory_bytes, contexts))
        else:
            contexts = harness.CONTROLS[method](texts)
            token_bytes = NUMBER_BYTES * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
            sizes = [token_bytes * len(model.layout.ids(text)) if method == "full_text" else 0 for text in texts]
        return list(zip(harness.answer(model, passages, lambda texts: contexts), sizes, strict=True))

    def theirs(self, method: str, passage: Passage) -> Outcome:
        model, ratios = self.model, list(ROWS[method].values())
        tree = model.question_tree([question.text for question in passage.questions])
        asked = {"stem": tree.stem, "branches": tree.branches, "stops": list(model.stop_ids), "limit": MAX_NEW_TOKENS}
        reply = self.worker.call(call="ask", method=method, context=self.context(passage), ratios=ratios, **asked)
        end = AnswerEnd(model.layout.text, None, bool(model.config.answer_closing))
        answers = [[end.split(ids)[0] for ids in written] for written in reply["answers"]]
        return dict(zip(ROWS[method], zip(answers, reply["bytes"], strict=True), strict=True))

    def seconds(self, method: str, passage: Passage, ratio: float) -> float:
        """From the text to what is stored. For the full text, that is the decoder's prefill."""
        if method == "kv":
            return meters.seconds(lambda: self.model.compress(passage.text, ratio))
        return self.worker.call(call="seconds", method=method, context=self.context(passage), ratio=ratio)


def prompt_digest(model: PicCompressorModel, passages: Sequence[Passage]) -> str:
    """Stands for all that the methods must share: the decoder, the task prompt, the texts and the questions."""
    texts = [[passage.text, *(question.text for question in passage.questions)] for passage in passages]
    shared = [model.config.base_model, model.prompt.tolist(), texts]
    return hashlib.sha256(json.dumps(shared).encode()).hexdigest()[:12]


def add_scores(row: dict[str, Any], passage: Passage, answers: list[str], size: int) -> None:
    """A paragraph's scores are one line of text."""
    scores = [
        100 * max(overlap(words(answer), words(reference)) for reference in question.answers)
        for answer, question in zip(answers, passage.questions, strict=True)
    ]
    row["f1"].append(" ".join(f"{score:.4g}" for score in scores))
    row["bytes"] += size


def quality(methods: Methods, passages: list[Passage], chosen: Sequence[str] | None, file: Path) -> None:
    """Finished methods are kept, unless they are `chosen` or their prompt has changed."""
    result, digest = harness.load(file), prompt_digest(methods.model, passages)
    tokens = sum(len(methods.model.layout.ids(passage.text)) for passage in passages)
    result |= {"decoder": methods.model.decoder_name, **harness.sizes(passages), "tokens": tokens}
    rows = result.setdefault("rows", {})
    for method in chosen or ROWS:
        first = rows.get(next(iter(ROWS[method])), {})
        done = len(first["f1"]) if first.get("prompt") == digest else 0
        if not done or (chosen and done == len(passages)):
            done = 0
            rows |= {name: {"prompt": digest, "bytes": 0, "f1": []} for name in ROWS[method]}
        outcomes = tqdm(methods.outcomes(method, passages[done:]), method, len(passages), initial=done)
        for passage, found in zip(passages[done:], outcomes, strict=True):
            for name, outcome in found.items():
                add_scores(rows[name], passage, *outcome)
            if method not in OURS and "versions" not in result:
                result["versions"] = methods.worker.call(call="versions")
            harness.save(file, result, quiet=True)
    if stale := [name for name, row in rows.items() if row["prompt"] != digest]:
        logging.warning("Measured with another task prompt or other questions: %s.", ", ".join(stale))


def time(methods: Methods, passages: Sequence[Passage]) -> dict[str, Any]:
    """Every method in turn on each paragraph, after a call of each that is not counted."""
    timed = {method: rows for method, rows in ROWS.items() if method != "no_context"}
    for method in timed:
        methods.seconds(method, passages[0], RATIOS[0])
    seconds = {name: 0.0 for rows in timed.values() for name in rows}
    for passage in tqdm(passages, desc="Timing"):
        for method, rows in timed.items():
            for name, ratio in rows.items():
                seconds[name] += methods.seconds(method, passage, ratio)
    rounded = {name: round(total, 3) for name, total in seconds.items()}
    return {"hardware": speed.hardware(methods.model), "documents": len(passages), "seconds": rounded}


def main() -> None:
    parser = harness.options(__doc__, "peers", harness.XQUAD)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--methods", nargs="+", choices=ROWS, help="score these again; default: all that are missing")
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--paragraphs", type=int, default=8, help="how many are timed")
    parser.add_argument("--kvpress_python", help="the Python of an environment that has kvpress and hqq")
    options = parser.parse_args()
    if not options.kvpress_python and ("time" in options.parts or not set(options.methods or ROWS) <= set(OURS)):
        parser.error(f"Give --kvpress_python, or --parts quality with --methods among {', '.join(OURS)}.")
    passages = sample_passages(load_passages(options.data, "validation"), options.questions)
    # A peer's cache is read by the plain decoder, so no method has the answer adapter.
    methods = Methods(PicCompressorModel.from_pretrained(options.model, answer_rank=0), options.kvpress_python)
    if "quality" in options.parts:
        quality(methods, passages, options.methods, options.json)
    if "time" in options.parts:
        spread = passages[:: max(1, len(passages) // options.paragraphs)][: options.paragraphs]
        harness.save(options.json, harness.load(options.json) | {"time": time(methods, spread)})


if __name__ == "__main__":
    main()
