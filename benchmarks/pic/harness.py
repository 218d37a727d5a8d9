"""What PIC's benchmarks share: their options, scoring, and the files that the docs are made from."""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from tqdm.auto import tqdm

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage
from pic_compressor.evaluation import default_cache
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS, AnswerCache, answer_scores
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card import weights_checksum
from pic_compressor_cli.inputs import checkpoint_path, load_checkpoint

DOCS = Path(__file__).parents[2] / "docs"
RESULTS = DOCS / "results"
SHIPPED = Path(pic_compressor.DEFAULT_CHECKPOINT).resolve().parent
XQUAD = "google/xquad:xquad.en"
CHUNK = 48
CONTROLS: dict[str, Any] = {"full_text": list, "no_context": lambda texts: [None] * len(texts)}


def options(about: str | None, name: str, data: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
    parser.add_argument("--data", default=data, required=data is None, help="a file or a Hub dataset id")
    parser.add_argument("--json", type=Path, default=results_file(name))
    return parser


def add_weight_bits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weight_bits", type=int, choices=(8,))


def load_model(options: argparse.Namespace) -> PicCompressorModel:
    """`--model` as the command line takes it: a checkpoint, a shipped one's name, or a decoder to calibrate."""
    return load_checkpoint(options.model, weight_bits=options.weight_bits)


def short_name(model: PicCompressorModel) -> str:
    return model.decoder_name.split("/")[-1].removesuffix("-Instruct")


def precision(model: PicCompressorModel) -> str:
    return f"{model.reader.weight_bits} bits" if model.reader.weight_bits else str(model.dtype).removeprefix("torch.")


def stamp(*measured: PicCompressorModel | str) -> dict[str, dict[str, str]]:
    """What a result holds to say which shipped weights gave it: those of the compressor and the answer adapter.

    Give models, or names as `--model` takes them. One that is not shipped, such as a calibrated decoder, adds nothing.
    """
    names = [model if isinstance(model, str) else model.name_or_path for model in measured]
    folders = [Path(checkpoint_path(name)).resolve() for name in names]
    return {"checkpoints": {folder.name: digest(folder) for folder in folders if folder.parent == SHIPPED}}


def digest(folder: Path) -> str:
    files = folder.rglob("*.safetensors")
    return weights_checksum({name: tensor for file in files for name, tensor in load_file(file).items()})


def is_current(result: dict[str, Any]) -> bool:
    """Whether a result has a stamp, and the checkpoints in it still have those weights."""
    stamped = result.get("checkpoints")
    return stamped is not None and all(digest(SHIPPED / name) == then for name, then in stamped.items())


def results_file(name: str, folder: Path = RESULTS) -> Path:
    return folder / f"pic-{name}.json"


def save(path: Path, result: dict[str, Any], quiet: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    if not quiet:
        print(f"Wrote {path}", flush=True)


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def recorded(name: str) -> dict[str, Any]:
    return load(results_file(name))


def keep(path: Path, group: str, name: str, value: Any) -> None:
    """Add one finished measurement to a file, so that a benchmark which is stopped goes on from there."""
    result = load(path)
    result.setdefault(group, {})[name] = value
    save(path, result)


def sizes(passages: Sequence[Passage]) -> dict[str, int]:
    return {"documents": len(passages), "questions": sum(len(passage.questions) for passage in passages)}


def answer(model: PicCompressorModel, passages: Sequence[Passage], read: Any) -> list[list[str]]:
    """Every question's answer, from the contexts that `read` makes of a few texts at a time."""
    cache, answers = AnswerCache(model, default_cache(), MAX_NEW_TOKENS), []
    for at in tqdm(range(0, len(passages), CHUNK), delay=3, leave=False):
        chunk = passages[at : at + CHUNK]
        answers += cache.ask([[q.text for q in p.questions] for p in chunk], read([p.text for p in chunk]))
    return answers


def scored(passages: Sequence[Passage], answers: dict[str, list[list[str]]]) -> dict[str, Any]:
    """Each condition's F1 with its interval and, where one is named `full_text`, as a share of that."""
    return summarize({name: answer_scores(passages, given) for name, given in answers.items()})


def differences(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> list[list[float]]:
    """Score by score within each document, so that their interval is paired."""
    return [[a - b for a, b in zip(*pair, strict=True)] for pair in zip(first, second, strict=True)]


def grouped(keys: Sequence[Any]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups
