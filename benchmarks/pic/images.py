"""Images as memory: answers and captions beside their controls, and with --speed the time to the first token."""

import random
import re
import statistics
from pathlib import Path
from typing import Any

import torch
from sacrebleu import corpus_bleu
from tqdm.auto import tqdm

import pic_compressor
from pic_compressor import Memory, PicCompressorModel, training
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.decoder.branches import Tree
from pic_compressor.model.hub.card_tables import interval

from . import harness, meters
from .pages import prose, table
from .pictures import Sample, samples

RATIOS = (8, 32)
CAPTION, CAPTION_TOKENS, ANSWER_TOKENS = "Describe this image in one or two sentences.", 40, 16
KINDS = ("Photographs", "Receipts", "Charts", "Pages")
TITLES = {"full_text": "The whole image", "shrunk": "Shrunk to one tile", "no_context": "No image"}


def contexts(model: PicCompressorModel, picture: Any, shrunk: Any, rng: random.Random) -> dict[str, Any]:
    """Pooled and random tokens are input embeddings, as many as the memory has slots."""
    found: dict[str, Any] = {"full_text": picture, "shrunk": shrunk, "no_context": None}
    tokens = picture.embeddings
    for ratio in RATIOS:
        memory = found[f"Memory, {ratio}x"] = model.compress(picture, ratio)
        blocks, patches = torch.from_numpy(picture.segment(len(memory)).blocks), torch.from_numpy(picture.is_patch)
        pooled = torch.stack([tokens[patches & (blocks == block)].mean(dim=0) for block in range(len(memory))])
        chosen = tokens[patches][sorted(rng.sample(range(int(patches.sum())), len(memory)))]
        for name, slots in (("Pooled", pooled), ("Random", chosen)):
            fields = memory.salience, memory.spans, memory.num_tokens, memory.decoder_name, memory.fingerprint
            found[f"{name} tokens, {ratio}x"] = Memory(slots, *fields)
    return found


def is_right(answer: str, answers: list[str]) -> bool:
    """Whether one of them stands in it as whole words, or as a whole number."""
    return any(re.search(rf"(?<![\w.]){re.escape(own)}(?!\w|\.\d)", answer, re.IGNORECASE) for own in answers)


def replies(model: PicCompressorModel, sample: Sample, context: Any) -> dict[str, Any]:
    layout = model.layout
    (answers,) = model.ask_many([list(sample.answers)], [context], ANSWER_TOKENS)
    request = Tree([], [layout.ids(CAPTION) + layout.turn_end])
    (caption,) = model.continue_trees([parts := layout.context(context)], [request], CAPTION_TOKENS)
    right = [100.0 * is_right(*pair) for pair in zip(answers, sample.answers.values(), strict=True)]
    return {"right": right, "caption": layout.text(caption).strip(), "positions": sum(map(len, parts[1:]))}


def quality(checkpoint: str, each: int, folder: Path) -> dict[str, Any]:
    """The vision tower runs in bfloat16, once for each picture, and the decoder in float32."""
    chosen, looker = samples(each), PicCompressorModel.from_pretrained(checkpoint, dtype="bfloat16")
    images, model = [sample.image for sample in chosen], PicCompressorModel.from_pretrained(checkpoint)
    for reader in (looker, model):
        vision: Any = reader.layout.vision
        seen = training.look_at(reader, images + [vision.picture(image, is_split=False) for image in images], folder)
    rows, rng = [], random.Random(0)
    for sample, picture, shrunk in zip(tqdm(chosen), seen, seen[len(chosen) :], strict=False):
        rows.append({name: replies(model, sample, own) for name, own in contexts(model, picture, shrunk, rng).items()})
    references = [[row["full_text"]["caption"] for row in rows]]
    conditions = summarize({name: {"f1": [row[name]["right"] for row in rows]} for name in rows[0]})
    for name, own in conditions.items():
        own["bleu"] = round(corpus_bleu([row[name]["caption"] for row in rows], references).score, 1)
        own["positions"] = round(statistics.mean(row[name]["positions"] for row in rows))
        for kind, members in harness.grouped([sample.kind for sample in chosen]).items():
            own[kind] = round(statistics.mean(score for at in members for score in rows[at][name]["right"]), 1)
    return {"pictures": len(chosen), "questions": sum(len(own.answers) for own in chosen), "conditions": conditions}


