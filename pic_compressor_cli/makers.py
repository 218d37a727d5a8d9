"""Finds the model that a command's store, memory or chat was made with.

Those files may have come from anyone, so a name in one only ever chooses among the shipped checkpoints.
"""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

import pic_compressor
from pic_compressor.store.database import FILE_NAME, read_settings
from pic_compressor.tasks.chat_file import read_state

from .options import ModelOptions

SHIPPED = {"kv": pic_compressor.DEFAULT_CHECKPOINT, "embeddings": pic_compressor.EMBEDDINGS_CHECKPOINT}
SHIPPED |= pic_compressor.CHECKPOINTS


class Maker(NamedTuple):
    """Files from before the compressor was recorded have no `digest`. A calibrated or unsaved one has no name."""

    decoder: str
    carrier: str
    compressor: str | None = None
    digest: str | None = None


def made_with(options: ModelOptions, default: str) -> str:
    """A shipped checkpoint's name. Raises `ValueError` if what is given was made with another."""
    named = [getattr(options, field, None) for field in ("store", "document", "history")]
    for name in filter(None, (*named, *getattr(options, "files", ()))):
        if maker := _maker(Path(name)):
            return shipped_name(maker, name)
    return default


def shipped_name(maker: Maker, file: str) -> str:
    for name, folder in SHIPPED.items():
        config = json.loads(Path(folder, "config.json").read_bytes())
        is_alike = (config["base_model"], config["carrier"]) == (maker.decoder, maker.carrier)
        if is_alike and (maker.digest is None or maker.compressor == Path(folder).name):
            return name
    if maker.digest is None and "/" not in maker.decoder:  # a folder's last name: it may be a copy of the first shipped
        return "embeddings" if maker.carrier == "embeddings" else "kv"
    compressor = f"the checkpoint {maker.compressor!r}" if maker.compressor else "a compressor that is not shipped"
    raise ValueError(f"{file} was made with {compressor}, on the decoder {maker.decoder!r}. Name it with --model.")


def _maker(path: Path) -> Maker | None:
    """What is damaged is named later, when it is opened."""
    with suppress(OSError, SafetensorError, sqlite3.Error, AttributeError, KeyError, TypeError, ValueError):
        if (path / FILE_NAME).is_file():
            with closing(sqlite3.connect(path / FILE_NAME)) as connection:
                return _recorded(read_settings(connection))
        if path.is_file():
            with safe_open(path, "pt") as file:
                if "slots" in file.keys():  # noqa: SIM118 (it is no mapping)
                    is_flat = len(file.get_slice("slots").get_shape()) == 2
                    return _recorded(file.metadata() | {"carrier": "embeddings" if is_flat else "kv"})
            return _chat_maker(read_state(path)[0])
    return None


def _chat_maker(state: dict) -> Maker | None:
    """A chat from before its model was recorded is bound only by its document, if that is a store or a memory."""
    if "decoder" in state:
        return _recorded(state)
    document = state["document"] if isinstance(state["document"], dict) else {}
    if "store" in document:
        return _maker(Path(document["store"])) if Path(document["store"]).is_dir() else None
    return Maker(document["facts"][1] if document else "", state["carrier"])


def _recorded(facts: dict) -> Maker:
    return Maker(str(facts["decoder"]), facts["carrier"], facts.get("compressor"), facts.get("compressor_digest"))
