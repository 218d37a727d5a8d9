"""PIC beside the strongest ways to shrink a cache, on questions about paragraphs: F1 against bytes."""

from matplotlib.axes import Axes

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS
from pic_compressor.evaluation.metric import overlap, words
from pic_compressor.model.answer_text import AnswerEnd
from pic_compressor.model.hub.card_tables import interval
from pic_compressor_cli.inputs import load_checkpoint

from . import harness, peers_race, plot
from .pages import table
from .peers_race import PEERS, Quiz, Race

COLOURS = {"full_text": "#111827", "kv": "#1d4ed8", "KVzip": "#d97706", "KVgrad": "#be123c", "quantized": "#059669"}


def make_quiz(model: PicCompressorModel, passage: Passage) -> Quiz:
    end = AnswerEnd(model.layout.text, None, bool(model.config.answer_closing))

    def score(replies: list[list[int]]) -> list[float]:
        return [
            100 * max(overlap(words(end.split(reply)[0]), words(answer)) for answer in question.answers)
            for reply, question in zip(replies, passage.questions, strict=True)
        ]

    tree = model.question_tree([question.text for question in passage.questions])
    return Quiz(passage.text, tree, [MAX_NEW_TOKENS] * len(passage.questions), score)


def tables() -> dict[str, str]:
    lines = [
        [row["title"], interval(row["score"]), interval(row["lead"]) if "lead" in row else "", f"{row['bytes']:,.0f}"]
        for row in peers_race.figures(harness.recorded("peers")).values()
    ]
    return {"peers": table(["The decoder reads", "F1", "PIC's lead in F1", "Bytes a token"], lines)}


def headline() -> list[str]:
    result = harness.recorded("peers")
    questions = sum(len(line.split()) for line in result["rows"]["full_text"]["scores"])
    what = f"F1 on {questions} XQuAD questions, the kind that PIC was trained on, at 4x and 16x (135M)"
    return [what, *peers_race.headline_cells(result)]


def draw() -> None:
    rows = peers_race.figures(harness.recorded("peers"))

    def by_bytes(axes: Axes) -> None:
        for method, colour in COLOURS.items():
            points = [row for row in rows.values() if row["method"] == method]
            sizes, means = [row["bytes"] for row in points], [row["score"]["mean"] for row in points]
            errors = [[abs(row["score"][end] - row["score"]["mean"]) for row in points] for end in ("low", "high")]
            axes.errorbar(sizes, means, errors, fmt="o-", color=colour, label=peers_race.TITLES[method], elinewidth=0.5)
        axes.axhline(rows["no_context"]["score"]["mean"], color="#6b7280", linestyle=":", label="Nothing")
        plot.logarithmic_x(axes, [round(rows["full_text"]["bytes"] / ratio) for ratio in (16, 8, 4, 2, 1)], "{:,}")
        axes.set(xlabel="Bytes for each token of text", ylabel="F1 on XQuAD", ylim=(0, None))
        axes.legend(frameon=False, loc="center right")

    plot.draw("pic-peers", by_bytes)


def main() -> None:
    parser = harness.options(__doc__, "peers", harness.XQUAD)
    peers_race.add_options(parser, [*harness.CONTROLS, "kv", *PEERS])
    parser.add_argument("--questions", type=int, default=300)
    options = peers_race.parse(parser)
    passages = sample_passages(load_passages(options.data, "validation"), options.questions)
    model = load_checkpoint(options.model, answer_rank=0)
    texts = [[passage.text, *(question.text for question in passage.questions)] for passage in passages]
    setup = peers_race.setup_digest(model.config.base_model, model.prompt.tolist(), texts)
    quizzes = [make_quiz(model, passage) for passage in passages]
    Race(model, {"kv": model}, options.kvpress_python).run(options.methods, quizzes, setup, options.json)


if __name__ == "__main__":
    main()