@torch.no_grad()
def speed(checkpoint: str, file: Path) -> dict[str, Any]:
    """Seconds to the first token. The peer is the plain model with its own processor."""
    model, image, question = PicCompressorModel.from_pretrained(checkpoint), samples(0)[3].image, "What drink is this?"
    vision: Any = model.layout.vision
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]

    def plain() -> None:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        vision.tower.generate(**vision.processor.apply_chat_template(messages, **options), max_new_tokens=1)

    def stored() -> None:
        memory = model.load_memory(file)
        model.generate(**model.prepare_inputs([{"role": "user", "content": [memory, question]}]), max_new_tokens=1)

    model.ask(question, model.compress(vision.picture(image, is_split=False)), 1)  # every first call is paid
    times = {"plain": meters.seconds(plain), "compress": meters.seconds(lambda: model.compress(image).save(file))}
    times["stored"] = statistics.median(map(meters.seconds, [stored] * 5))
    sizes = {"tokens": model.load_memory(file).num_tokens, "bytes": file.stat().st_size}
    return {name: round(own, 3) for name, own in times.items()} | sizes | {"threads": torch.get_num_threads()}


def tables() -> dict[str, str]:
    recorded = harness.recorded("images")
    found, times = recorded["quality"], recorded["speed"]
    rows = [
        [
            TITLES.get(name, name),
            f"{own['positions']:,}",
            *(f"{own[kind]:.0f}" for kind in KINDS),
            interval(own["f1"], 0),
            interval(own["share_of_full_text"], 0),
            f"{own['bleu']:.1f}",
        ]
        for name, own in sorted(found["conditions"].items(), key=lambda item: -item[1]["positions"])
    ]
    header = ["The decoder reads", "Positions", *KINDS, "Right, %", "% of the whole's", "BLEU-4"]
    sizes = f"{found['questions']} questions on {found['pictures']} pictures, with 95% intervals."
    timed = (
        f"On a photograph of {times['tokens']:,} tokens, in float32 on {times['threads']} CPU threads, the first token "
        f"from a memory file at 8x comes **{times['plain'] / times['stored']:.0f} times sooner** than the plain "
        f"model's from the picture ({times['stored']:.2f} s against {times['plain']:.1f} s). Compressing it takes "
        f"{times['compress'] / times['plain']:.2f} times as long as that one plain reading, and the file has "
        f"{times['bytes'] / 1e6:.1f} MB."
    )
    return {"images": f"{table(header, rows)}\n\n{sizes}", "image-speed": prose(timed)}


def headline() -> dict[str, str]:
    found, times = (harness.recorded("images")[part] for part in ("quality", "speed"))
    near, far, shrunk = (found["conditions"][name]["f1"]["mean"] for name in ("Memory, 8x", "Memory, 32x", "shrunk"))
    text = (
        f"From an image's memory SmolVLM answers {near:.0f}% of {found['questions']} questions at 8x and {far:.0f}% at "
        f"32x; from the image {found['conditions']['full_text']['f1']['mean']:.0f}%, and from it shrunk to one tile "
        f"{shrunk:.0f}%. Stored, the first token comes {times['plain'] / times['stored']:.0f} times sooner."
    )
    return {"images": prose(text)}


def main() -> None:
    parser = harness.options(__doc__, "images", "drawn")
    parser.set_defaults(model=pic_compressor.IMAGE_CHECKPOINT)
    parser.add_argument("--each", type=int, default=5, help="receipts, charts and pages")
    parser.add_argument("--features", type=Path, default=Path("runs/features"), help="keeps the vision tower's output")
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if options.speed:
        result = {"speed": speed(options.model, options.features / "timed.memory")}
    else:
        result = {"quality": quality(options.model, options.each, options.features)}
    harness.save(options.json, harness.load(options.json) | result)


if __name__ == "__main__":
    main()
