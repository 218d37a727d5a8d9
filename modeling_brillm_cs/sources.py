"""Documents from a Hub dataset, a folder, or a text, JSON, CSV or Parquet file."""

from pathlib import Path

from _brillm_pic.sources import DocumentReader, read_texts, suffix_of
from _brillm_pic.terminal import shown
from _brillm_pic.text import to_text

FORMATTED = (".html", ".htm", ".xhtml", ".mht", ".mhtml", ".eml", ".mbox", ".rtf", ".pdf", ".docx", ".pptx", ".epub")


def _plain_text(data: bytes, file: Path) -> str:
    if suffix_of(file) in FORMATTED:
        raise ValueError(f"{shown(file)} is a formatted document, and only texts and tables are read. Save it as text.")
    return to_text(data, shown(file))


PLAIN_TEXT = DocumentReader(FORMATTED, _plain_text)


def read_documents(source: str, column: str = "text", split: str = "train") -> list[str]:
    """One document for each row, or for each text file.

    Blank documents and exact repeats are dropped, since a repeat could land on both sides of a held-out split.

    Args:
        source: A Hub dataset (`ID` or `ID:CONFIG`), a file, or a folder.
        column: The column that holds the text.
        split: Of a Hub dataset.

    Example:
        >>> documents = read_documents("articles.jsonl", column="body")
    """
    return read_texts(source, split, column, PLAIN_TEXT)
