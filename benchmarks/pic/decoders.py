"""A shipped checkpoint, or a calibrated decoder: answers from memory beside the same decoder's from text."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, Question, load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.conditions import truncate
from pic_compressor.evaluation.metric import words
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card_tables import interval

from . import harness, strings
from .fidelity import holds
from .pages import prose, table

READS = {"full_text": "Text", "4": "4x", "16": "16x", "truncation": "Truncated", "no_context": "Nothing"}
PARTS = {"answers": "English XQuAD", "chinese": "Chinese XQuAD", "strings": "Exact strings"}


def string_passages(questions: int) -> list[Passage]:
    rng, each = random.Random(0), max(1, questions // (len(strings.KINDS) * strings.STRINGS_EACH))
    documents = [strings.document(kind, rng) for kind in strings.KINDS for _ in range(each)]
    return [Passage(text, [Question(fact.question, [fact.value]) for fact in facts]) for text, facts in documents]


def measure(
    model: PicCompressorModel, passages: Sequence[Passage], names: Sequence[str], exact: bool
) -> dict[str, Any]:
    def is_held(question: Question, answer: str) -> float:
        return 100.0 * (question.answers[0] in answer if exact else holds(words(answer), question.answers))

    reads: dict[str, Any] = {ratio: partial(model.compress, ratio=int(ratio)) for ratio in ("4", "16")}
    reads |= {**harness.CONTROLS, "truncation": lambda texts: [truncate(model, text, 4) for text in texts]}
    scores, held = {}, {}
    for name in names:
        answers = harness.answer(model, passages, reads[name])
        scores[name] = answer_scores(passages, answers)
        # Under this name, `summarize` also gives its share of the text's.
        held[name] = {"f1": [list(map(is_held, p.questions, own)) for p, own in zip(passages, answers, strict=True)]}
    setting = {**harness.sizes(passages), "weights": harness.precision(model)}
    return setting | {"f1": summarize(scores), "holds": summarize(held)}


def title_of(model: PicCompressorModel) -> str:
    is_trained = any(stage["objective"] != "calibration" for stage in model.record["stages"])
    return f"{harness.short_name(model)}, {'trained' if is_trained else 'calibrated'}"


def main() -> None:
    parser = harness.options(__doc__, "decoders", harness.XQUAD)
    parser.add_argument("--chinese", default="google/xquad:xquad.zh")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["answers", "strings"])
    parser.add_argument("--reads", nargs="+", choices=list(READS)[1:], default=list(READS)[1:], help="beside the text")
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--strings", type=int, default=160)
    parser.add_argument("--weight_bits", type=int)
    options = parser.parse_args()
    model = harness.load_model(options)
    title = title_of(model)
    for part in options.parts:
        if part == "strings":
            passages = string_passages(options.strings)
        else:
            source = options.chinese if part == "chinese" else options.data
            passages = sample_passages(load_passages(source, "validation"), options.questions)
        harness.keep(
            options.json, part, title, measure(model, passages, ["full_text", *options.reads], part == "strings")
        )


def tables() -> dict[str, str]:
    rows, rounded = [], set()
    for part, heading in PARTS.items():
        for title, own in sorted(harness.recorded("decoders").get(part, {}).items(), key=_size):
            scores = own["f1" if part == "chinese" else "holds"]
            cells = [f"{scores[read]['f1']['mean']:.0f}" if read in scores else "" for read in READS]
            shares = [interval(scores[read]["share_of_full_text"], 0) for read in ("4", "16")]
            rows.append([f"{heading} ({own['questions']})", title, *cells, *shares])
            rounded |= {title.split(",")[0]} if own["weights"] == "8 bits" else set()
    header = ["Questions", "Decoder", *READS.values(), "4x, % of text", "16x, % of text"]
    note = prose(f"Read with 8-bit weights, text and memory alike: {', '.join(sorted(rounded))}.") if rounded else ""
    return {"decoders": f"{table(header, rows, left=2)}\n\n{note}".strip()}


def _size(item: tuple[str, Any]) -> tuple[bool, str]:
    return "B," in item[0], item[0]


if __name__ == "__main__":
    main()
