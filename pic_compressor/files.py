"""Reads the text files that users bring."""

import io
import os
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes

MAX_FILE_BYTES = 50_000_000
ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]


def decode(stream: BinaryIO, name: str, limit: int = MAX_FILE_BYTES) -> str:
    """The text in `stream`, without a byte-order mark, and with `\\n` for every line ending."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{name} is larger than the limit of {limit // 10**6:,} MB.")
    match = from_bytes(data, cp_isolation=ENCODINGS).best()
    if match is None or "\0" in (text := str(match)):
        raise ValueError(f"{name} is not text in UTF-8, UTF-16, Windows-1252 or GB18030.")
    if not text.strip():
        raise ValueError(f"{name} is empty.")
    return io.StringIO(text, newline=None).read()


def read_text(path: str | os.PathLike[str]) -> str:
    with Path(path).open("rb") as file:
        return decode(file, str(path))
