"""The embeddings checkpoint beside truncation and its own chosen words, and with --run a run's learning curve."""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from matplotlib.axes import Axes

import pic_compressor
from pic_compressor import PicCompressorModel, training
from pic_compressor.data import Passage, hold_out_passages, load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.conditions import describe_setting, truncate
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.batch import SegmentBatch
from pic_compressor.model.results import interval
from pic_compressor.model.segments import count_slots

from . import harness
from .pages import prose, table

RECIPE = Path(__file__).parents[2] / "recipes" / "pic-smollm2-135m-embeddings.yaml"
RATIO, CURVE_QUESTIONS, COUNTED_EXAMPLES = 4, 400, 1000
TITLES = {
    "full_text": "The text",
    "memory": "Memory",
    "Chosen words": "Its chosen words, as text",
    "truncation": "Truncation",
    "no_context": "No context",
}


def chosen_words(model: PicCompressorModel, text: str) -> str:
    """The tokens that the slots start from, with nothing of what the compressor writes."""
    tokens = model.layout.tokenize(text)
    batch = SegmentBatch(model.compressor.segments(tokens, count_slots(len(tokens.ids), RATIO, None)), model.device)
    return model.layout.text(batch.ids[batch.anchors].tolist())


def measure(model: PicCompressorModel, passages: list[Passage], names: list[str]) -> dict[str, Any]:
    reads = harness.CONTROLS | {
        "memory": partial(model.compress, ratio=RATIO),
        "Chosen words": lambda texts: [chosen_words(model, text) for text in texts],
        "truncation": lambda texts: [truncate(model, text, RATIO) for text in texts],
    }
    scores = {name: answer_scores(passages, harness.answer(model, passages, reads[name])) for name in names}
    leads = {name: {"f1": harness.differences(scores["memory"]["f1"], own["f1"])} for name, own in scores.items()}
    setting = describe_setting(model, RATIO) | harness.sizes(passages)
    return setting | {
        "conditions": summarize(scores),
        "leads": {n: summarize({"": x})[""]["f1"] for n, x in leads.items()},
    }


@torch.no_grad()
def point(run: Path, step: int, data: str) -> dict[str, Any]:
    """F1 on questions that the run held out. Step 0 has the run's choice of words, and none of its other weights."""
    folder = run / f"checkpoint-{step}" if step else min(run.glob("checkpoint-*"))
    model, recipe = PicCompressorModel.from_pretrained(folder), yaml.safe_load(RECIPE.read_bytes())
    for name, weights in model.compressor.named_parameters():
        if not step and name.startswith(("direct", "gain", "shift", "converter.outer")):
            weights.zero_()
    trained, held_out = hold_out_passages(load_passages(data))
    stream = training.ExampleStream(
        model, trained, [], training.Mix([RATIO], recipe["group_sizes"]), recipe["shares"], COUNTED_EXAMPLES
    )
    each = statistics.mean(
        sum(len(model.layout.ids(text)) for text in stream[at]["context"]) for at in range(len(stream))
    )
    examples = step * recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"]
    found = measure(model, sample_passages(held_out, CURVE_QUESTIONS), ["memory", "full_text", "truncation"])
    return {"tokens": round(examples * each, -3), **found}


def curve(axes: Axes) -> None:
    points = sorted(harness.recorded("embeddings")["curve"].values(), key=lambda own: own["tokens"])
    tokens, f1 = [own["tokens"] / 1e6 for own in points], [own["conditions"]["memory"]["f1"] for own in points]
    axes.plot(tokens, [own["mean"] for own in f1], marker="o", color="#1d4ed8")
    axes.fill_between(
        tokens, *([own[end] for own in f1] for end in ("low", "high")), color="#1d4ed8", alpha=0.12, linewidth=0
    )
    for name in ("full_text", "truncation"):
        axes.axhline(
            level := points[0]["conditions"][name]["f1"]["mean"], color="#111827", linewidth=0.8, linestyle=":"
        )
        axes.annotate(TITLES[name], (0.85, level), (0, 3), ("axes fraction", "data"), "offset points")
    title = f"Embeddings at {RATIO}x, on {points[0]['questions']} held-out SQuAD questions"
    axes.set(title=title, xlabel="Millions of tokens trained on", ylabel="F1", ylim=(0, None))


def tables() -> dict[str, str]:
    sets = harness.recorded("embeddings")["sets"]
    rows = [[title] for title in TITLES.values()]
    for row, name in zip(rows, TITLES, strict=True):
        for own in sets.values():
            row += [
                f"{own['conditions'][name]['f1']['mean']:.1f}",
                "" if name == "memory" else interval(own["leads"][name], 1),
            ]
    header = [cell for title, own in sets.items() for cell in (f"{title} ({own['questions']:,})", "Memory's lead")]
    shares = [
        f"{interval(own['conditions']['memory']['share_of_full_text'], 0)} on {title}" for title, own in sets.items()
    ]
    note = prose(f"F1 at {RATIO}x, with paired 95% intervals. In per cent of the text's, it is {' and '.join(shares)}.")
    return {"embeddings": f"{table(['The decoder reads', *header], rows)}\n\n{note}"}


def main() -> None:
    parser = harness.options(__doc__, "embeddings", harness.XQUAD)
    parser.set_defaults(model=pic_compressor.EMBEDDINGS_CHECKPOINT)
    parser.add_argument("--name", default="XQuAD", help="what the docs call the set")
    parser.add_argument("--run", type=Path, help="the folder that the recipe wrote; --data is then its training data")
    parser.add_argument("--steps", type=int, nargs="+", default=[0, 100, 300, 600, 950])
    options = parser.parse_args()
    if not options.run:
        model, passages = PicCompressorModel.from_pretrained(options.model), load_passages(options.data, "validation")
        return harness.keep(options.json, "sets", options.name, measure(model, passages, list(TITLES)))
    for step in options.steps:
        harness.keep(options.json, "curve", str(step), point(options.run, step, options.data))


if __name__ == "__main__":
    main()
