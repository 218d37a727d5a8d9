"""Images as memory: answers and captions beside their controls, and the first token beside a prefix cache."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sacrebleu import corpus_bleu
from tqdm.auto import tqdm

import pic_compressor
from pic_compressor import PicCompressorModel, training
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.decoder.branches import Tree
from pic_compressor.model.hub.card_tables import interval

from . import contenders, harness, pictures, reads
from .meters import now
from .pages import table
from .pictures import Sample
from .speed import hardware

RATIOS = (8, 32)
CAPTION, CAPTION_TOKENS, ANSWER_TOKENS = "Describe this image in one or two sentences.", 40, 16
DRAWN_EACH = 5
SETS = {"simple": "Photographs and drawn pictures", "detailed": "Scans and the cluttered photograph"}
READS = {
    "full_text": "The whole image",
    **{f"memory-{ratio}": reads.title(f"memory-{ratio}") for ratio in RATIOS},
    "shrunk": "Shrunk to one tile",
    "no_context": "No image",
}
TIMED = {
    "stock": "The whole image, through the stock decoder",
    "full_text": "The whole image, through our kernels",
    "memory": f"Memory, {RATIOS[0]}x",
}


def is_right(answer: str, answers: list[str]) -> bool:
    """Whether one of them stands in it as whole words, or as a whole number."""
    return any(re.search(rf"(?<![\w.]){re.escape(known)}(?!\w|\.\d)", answer, re.IGNORECASE) for known in answers)


def replies(model: PicCompressorModel, sample: Sample, context: Any) -> dict[str, Any]:
    layout = model.layout
    (answers,) = model.ask_many([list(sample.answers)], [context], ANSWER_TOKENS)
    request = Tree([], [layout.ids(CAPTION) + layout.turn_end])
    (caption,) = model.continue_trees([parts := layout.context(context)], [request], CAPTION_TOKENS)
    right = [100.0 * is_right(*pair) for pair in zip(answers, sample.answers.values(), strict=True)]
    return {"right": right, "caption": layout.text(caption).strip(), "positions": sum(map(len, parts[1:]))}


def read_picture(model: PicCompressorModel, sample: Sample, folder: Path) -> dict[str, Any]:
    vision: Any = model.layout.vision
    picture, shrunk = training.look_at(model, [sample.image, vision.picture(sample.image, is_split=False)], folder)
    contexts: dict[str, Any] = {"full_text": picture, "shrunk": shrunk, "no_context": None}
    contexts |= {f"memory-{ratio}": model.compress(picture, ratio) for ratio in RATIOS}
    return {name: replies(model, sample, context) for name, context in contexts.items()}


def quality(samples: Sequence[Sample], rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    conditions = summarize({name: {"f1": [row[name]["right"] for row in rows]} for name in READS})
    kinds, references = harness.grouped([sample.kind for sample in samples]), [r["full_text"]["caption"] for r in rows]
    for name, scores in conditions.items():
        scores["bleu"] = round(corpus_bleu([row[name]["caption"] for row in rows], [references]).score, 1)
        scores["positions"] = round(statistics.mean(row[name]["positions"] for row in rows))
        for kind, members in kinds.items():
            scores[kind] = round(statistics.mean(score for at in members for score in rows[at][name]["right"]), 1)
    sizes = {kind: [len(members), sum(len(samples[at].answers) for at in members)] for kind, members in kinds.items()}
    return {"kinds": sizes, "conditions": conditions}


@torch.no_grad()
def speed(model: PicCompressorModel, sample: Sample, folder: Path) -> dict[str, Any]:
    """From the vision tower's output, which every method needs once."""
    (picture,) = training.look_at(model, [sample.image], folder)
    contenders.stock(model, model.embed(model.layout.sink))  # every first call is paid
    contenders.through_reader(model, model.compress(contenders.QUESTION))
    ways = {"stock": contenders.stock(model, torch.cat([model.embed(model.layout.sink), picture.embeddings]))}
    ways["full_text"] = contenders.through_reader(model, picture)
    began, memory = now(), model.compress(picture, RATIOS[0])
    stored = {"prepare": now() - began, "bytes": memory.nbytes}
    ways["memory"] = contenders.through_reader(model, memory) | stored
    return {"hardware": hardware(model), "tokens": memory.num_tokens, "ways": ways}


def tables() -> dict[str, str]:
    recorded, rows = harness.recorded("images"), []
    for name, title in SETS.items():
        scores = [recorded[name]["conditions"][read] for read in READS]
        for kind, (count, questions) in recorded[name]["kinds"].items():
            rows.append([f"{kind} ({count}; {questions})", *(f"{score[kind]:.0f}" for score in scores)])
        rows.append([f"**{title}**", *(interval(score["f1"], 0) for score in scores)])
        rows.append(["Their captions, BLEU-4", *(f"{score['bleu']:.0f}" for score in scores)])
        rows.append(["Their mean positions", *(f"{score['positions']:,}" for score in scores)])
    ways = recorded["speed"]["ways"]
    timed = [[title, *contenders.cells(ways[way], ways["stock"])] for way, title in TIMED.items()]
    return {
        "images": table(["Pictures (how many; questions)", *READS.values()], rows),
        "image-speed": table(["The decoder reads", *contenders.HEADER], timed),
    }


def main() -> None:
    parser = harness.options(__doc__, "images", "unused")
    parser.set_defaults(model=pic_compressor.IMAGE_CHECKPOINT)
    parser.add_argument("--parts", nargs="+", choices=[*SETS, "speed"], default=[*SETS, "speed"])
    parser.add_argument("--scans", type=Path, required=True, help="the folder tests/resources of OCRmyPDF's source")
    parser.add_argument("--features", type=Path, default=Path("runs/features"), help="keeps the vision tower's output")
    options = parser.parse_args()
    model = PicCompressorModel.from_pretrained(options.model)
    sets = {"simple": pictures.real("Photographs") + pictures.drawn(DRAWN_EACH)}
    sets["detailed"] = pictures.real("Scans", options.scans) + pictures.real("A cluttered photograph")
    for part in options.parts:
        if part == "speed":
            result = speed(model, sets["detailed"][-1], options.features)
        else:
            result = quality(sets[part], [read_picture(model, sample, options.features) for sample in tqdm(sets[part])])
        harness.save(options.json, harness.load(options.json) | {part: harness.stamp(model) | result})


if __name__ == "__main__":
    main()
