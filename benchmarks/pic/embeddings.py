"""The embeddings checkpoint: answers beside their controls, its speed, its learning curve, and the trainer's speed.

For the last two, --data is the recipe's training data.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from matplotlib.axes import Axes
from transformers import TrainingArguments

import pic_compressor
from pic_compressor import PicCompressorModel, training
from pic_compressor.data import Passage, hold_out_passages, load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.conditions import describe_setting, truncate
from pic_compressor.evaluation.report import summarize
from pic_compressor.files import read_text
from pic_compressor.model.hub.card_tables import interval
from pic_compressor.model.inputs.segments import count_slots
from pic_compressor.model.writers.batch import SegmentBatch

from . import contenders, harness, speed
from .pages import prose, table

RECIPE = Path(__file__).parents[2] / "recipes" / "pic-smollm2-135m-embeddings.yaml"
RATIO, CURVE_QUESTIONS, COUNTED_EXAMPLES = 4, 400, 1000
SPEED_TOKENS, TIMED_STEPS = 2048, 4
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
    rows = stream(model, trained, recipe)
    each = sum(len(model.layout.ids(text)) for at in range(len(rows)) for text in rows[at]["context"]) / len(rows)
    examples = step * recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"]
    found = measure(model, sample_passages(held_out, CURVE_QUESTIONS), ["memory", "full_text", "truncation"])
    return {"tokens": round(examples * each, -3), **found}


@torch.no_grad()
def race(model: PicCompressorModel) -> dict[str, Any]:
    """Beside the plain decoder, after a first call of each."""
    for tokens in (128, SPEED_TOKENS):
        texts = [speed.excerpt(model, read_text(speed.DOCUMENT), tokens)]
        times = {"plain": contenders.plain(model, texts), "memory": contenders.pic(model, texts, RATIO)}
    return {"hardware": speed.hardware(model), "tokens": SPEED_TOKENS, **times}


def training_rate(checkpoint: str, data: str, dtype: str) -> dict[str, float]:
    """What `PicTrainer` logs for the recipe's batches, after as many steps again."""
    model, recipe = PicCompressorModel.from_pretrained(checkpoint, dtype=dtype), yaml.safe_load(RECIPE.read_bytes())
    batch = {name: recipe[name] for name in ("per_device_train_batch_size", "gradient_accumulation_steps")}
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": model.device.type == "cpu"}
        args = TrainingArguments(folder, max_steps=2 * TIMED_STEPS, logging_steps=TIMED_STEPS, **batch, **quiet)
        trainer = training.PicTrainer(model, args, train_dataset=stream(model, load_passages(data), recipe))
        trainer.train()
    rates = {name: trainer.state.log_history[1][name] for name in ("tokens_per_second", "share_of_limit")}
    return rates | {"threads": torch.get_num_threads()}


def stream(model: PicCompressorModel, passages: list[Passage], recipe: dict[str, Any]) -> training.ExampleStream:
    mix = training.Mix(recipe["ratios"], recipe["group_sizes"])
    return training.ExampleStream(model, passages, [], mix, recipe["shares"], COUNTED_EXAMPLES)


def curve(axes: Axes) -> None:
    points = sorted(harness.recorded("embeddings")["curve"].values(), key=lambda own: own["tokens"])
    tokens, f1 = [own["tokens"] / 1e6 for own in points], [own["conditions"]["memory"]["f1"] for own in points]
    means, lows, highs = ([own[name] for own in f1] for name in ("mean", "low", "high"))
    axes.plot(tokens, means, marker="o", color="#1d4ed8")
    axes.fill_between(tokens, lows, highs, color="#1d4ed8", alpha=0.12, linewidth=0)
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
    return {"embeddings": f"{table(['The decoder reads', *header], rows)}\n\n{note}", **speeds()}


def speeds() -> dict[str, str]:
    found = harness.recorded("embeddings")
    race, rates = found["speed"]["reading"], found["training"]
    plain, memory = race["plain"], race["memory"]
    reading = (
        f"At {race['tokens']:,} tokens on {race['hardware']['threads']} CPU threads, the first token comes "
        f"{plain['scratch'] / memory['scratch']:.1f} times as fast as from the plain decoder, compression included, "
        f"and {plain['scratch'] / min(memory['stored']):.1f} times from a stored memory. That takes "
        f"1/{plain['bytes'] / memory['bytes']:.0f} of a prefix cache's bytes, but the cache answers "
        f"{min(memory['stored']) / min(plain['stored']):.0f} times sooner, as slots must still be read."
    )
    each = [
        f"{own['tokens_per_second']:.0f} tokens a second in {dtype} ({own['share_of_limit']:.0%} of its limit)"
        for dtype, own in rates.items()
    ]
    trained = f"With {rates['float32']['threads']} CPU threads, the recipe trains on {', and '.join(each)}. "
    trained += "The limit is the best rate of one large matrix product; attention and adapters count as no work."
    return {"reading": prose(reading), "rates": prose(trained)}


def main() -> None:
    parser = harness.options(__doc__, "embeddings", harness.XQUAD)
    parser.set_defaults(model=pic_compressor.EMBEDDINGS_CHECKPOINT)
    parser.add_argument("--name", default="XQuAD", help="what the docs call the set")
    parser.add_argument("--part", choices=("answers", "speed", "curve", "training"), default="answers")
    parser.add_argument("--run", type=Path, default=Path(yaml.safe_load(RECIPE.read_bytes())["output_dir"]))
    parser.add_argument("--steps", type=int, nargs="+", default=[0, 200, 500, 950], help="of the run, for its curve")
    options = parser.parse_args()
    keep, load = partial(harness.keep, options.json), partial(PicCompressorModel.from_pretrained, options.model)
    if options.part == "answers":
        keep("sets", options.name, measure(load(), load_passages(options.data, "validation"), list(TITLES)))
    elif options.part == "speed":
        keep("speed", "reading", race(load()))
    elif options.part == "curve":
        for step in options.steps:
            keep("curve", str(step), point(options.run, step, options.data))
    else:
        for dtype in ("float32", "bfloat16"):
            keep("training", dtype, training_rate(options.model, options.data, dtype))


if __name__ == "__main__":
    main()
