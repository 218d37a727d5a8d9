"""The ways in which a decoder is given a text, by name, and the results that are kept for each of them.

A name is `full_text`, `no_context`, or a method with its ratio, such as `memory-4`.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.calibration.fitting import CALIBRATED_SETTINGS
from pic_compressor.data import Passage
from pic_compressor.evaluation.conditions import truncate
from pic_compressor.model.hub.card import current_record
from pic_compressor.model.inputs.segments import count_slots
from pic_compressor.model.writers.batch import SegmentBatch
from pic_compressor_cli.inputs import load_checkpoint

from . import harness
from .llmlingua import LlmLingua

Read = Callable[[list[str]], list[Any]]  # texts -> what the decoder is given of each

CONTROLS = {"full_text": "Text", "no_context": "Nothing"}
METHODS = {
    "memory": "Memory",
    "even": "Even memory",
    "words": "The memory's words as text",
    "llmlingua": "LLMLingua-2",
    "truncation": "Truncated",
}
CHUNK = 4  # documents that are read together


def title(name: str) -> str:
    method, _, ratio = name.partition("-")
    return CONTROLS.get(name) or f"{METHODS[method]}, {ratio}x"


def is_memory(name: str) -> bool:
    return name.startswith(("memory", "even"))


def chosen_words(model: PicCompressorModel, text: str, ratio: float) -> str:
    """The tokens that a memory's slots start from, with nothing of what the compressor writes."""
    tokens = model.layout.tokenize(text)
    batch = SegmentBatch(model.compressor.segments(tokens, count_slots(len(tokens.ids), ratio, None)), model.device)
    return model.layout.text(batch.ids[batch.anchors].tolist())


def make_read(model: PicCompressorModel, name: str) -> Read:
    if name in CONTROLS:
        return harness.CONTROLS[name]
    method, _, number = name.partition("-")
    ratio = float(number)
    if is_memory(name):
        return lambda texts: model.compress(texts, ratio, even=method == "even")
    if method == "llmlingua":
        peer = LlmLingua(model.layout.ids, ratio)
        return lambda texts: list(map(peer, texts))
    shorten = {"words": chosen_words, "truncation": truncate}[method]
    return lambda texts: [shorten(model, text, ratio) for text in texts]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weight_bits", type=int)
    parser.add_argument("--no_adapter", action="store_true", help="read through the frozen decoder, as peers do")
    parser.add_argument("--no_value_fit", action="store_true", help="for even memories")
    parser.add_argument("--title", help="what the tables call the checkpoint")


def load(options: argparse.Namespace) -> tuple[PicCompressorModel, str]:
    """The model, and its title in the tables."""
    frozen = {"answer_rank": 0, "answer_opening": CALIBRATED_SETTINGS["answer_opening"]} if options.no_adapter else {}
    model = load_checkpoint(options.model, weight_bits=options.weight_bits, **frozen)
    if options.no_value_fit:
        model.config.fit_values = False
    remarks = {
        "embeddings": model.config.carrier == "embeddings",
        "no adapter": options.no_adapter,
        "calibrated": all(stage["objective"] == "calibration" for stage in model.record["stages"]),
        "no value fit": options.no_value_fit,
    }
    words = [harness.short_name(model).removeprefix("SmolLM2-"), *filter(remarks.get, remarks)]
    return model, options.title or ", ".join(words)


def remembered(
    model: PicCompressorModel,
    task: str,
    name: str,
    passages: Sequence[Passage],
    respond: Callable[[Sequence[Passage], list[Any]], Sequence[Sequence[str]]],
) -> list[list[str]]:
    """What `respond` gives for each question in the read `name`. It is kept on disk, so a stopped run goes on."""
    setting = [task, name, current_record(model)["weights"], model.config.decline_threshold, harness.precision(model)]
    if name.startswith("even"):
        setting.append(model.config.fit_values)
    file = cached_assets_path("brillm-pic") / f"{'-'.join(map(str, setting))}.json"
    known: dict[str, dict[str, str]] = harness.load(file)  # by text, then by question
    new = [p for p in passages if any(question.text not in known.get(p.text, ()) for question in p.questions)]
    read = make_read(model, name)
    for at in tqdm(range(0, len(new), CHUNK), desc=title(name)):
        chunk = new[at : at + CHUNK]
        for passage, given in zip(chunk, respond(chunk, read([passage.text for passage in chunk])), strict=True):
            known.setdefault(passage.text, {}).update(zip([q.text for q in passage.questions], given, strict=True))
        harness.save(file, known, quiet=True)
    return [[known[passage.text][question.text] for question in passage.questions] for passage in passages]


def current(file: Path, checkpoint: str, row: str) -> dict[str, Any]:
    """The row's scores by read, less those that other weights gave."""
    conditions = harness.load(file).get(checkpoint, {}).get(row, {}).get("conditions", {})
    return {name: scores for name, scores in conditions.items() if harness.is_current(scores)}
