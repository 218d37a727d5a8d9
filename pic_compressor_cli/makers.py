"""Finds the model that a command's store or memory was made with."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

import pic_compressor
from pic_compressor.store.database import FILE_NAME, read_settings

from .options import ModelOptions


def made_with(options: ModelOptions, default: str = "kv") -> str:
    """A name for `--model`. Where it is not the right one, opening the store or memory says so."""
    named = [getattr(options, field, None) for field in ("store", "document")]
    found = (_maker(Path(name)) for name in (*named, *getattr(options, "files", ())) if name)
    decoder, carrier = next(filter(None, found), ("", "kv"))
    if carrier == "embeddings":
        return carrier
    for name, folder in pic_compressor.CHECKPOINTS.items():
        if json.loads(Path(folder, "config.json").read_bytes())["base_model"] == decoder:
            return name
    return decoder if "/" in decoder else default  # of a folder, only the last name was kept


def _maker(path: Path) -> tuple[str, str] | None:
    """The decoder's name and the carrier. What is damaged is named later, when it is opened."""
    with suppress(OSError, SafetensorError, sqlite3.Error, KeyError, TypeError, ValueError):
        if (path / FILE_NAME).is_file():
            with closing(sqlite3.connect(path / FILE_NAME)) as connection:
                settings = read_settings(connection)
            return settings["decoder"], settings["carrier"]
        if path.is_file():
            with safe_open(path, "pt") as file:
                return file.metadata()["decoder"], "embeddings" if len(
                    file.get_slice("slots").get_shape()
                ) == 2 else "kv"
    return None
