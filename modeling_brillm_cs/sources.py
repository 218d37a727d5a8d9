"""Documents from a Hub dataset, a folder, or a text, JSON, CSV or Parquet file."""

import csv
import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet

from .folders import walk

FORMATS = {
    ".txt": "text", ".md": "text", ".rst": "text",
    ".jsonl": "json", ".ndjson": "json", ".json": "json",
    ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet",
}  # fmt: skip
MARKUP = (".html", ".htm", ".xhtml", ".mht", ".mhtml", ".eml", ".mbox", ".rtf", ".pdf", ".docx", ".pptx", ".epub")
MAX_FILE_BYTES = 2_000_000_000  # unpacked
TITLE_ROWS = 20  # at most so many rows stand above a table's header
NAMED_SKIPS = 10
JSON = json.JSONDecoder(strict=False)
NOT_BLANK = re.compile(r"[^\s\ufeff]")

Row = dict[str, Any]

logger = logging.getLogger(__name__)


def is_hub_id(source: str) -> bool:
    path = Path(source)
    return not (path.exists() or source.startswith(("/", ".", "~")) or _suffix(path) in (*FORMATS, *MARKUP))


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
    texts = (text.replace("\r\n", "\n").strip() for text in _texts(source, column, split))
    documents = list(dict.fromkeys(filter(None, texts)))
    if not documents:
        raise ValueError(f"The corpus is empty: {_shown(source)} has no text.")
    return documents


def _texts(source: str, column: str, split: str) -> Iterable[str]:
    path = Path(source).expanduser()
    if is_hub_id(source):
        from datasets import load_dataset

        name, _, configuration = source.partition(":")
        return _column(load_dataset(name, configuration or None, split=split), column, _shown(source))
    if not source or not path.exists():
        raise FileNotFoundError(f"{source!r} does not exist.")
    return (text for file in (_files(path) if path.is_dir() else [path]) for text in _read(file, column))


def _shown(name: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _files(folder: Path) -> list[Path]:
    """The folder's texts and tables. What is left out is logged."""
    files, skipped = walk(folder)
    has_tables = any(FORMATS.get(_suffix(file), "text") != "text" for file in files)
    skipped |= {file: "it describes the tables" for file in files if has_tables and file.stem.lower() == "readme"}
    skipped |= {file: "not a text or table" for file in files if _suffix(file) not in FORMATS}
    if skipped:
        named = [f"{_shown(file.relative_to(folder))} ({reason})" for file, reason in skipped.items()]
        more = f", and {len(named) - NAMED_SKIPS:,} more" if len(named) > NAMED_SKIPS else ""
        logger.warning("Skipped in %s: %s%s.", _shown(folder), ", ".join(named[:NAMED_SKIPS]), more)
    return [file for file in files if file not in skipped]


def _read(file: Path, column: str) -> Iterable[str]:
    name, kind = _shown(file), FORMATS.get(_suffix(file), "text")
    if _suffix(file) in MARKUP:
        raise ValueError(f"{name} is a formatted document, and only texts and tables are read. Save it as plain text.")
    if kind == "parquet":
        return _column(_parquet_rows(file, name), column, name)
    text = _decode(_contents(file, name), name).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if kind == "text" or not NOT_BLANK.search(text):
        return [text]
    rows = _json_rows(text, name) if kind == "json" else _csv_rows(text, name, column, "\t" if kind == "tsv" else ",")
    return _column(rows, column, name)


def _contents(file: Path, name: str) -> bytes:
    data, size = bytearray(), file.stat().st_size
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            while max(size, len(data)) <= MAX_FILE_BYTES and (chunk := stream.read(2**24)):
                data += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is damaged, or is not gzipped: {error}") from error
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_FILE_BYTES // 10**6:,} MB.")
    return bytes(data)


def _decode(data: bytes, name: str) -> str:
    """Valid UTF-8 is UTF-8, and chardet names any other encoding."""
    if b"\0" not in data and b"\x1b$B" not in data:  # UTF-16 and ISO-2022-JP can pass for UTF-8
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            # One stray byte would make chardet choose another encoding, and garble all the rest.
            text = data.decode(errors="replace")
            if len(text) - len(text.encode("ascii", "ignore")) >= 5 * text.count("\ufffd"):
                line = data.count(b"\n", 0, error.start) + 1
                raise ValueError(f"{name} is UTF-8, but line {line:,} holds bytes that are not.") from error
    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, max_bytes=len(data))
    if not found["encoding"] or "\0" in (text := data.decode(found["encoding"], "replace")):
        raise ValueError(f"{name} is not text: it is a binary file, or holds NUL bytes.")
    return text


