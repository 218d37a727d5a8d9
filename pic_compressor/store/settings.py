"""A store's settings: what it is bound to, and what may change when it is opened."""

import math
from pathlib import Path
from typing import Any

from ..model.inputs.segments import check_ratio
from ..model.memory.memory import same_decoder
from ..model.modeling_pic import PicCompressorModel
from .database import Database, TemporaryDatabase, read_settings
from .encoders import EMBEDDERS
from .migration import migrate

Settings = dict[str, Any]

REMEDY = "Rebuild it from its texts with rebuild=True, or `index --rebuild`."


def check_options(ratio: float | None, bits: int | None, budget: float | None, embedder: str | None) -> None:
    if ratio is not None:
        check_ratio(ratio)
    if bits not in (None, 8, 16):
        raise ValueError(f"bits must be 8 or 16, not {bits!r}.")
    if budget is not None and not budget >= 0:
        raise ValueError(f"budget is a number of bytes, and cannot be {budget}.")
    if embedder not in (None, "none", *EMBEDDERS):
        raise ValueError(f"embedder must be {', '.join(EMBEDDERS)} or none, not {embedder!r}.")


def maker_of(model: PicCompressorModel) -> Settings:
    """What a store or a saved chat records of its model. Only the decoder's fingerprint and the carrier bind it."""
    return {
        "decoder": model.decoder_name,
        "fingerprint": model.fingerprint,
        "carrier": model.config.carrier,
        "compressor": model.compressor_name,
        "compressor_digest": model.compressor_digest,
    }


def budget_settings(budget: float) -> Settings:
    return {"budget": None if budget == math.inf else int(budget), "cache": None}


def open_database(path: Path | None, initial: Settings, required: Settings | None) -> tuple[Database, Settings]:
    """A store's file in today's format, and its settings. A new store gets `initial`; any must have `required`."""
    database = TemporaryDatabase(initial) if path is None else Database(path, initial)
    if required:
        with database.reading() as connection:
            _check(path, read_settings(connection), required)
    migrate(database, initial["embedder"])
    with database.reading() as connection:
        return database, read_settings(connection)


def _check(path: Path | None, stored: Settings, required: Settings) -> None:
    if not same_decoder(stored["fingerprint"], required["fingerprint"]):
        raise ValueError(
            f"{path} was made for the decoder {stored['decoder']}, and {required['decoder']} differs in "
            f"weights, adapters, tokenizer or rotary settings. {REMEDY}"
        )
    for name in ("carrier", "ratio", "bits"):
        if required.get(name, stored[name]) != stored[name]:
            raise ValueError(f"{path} has {name} {stored[name]}, not {required[name]}. {REMEDY}")
