"""Short answers from memory beside the text's, through one reader, and how often absent ones are declined."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.evaluation import join_passages, sample_passages
from pic_compressor.evaluation.conditions import describe_setting, truncate
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card import current_record
from pic_compressor.model.hub.card_tables import interval

from . import harness
from .pages import table

READS = {
    "full_text": "Text",
    "4": "4x",
    "16": "16x",
    "4 even": "4x, even heads",
    "truncation": "First quarter",
    "no_context": "Nothing",
}
SETS = {"paragraphs": "One paragraph", "five": "Five paragraphs", "neighbours": "A neighbour's, % declined"}
CHUNK = 8


def neighbours(source: str) -> list[Passage]:
    """Each paragraph, with those questions on the article's next one whose first answer it does not hold."""
    titles = {
        passage.text: passage.questions[0].text for passage in load_passages(source, "validation", question="title")
    }
    pairs = [(a, b) for a, b in pairwise(load_passages(source, "validation")) if titles[a.text] == titles[b.text]]
    cases = [Passage(a.text, [q for q in b.questions if q.answers[0] not in a.text]) for a, b in pairs]
    return [case for case in cases if case.questions]


class Answerer:
    """Answers each question once in each way of reading. Answers are kept, so a run that is stopped goes on."""

    def __init__(self, model: PicCompressorModel) -> None:
        self.model = model
        setting = f"{current_record(model)['weights']}-{model.config.decline_threshold}-{harness.precision(model)}"
        self.file = cached_assets_path("brillm-pic") / f"short-answers-{setting}-{model.config.context_slots}.json"
        self.known: dict[str, dict[str, str]] = harness.load(self.file)  # by the read and text, then by the question
        self.reads: dict[str, Callable[[list[str]], Any]] = {
            **harness.CONTROLS,
            **{ratio: partial(model.compress, ratio=int(ratio)) for ratio in ("4", "16")},
            "4 even": partial(model.compress, ratio=4, even=True),
            "truncation": lambda texts: [truncate(model, text, 4) for text in texts],
        }

    def __call__(self, passages: Sequence[Passage], read: str) -> list[list[str]]:
        def known(text: str) -> dict[str, str]:
            return self.known.setdefault(f"{read} {text}", {})

        new = [p for p in passages if any(question.text not in known(p.text) for question in p.questions)]
        for at in tqdm(range(0, len(new), CHUNK), desc=READS[read]):
            texts = [passage.text for passage in new[at : at + CHUNK]]
            questions = [[question.text for question in passage.questions] for passage in new[at : at + CHUNK]]
            answers = self.model.ask_many(questions, self.reads[read](texts), focus=False)
            for text, asked, given in zip(texts, questions, answers, strict=True):
                known(text).update(zip(asked, given, strict=True))
            harness.save(self.file, self.known, quiet=True)
        return [[known(passage.text)[question.text] for question in passage.questions] for passage in passages]


def measure(answer: Answerer, passages: Sequence[Passage], reads: Sequence[str], are_absent: bool) -> dict[str, Any]:
    given = {read: answer(passages, read) for read in reads}
    conditions = summarize(
        {read: {"declined": [[100.0 * (not a) for a in row] for row in rows]} for read, rows in given.items()}
    )
    if not are_absent:
        conditions = {read: scores | conditions[read] for read, scores in harness.scored(passages, given).items()}
    weights = current_record(answer.model)["weights"]
    return {
        **describe_setting(answer.model, 4),
        **harness.sizes(passages),
        "weights": weights,
        "conditions": conditions,
    }


def main() -> None:
    parser = harness.options(__doc__, "short-answers", harness.XQUAD)
    parser.add_argument("--name", default="XQuAD", help="what the docs call the data")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["paragraphs/all/full_text,4,16", "five/all/full_text,4", "neighbours/300/full_text,4"],
        help=f"each as SET/QUESTIONS/READ,READ. Sets: {', '.join(SETS)}. Reads: {', '.join(READS)}",
    )
    parser.add_argument("--weight_bits", type=int)
    options = parser.parse_args()
    answer, paragraphs = Answerer(harness.load_model(options)), load_passages(options.data, "validation")
    for row in options.rows:
        name, count, reads = row.split("/")
        passages = neighbours(options.data) if name == "neighbours" else paragraphs
        passages = join_passages(passages, 5) if name == "five" else passages
        passages = passages if count == "all" else sample_passages(passages, int(count))
        result = measure(answer, passages, reads.split(","), are_absent=name == "neighbours")
        harness.keep(options.json, harness.short_name(answer.model), f"{options.name}/{name}/{count}", result)


def tables() -> dict[str, str]:
    rows = []
    for decoder, results in harness.recorded("short-answers").items():
        for key, result in results.items():
            data, name, _ = key.split("/")
            metric, conditions = "declined" if name == "neighbours" else "f1", result["conditions"]
            cells = [interval(conditions[read][metric]) if read in conditions else "" for read in READS]
            rows.append(
                [decoder.removeprefix("SmolLM2-"), f"{data}: {SETS[name].lower()} ({result['questions']:,})", *cells]
            )
    return {"answers": table(["Decoder", "Questions", *READS.values()], rows, left=2)}


if __name__ == "__main__":
    main()
