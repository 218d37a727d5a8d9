"""Reads the files that users bring: text in any common encoding, and PDF, Word and HTML."""

import io
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes

from .model.layout import Layout

MAX_FILE_BYTES = 50_000_000
MAX_DOCUMENT_BYTES = 200_000_000  # of PDF and Word, which hold pictures too
CONVERTERS = {".pdf": "PdfConverter", ".docx": "DocxConverter", ".html": "HtmlConverter", ".htm": "HtmlConverter"}
ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]

logger = logging.getLogger(__name__)


class EmptyFile(ValueError):
    """A file that holds no text."""


@dataclass
class Document:
    """A file's text, and what its reader should know of it, such as "pages 2 to 4 hold no text"."""

    text: str
    notes: list[str] = field(default_factory=list)


def decode(stream: BinaryIO, name: str, limit: int = MAX_FILE_BYTES) -> str:
    """The text in `stream`, without a byte-order mark, and with `\\n` for every line ending."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{name} is larger than the limit of {limit // 10**6:,} MB.")
    match = from_bytes(data, cp_isolation=ENCODINGS).best()
    if match is None or "\0" in (text := str(match)):
        raise ValueError(f"{name} is not text in UTF-8, UTF-16, Windows-1252 or GB18030.")
    if not text.strip():
        raise EmptyFile(f"{name} is empty.")
    return io.StringIO(text, newline=None).read()


def read_text(path: str | os.PathLike[str]) -> str:
    with Path(path).open("rb") as file:
        return decode(file, str(path))


def check_size(path: Path) -> None:
    limit = MAX_DOCUMENT_BYTES if path.suffix.lower() in (".pdf", ".docx") else MAX_FILE_BYTES
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit // 10**6:,} MB.")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file.")


def load_document(path: str | os.PathLike[str]) -> Document:
    """A file's text and notes. PDF, Word (.docx) and HTML are known by their suffix, and come as Markdown."""
    path = Path(path)
    return Document(Layout.check_text(_convert(path) if path.suffix.lower() in CONVERTERS else read_text(path), path))


def read_document(path: str | os.PathLike[str]) -> str:
    """The text that `load_document` gives. Its notes are logged as warnings."""
    document = load_document(path)
    for note in document.notes:
        logger.warning("%r: %s.", str(path), note)
    return document.text


def _convert(path: Path) -> str:
    check_size(path)
    try:
        from markitdown import StreamInfo, converters
    except ImportError as error:
        raise ValueError(f"Reading {path} needs the documents extra: pip install '.[documents]'.") from error
    kind = CONVERTERS[path.suffix.lower()]
    data = read_text(path).encode() if kind == "HtmlConverter" else path.read_bytes()
    if not data:
        raise EmptyFile(f"{path} is empty.")
    try:
        text = getattr(converters, kind)().convert(io.BytesIO(data), StreamInfo(charset="utf-8")).markdown
    except Exception as error:  # each format's parser has errors of its own
        raise ValueError(f"{path} is damaged or locked, or is no {path.suffix} file: {error!r}") from error
    if not text.strip():
        raise EmptyFile(f"{path} holds no text. If it is a scan, put it through OCR first.")
    return text
