"""Puts a checkpoint's files into a folder, and tells those of an earlier checkpoint from the user's.

`run.json` lists, under `files`, the checksums of what was written with it. A card or code is replaced only while it
has its checksum. Weights, config and tokenizer are the model, which other tools may have saved too.
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..configuration_pic import PicCompressorConfig
from .card import CARD_NAME, RECORD_NAME
from .saving import check_replaceable, draft_folder, put_in_place

KIND = "a PIC checkpoint's unedited file"
MAX_JSON_BYTES = 10_000_000
TRAINER_CARD = b"<!-- This model card has been generated automatically"  # its reader is told to remove this
TRAINER_ARGUMENTS = "training_args.bin"

Checksums = dict[str, list[str]]  # by a file's path in the checkpoint


def save_files(folder: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """`write` fills a draft. Its files move into `folder` only if they would replace nothing but earlier output."""
    folder = Path(folder)
    with draft_folder(folder) as draft:
        write(draft)
        check_files(draft, folder)
        names = file_names(draft)
        if RECORD_NAME in names:
            _move_with_record(draft, folder)
        else:
            _move(names, draft, folder)
    if any(name.endswith(".safetensors") for name in names):
        _ignore_trainer_arguments(folder)


def _move_with_record(draft: Path, folder: Path) -> None:
    def put_record(files: Checksums) -> None:
        write_record(draft, {**record, "files": files})
        put_in_place(draft / RECORD_NAME, folder / RECORD_NAME)

    record = read_json(draft / RECORD_NAME)
    earlier, written = listed_files(folder / RECORD_NAME), record["files"]
    # Until every file has moved, the record vouches for the old and the new, so a kill can be saved over.
    either = {name: [*earlier.get(name, []), *written[name], *_checksums(folder / name)] for name in written}
    put_record(earlier | either)
    _move(written, draft, folder)
    if SAFE_WEIGHTS_NAME in written:  # a whole checkpoint, and not its card alone
        _remove(earlier.keys() - written.keys(), folder)
        put_record(written)
    else:
        put_record(earlier | written)


def _move(names: Iterable[str], draft: Path, folder: Path) -> None:
    """The weights come last: a folder that has them is whole."""
    for name in sorted(names, key=lambda name: (name.endswith(".safetensors"), name == SAFE_WEIGHTS_NAME)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        put_in_place(draft / name, folder / name)


def _remove(names: Iterable[str], folder: Path) -> None:
    """Take away what only the earlier checkpoint had, such as its code or its adapter. Edited code stays."""
    for name in names:
        file = folder / name
        if file.parent.resolve().is_relative_to(folder.resolve()) and file.is_file() and _is_ours(folder, name):
            file.unlink()
            with suppress(OSError):  # it holds other files
                file.parent.rmdir()


def _ignore_trainer_arguments(folder: Path) -> None:
    """The stock `Trainer` puts a pickle with local paths beside the model, and uploads what `.gitignore` lets through.

    During a run it saves the model in `checkpoint-N`, and uploads the folder above.
    """
    uploaded = folder.parent if re.fullmatch(r"checkpoint-\d+", folder.name) else folder
    rules = uploaded / ".gitignore"
    text = rules.read_bytes() if rules.exists() else b""
    if TRAINER_ARGUMENTS.encode() not in text:
        with rules.open("a") as file:
            file.write(f"\n{TRAINER_ARGUMENTS}\n" if text else f"{TRAINER_ARGUMENTS}\n")


def check_files(draft: Path, folder: Path) -> None:
    """Raise if a file of `draft` would replace something in `folder` that is not earlier output."""
    for name in file_names(draft):
        if (folder / name).is_file() and file_checksum(draft / name) == file_checksum(folder / name):
            continue
        if name.startswith("adapter_"):  # a user's adapter replaces one for the same checkpoint
            check_replaceable(folder / name, KIND, lambda _: _adapted_model(draft) == _adapted_model(folder) != {})
        else:
            check_names(folder, [name])


def check_names(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        check_replaceable(folder / name, KIND, lambda file: _is_ours(folder, file.relative_to(folder).as_posix()))


def _adapted_model(folder: Path) -> dict[str, Any]:
    config = read_json(folder / ADAPTER_CONFIG_NAME)
    return {key: value for key, value in config.items() if key == "base_model_name_or_path"}


def _is_ours(folder: Path, name: str) -> bool:
    file = folder / name
    if name == RECORD_NAME:
        return is_record(file)
    checksums = listed_files(folder / RECORD_NAME).get(name, [])
    if file_checksum(file) in checksums:
        return True
    if not is_checkpoint(folder):
        return False
    if file.suffix in (".md", ".py"):
        return name == CARD_NAME and TRAINER_CARD in file.read_bytes()
    return bool(checksums) or file.parent == folder


def is_checkpoint(folder: Path) -> bool:
    return read_json(folder / CONFIG_NAME).get("model_type") == PicCompressorConfig.model_type


def is_record(file: Path) -> bool:
    return bool(re.fullmatch("[0-9a-f]{8}", str(read_json(file).get("weights"))))


def listed_files(record: Path) -> Checksums:
    return read_json(record).get("files", {}) if is_record(record) else {}


def file_names(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _checksums(file: Path) -> list[str]:
    return [file_checksum(file)] if file.is_file() else []


def file_checksum(file: Path) -> str:
    """Blind to line endings, which Git may convert."""
    data = file.read_bytes().replace(b"\r\n", b"\n")
    return f"{zlib.crc32(data):08x}"


def write_record(folder: Path, record: dict[str, Any]) -> None:
    (folder / RECORD_NAME).write_text(json.dumps(record, indent=1) + "\n")


def read_json(file: Path) -> dict[str, Any]:
    """The object in a small JSON file, or an empty one if the file is missing or holds anything else."""
    try:
        value = json.loads(file.read_bytes()) if file.stat().st_size <= MAX_JSON_BYTES else None
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
