"""Short answers from memory beside the text's, through one reader, and how often absent ones are declined."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.evaluation import join_passages, sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card_tables import interval

from . import harness, reads
from .pages import table

SETS = {"paragraphs": "one paragraph", "five": "five paragraphs", "neighbours": "a neighbouring paragraph"}
COLUMNS = ("full_text", "memory-4", "memory-16", "even-4", "words-4", "truncation-4", "no_context")
RATIOS = (8, 32, 64)


def neighbours(source: str) -> list[Passage]:
    """Each paragraph, with those questions on the article's next one whose first answer it does not hold."""
    titles = {p.text: p.questions[0].text for p in load_passages(source, "validation", question="title")}
    pairs = [(a, b) for a, b in pairwise(load_passages(source, "validation")) if titles[a.text] == titles[b.text]]
    cases = [Passage(a.text, [q for q in b.questions if q.answers[0] not in a.text]) for a, b in pairs]
    return [case for case in cases if case.questions]


def measure(model: PicCompressorModel, passages: Sequence[Passage], names: Sequence[str]) -> dict[str, Any]:
    def ask(chunk: Sequence[Passage], contexts: list[Any]) -> Any:
        return model.ask_many([[q.text for q in passage.questions] for passage in chunk], contexts, focus=False)

    scores = {}
    for name in names:
        answers = reads.remembered(model, "answers", name, passages, ask)
        declined = [[100.0 * (not answer) for answer in row] for row in answers]
        scores[name] = {"f1": answer_scores(passages, answers)["f1"], "declined": declined}
    return summarize(scores)


def rows() -> list[tuple[str, str, dict[str, Any]]]:
    """Each recorded row's checkpoint, set and result."""
    recorded = harness.recorded("short-answers").items()
    return [(title, key.split("/")[1], result) for title, results in recorded for key, result in results.items()]


def describe(name: str, result: dict[str, Any]) -> str:
    return f"{result['questions']:,} of {result['data']}, on {SETS[name]}"


def scores_table(chosen: Sequence[tuple[str, str, dict[str, Any]]], metric: str = "f1") -> str:
    columns = [name for name in COLUMNS if any(name in result["conditions"] for _, _, result in chosen)]
    cells = []
    for title, name, result in chosen:
        scores = result["conditions"]
        figures = [interval(scores[read][metric]) if read in scores else "" for read in columns]
        cells.append([title, describe(name, result), *figures])
    return table(["Checkpoint", "Questions", *map(reads.title, columns)], cells, left=2)


def tables() -> dict[str, str]:
    absent = [row for row in rows() if row[1] == "neighbours"]
    blocks: dict[str, list[Any]] = {"answers": [], "frozen": [], "embeddings": []}
    for title, name, result in rows():
        if name != "neighbours" and "memory-4" in result["conditions"]:
            block = "embeddings" if "embeddings" in title else "answers" if result["adapter"] else "frozen"
            blocks[block].append((title, name, result))
    scores = harness.recorded("short-answers")["135M, no adapter"]["XQuAD/paragraphs/300"]["conditions"]
    by_ratio = [
        [reads.METHODS[method], *(interval(scores[f"{method}-{ratio}"]["f1"]) for ratio in RATIOS)]
        for method in ("memory", "llmlingua", "truncation")
    ]
    return {
        **{block: scores_table(chosen) for block, chosen in blocks.items()},
        "declined": scores_table(absent, "declined"),
        "ratios": table(["Method", *(f"{ratio}x" for ratio in RATIOS)], by_ratio),
    }


def main() -> None:
    parser = harness.options(__doc__, "short-answers", harness.XQUAD)
    reads.add_options(parser)
    parser.add_argument("--name", default="XQuAD", help="what the tables call the data")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["paragraphs/300/full_text,memory-4,memory-16,truncation-4,no_context", "neighbours/300/memory-4"],
        help=f"each as SET/QUESTIONS/READ,READ. Sets: {', '.join(SETS)}. QUESTIONS is a number, or all. Reads: "
        f"{', '.join(reads.CONTROLS)}, or METHOD-RATIO with {', '.join(reads.METHODS)}. Other reads keep their results",
    )
    options = parser.parse_args()
    (model, title), paragraphs = reads.load(options), load_passages(options.data, "validation")
    stamp = harness.stamp(model)
    setting = {"data": options.name, "dtype": harness.precision(model), "adapter": model.answer_adapter is not None}
    for row in options.rows:
        name, count, names = row.split("/")
        passages = neighbours(options.data) if name == "neighbours" else paragraphs
        passages = join_passages(passages, 5) if name == "five" else passages
        passages = passages if count == "all" else sample_passages(passages, int(count))
        key, measured = f"{options.name}/{name}/{count}", measure(model, passages, names.split(","))
        conditions = reads.current(options.json, title, key) | {read: stamp | s for read, s in measured.items()}
        harness.keep(options.json, title, key, setting | harness.sizes(passages) | {"conditions": conditions})


if __name__ == "__main__":
    main()
