"""Reads the files that users bring: text in any common encoding, PDF, Office documents, web pages, books and mail."""

import importlib
import logging
import os
import re
from pathlib import Path
from typing import BinaryIO

from _brillm_pic.text import to_text

from .formats.document import OLE, Document, EmptyFile, Refusal, check_bytes, check_characters, shown

__all__ = ["Document", "EmptyFile", "load_document", "read_document"]

MAX_FILE_BYTES = 50_000_000
MAX_DOCUMENT_BYTES = 200_000_000  # of the formats that hold pictures too
READERS = {  # each is a module of `formats`
    ".pdf": "pdf",
    **dict.fromkeys([".docx", ".docm", ".pptx", ".xlsx", ".xlsm", ".epub", ".rtf"], "office"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "pages"),
    **dict.fromkeys([".eml", ".mbox", ".mht", ".mhtml"], "mail"),
}
PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html)", re.IGNORECASE)
START_BYTES = 1024

logger = logging.getLogger(__name__)


def load_document(path: str | os.PathLike[str]) -> Document:
    """Read a text, PDF, Word, PowerPoint, Excel, EPUB, RTF, HTML or mail file.

    Args:
        path: The file. All but text need the `documents` extra.

    Returns:
        Its `text`, `notes` on what could not be read, and `place(offset)`: a character's line, page or slide.

    Raises:
        EmptyFile: It holds no text.
        ValueError: It is damaged, locked, too large or of another format. The message says which.

    Example:
        >>> load_document("lease.pdf").notes
        ['pages 2 to 4 hold no text']
    """
    path = Path(path)
    with path.open("rb") as file:
        return load_stream(file, shown(path), path.suffix.lower())


def read_document(path: str | os.PathLike[str]) -> str:
    """The text that `load_document` gives for `path`. Its notes are logged as warnings.

    Example:
        >>> memory = model.compress(read_document("lease.pdf"))
    """
    return noted_text(load_document(path), path)


def load_stream(stream: BinaryIO, name: str, suffix: str = "") -> Document:
    """As `load_document`, for an open file or a pipe. `name` stands for it in errors."""
    start = stream.read(START_BYTES)
    reader = choose_reader(start, suffix)
    limit = _limit(reader)
    data = start + stream.read(limit)
    check_bytes(len(data), limit, name)
    if not data.strip():
        raise EmptyFile(f"{name} is empty.")
    document = _convert(reader, data, name) if reader else Document(to_text(data, name), unit="line")
    if not document.text.strip():
        raise EmptyFile(f"{name} holds no text. If it holds pictures of text, put them through OCR first.")
    check_characters(len(document.text), name)
    return document


def noted_text(document: Document, name: object) -> str:
    for note in document.notes:
        logger.warning("%s: %s.", shown(name), note)
    return document.text


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file as it is written, whatever its suffix."""
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    check_bytes(len(data), MAX_FILE_BYTES, shown(path))
    return to_text(data, shown(path))


def check_size(path: Path) -> None:
    """Refuse, before it is read, a file that `load_document` would refuse for its size, or would wait on."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError(f"{shown(path)} is not a regular file.")
    with path.open("rb") as file:
        check_bytes(size, _limit(choose_reader(file.read(START_BYTES), path.suffix.lower())), shown(path))


def choose_reader(start: bytes, suffix: str) -> str | None:
    """The reader for a file that starts so, or None for text. A signature counts for more than the suffix."""
    if start.startswith(b"%PDF-"):
        return "pdf"
    if start.startswith(OLE) and suffix == ".msg":
        return "mail"
    if start.startswith((b"PK\x03\x04", b"{\\rtf", OLE)):
        return "office"
    if PAGE_START.match(start) and suffix in ("", ".doc", ".xls"):  # what web applications export under those names
        return "pages"
    return READERS.get(suffix)


def _limit(reader: str | None) -> int:
    return MAX_FILE_BYTES if reader in (None, "pages") else MAX_DOCUMENT_BYTES


def _convert(reader: str, data: bytes, name: str) -> Document:
    try:
        module = importlib.import_module(f".formats.{reader}", __package__)
    except ImportError as error:
        raise ValueError(f"Reading {name} needs the documents extra: pip install 'brillm-pic[documents]'.") from error
    try:
        return module.read(data, name)
    except Refusal:
        raise
    except Exception as error:  # each parser has errors of its own
        raise Refusal(f"{name} is damaged: {shown(error)}") from error
