"""Puts a checkpoint's files into a folder, and tells those of an earlier checkpoint from the user's own.

`run.json` lists, under `files`, the checksums of what was written beside it. A file that it does not list, as in an
adapter's folder, is judged by what it holds.
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..configuration_pic import PicCompressorConfig
from .card import CARD_NAME, RECORD_NAME, TEMPLATE_NAME
from .saving import check_replaceable, draft_folder, put_in_place

KIND = "a PIC checkpoint's unedited file"
MAX_JSON_BYTES = 10_000_000
CARD_TITLE = "# PIC compressor for "
CARD_SECTIONS = ["Use", "Training", "Results", "Limits"]
CARD_ENDINGS = ("it can reveal its text.", "cannot read `kv` memories.")
TRAINER_CARD = b"<!-- This model card has been generated automatically"  # its reader is told to remove this
SAVE_SECONDS = 10  # a card that is this much newer than its record was edited


def save_files(folder: str | os.PathLike[str], write: Callable[[Path], Any]) -> None:
    """`write` fills a draft. Its files move into `folder` only if they would replace nothing but earlier output."""
    folder = Path(folder)
    with draft_folder(folder) as draft:
        write(draft)
        check_files(draft, folder)
        if record := read_json(draft / RECORD_NAME):
            # Until every file has moved, the record vouches for the old and the new, so a kill can be saved over.
            old, new = _listed(folder), record["files"]
            both = {name: old.get(name, []) + sums + _checksums(folder / name) for name, sums in new.items()}
            write_record(draft, {**record, "files": old | both})
            put_in_place(draft / RECORD_NAME, folder / RECORD_NAME)
        # The weights come last: a folder that has them is whole.
        for file in sorted(draft.rglob("*"), key=lambda file: file.suffix == ".safetensors"):
            if file.is_file():
                (target := folder / file.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
                put_in_place(file, target)
        if record:
            write_record(draft, {**record, "files": old | new})
            put_in_place(draft / RECORD_NAME, folder / RECORD_NAME)


def check_files(draft: Path, folder: Path) -> None:
    """Raise if a file of `draft` would replace something in `folder` that is not earlier output."""
    for file in sorted(filter(Path.is_file, draft.rglob("*"))):
        check_replaceable(folder / file.relative_to(draft), KIND, partial(_is_earlier, file))


def check_names(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        check_replaceable(folder / name, KIND, _is_own)


def is_checkpoint(folder: Path) -> bool:
    return read_json(folder / CONFIG_NAME).get("model_type") == PicCompressorConfig.model_type


def is_record(file: Path) -> bool:
    return bool(re.fullmatch("[0-9a-f]{8}", str(read_json(file).get("weights"))))


def _is_earlier(new: Path, old: Path) -> bool:
    if file_checksum(new) == file_checksum(old):
        return True
    if old.name.startswith("adapter_"):  # an adapter replaces one for the same checkpoint
        ours, theirs = (read_json(file.with_name(ADAPTER_CONFIG_NAME)) for file in (new, old))
        return bool(theirs) and ours.get("base_model_name_or_path") == theirs.get("base_model_name_or_path")
    return _is_own(old)


def _is_own(file: Path) -> bool:
    if file.name == RECORD_NAME:
        return is_record(file)
    if file.suffix not in (".md", ".py") and is_checkpoint(file.parent):
        return True  # weights, config and tokenizer are the model, which other tools may have saved too
    if file.name == CARD_NAME and is_checkpoint(file.parent) and TRAINER_CARD in file.read_bytes():
        return True
    if listed := _listed(file.parent).get(file.name):
        return file_checksum(file) in listed
    if file.suffix == ".py":
        return file.name in _code_names(file.parent)
    if file.name == CARD_NAME:
        return _is_plain_card(file)
    return file.name == TEMPLATE_NAME and CARD_TITLE.encode() in file.read_bytes()


def _code_names(folder: Path) -> set[str]:
    entry = folder / "modeling_pic.py"
    try:
        return {entry.name, *(Path(file).name for file in get_relative_import_files(entry))}
    except (OSError, ValueError):
        return set()


def _is_plain_card(card: Path) -> bool:
    text, record = card.read_text("utf-8", "replace"), card.with_name(RECORD_NAME)
    return (
        is_record(record)
        and card.stat().st_mtime < record.stat().st_mtime + SAVE_SECONDS
        and f"---\n\n{CARD_TITLE}" in text
        and re.findall("^## (.*)", text, re.MULTILINE) == CARD_SECTIONS
        and text.rstrip().endswith(CARD_ENDINGS)
    )


def _listed(folder: Path) -> dict[str, list[str]]:
    return read_json(folder / RECORD_NAME).get("files", {}) if is_record(folder / RECORD_NAME) else {}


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