def _parquet_rows(file: Path, name: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(1000):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise ValueError(f"{name} cannot be read as Parquet: {error}") from error


def _json_rows(text: str, name: str) -> Iterator[Row]:
    """Objects one after another, as in JSON Lines, or in a list."""
    position = 0
    while start := NOT_BLANK.search(text, position):
        try:
            value, position = JSON.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start.start()) + 1
            raise ValueError(f"{name}, line {line}, is not valid JSON: {error}.") from error
        yield from value if isinstance(value, list) else [value]


def _csv_rows(text: str, name: str, column: str, separator: str) -> Iterator[Row]:
    """The rows under the first line that names `column`, with the separator that splits that line."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = re.findall(r".*\n|.+", text)
    declared = re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)  # Excel's
    separators = declared[1] if declared else separator + ",;\t|"
    choices = [(n, s) for n, line in enumerate(lines[:TITLE_ROWS]) for s in separators if line.strip()] or [(0, ",")]
    headers = {(n, s): next(csv.reader([lines[n]], delimiter=s, skipinitialspace=True)) for n, s in choices}
    widths = {choice: sum(map(bool, cells)) for choice, cells in headers.items()}
    # Titles are narrower than a header. Under a row as wide as itself, a row is data, whatever it says.
    tops = [(n, s) for n, s in choices if all(widths.get((m, s), 0) < max(widths[n, s], 2) for m in range(n))]
    top, separator = next((choice for choice in tops if _find(headers[choice], column)), choices[0])
    header, lines = headers[top, separator], lines[top + 1 :]

    # Spreadsheets quote a TSV's cells as in CSV. Other programs write each row on one line, quotes and all.
    plain = [line.rstrip("\n").split("\t") for line in lines if line.strip()] if separator == "\t" else []
    records: list[list[str]] = []
    try:
        records.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if not plain:
            raise ValueError(f"{name}: row {len(records) + 1} has a quote that is not closed or doubled.") from error
        records = plain
    if len(records) < len(lines) and len(header) > 1 and {len(cells) for cells in plain} == {len(header)}:
        records = plain  # two stray quotes passed for one cell of many lines
    for number, cells in enumerate(records, 1):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"{name}: row {number} has more cells than the header. Quote text with {separator!r}.")
        yield dict(zip(header, cells, strict=False))


def _find(names: Iterable[str], column: str) -> str | None:
    names = list(names)
    return column if column in names else next((n for n in names if n.strip().casefold() == column.casefold()), None)


def _column(rows: Iterable[Row], column: str, name: str) -> Iterator[str]:
    is_first = True
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{name}, row {number}, is not an object with the column {column!r}.")
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values()):
            continue
        key = _find(row, column)
        if key is None and {"data", "paragraphs"} & set(row):
            yield from _squad_contexts(row, name)
        elif key is None and is_first:
            raise ValueError(f"{name} has no column {column!r}, only {list(row)}. Choose one with --text_column.")
        elif isinstance(text := row.get(key or column), str):
            yield text
        else:
            found = "nothing" if text is None else f"a value of type {type(text).__name__}"
            raise ValueError(f"{name}, row {number}, has {found} in column {column!r}, where text should be.")
        is_first = False


def _squad_contexts(row: Row, name: str) -> list[str]:
    try:
        return ["\n\n".join(part["context"] for part in article["paragraphs"]) for article in row.get("data", [row])]
    except (KeyError, TypeError) as error:
        raise ValueError(f"{name} has neither the text column nor SQuAD's data/paragraphs/context nesting.") from error
