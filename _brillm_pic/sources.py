"""Reads the rows or texts of training data, from a Hub dataset, a folder or a file."""

import gzip
import logging
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

from . import tables
from .tables import Row
from .terminal import shown
from .text import EmptyFile, check_bytes, to_text
from .walking import walk

TEXT_SUFFIXES = (".txt", ".md", ".rst")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
MAX_DATA_BYTES = 2_000_000_000  # of one file, unpacked
NAMED_SKIPS = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DocumentReader:
    """What a package makes of the files that are no tables. `read` takes a file's unpacked bytes and its path."""

    suffixes: Collection[str]  # of the formatted documents that it knows
    read: Callable[[bytes, Path], str]


def read_texts(source: str, split: str, column: str, documents: DocumentReader) -> list[str]:
    """Each distinct text of `source` that is not blank, in order: one for each row, and for each other file."""
    texts = (cell_text(row[column], place, column) for place, row in read_rows(source, split, [column], documents))
    if not (distinct := [text for text in dict.fromkeys(texts) if text]):
        raise ValueError(f"{shown(source)} holds no text.")
    return distinct


def read_rows(
    source: str, split: str, columns: Sequence[str], documents: DocumentReader | None = None
) -> Iterator[tuple[str, Row]]:
    """Each row's `columns`, after the words that name it in an error. With `documents`, any other file is one row."""
    path = Path(source).expanduser()
    if not str(source):
        raise ValueError("The name of the data is empty.")
    if is_hub_id(source, documents):
        yield from _wanted_columns(shown(source), _hub_rows(source, split), columns)
    elif path.is_dir():
        yield from _folder_rows(path, columns, documents)
    elif path.exists():
        yield from _wanted_columns(shown(path), file_rows(path, columns, documents), columns)
    else:
        raise FileNotFoundError(f"There is no file or folder {shown(source)}.")


def is_hub_id(source: str, documents: DocumentReader | None = None) -> bool:
    path = Path(source)
    is_file_name = suffix_of(path) in (*TEXT_SUFFIXES, *TABLE_SUFFIXES, *(documents.suffixes if documents else ()))
    return not (path.exists() or path.is_absolute() or os.fspath(source).startswith((".", "~")) or is_file_name)


def suffix_of(path: Path) -> str:
    """In lower case, and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def cell_text(value: object, place: str, column: str) -> str:
    if type(value) in (int, float, Decimal, date, datetime):  # Parquet and Hub datasets have typed columns
        return str(value).removesuffix(" 00:00:00").removesuffix(".0")
    if not isinstance(value, str):
        raise ValueError(f"{place}: {column!r} is {'missing' if value is None else 'not text'}.")
    try:
        value.encode()
    except UnicodeError:
        raise ValueError(f"{place}: {column!r} holds half of a character (a lone surrogate).") from None
    return value.replace("\r\n", "\n").strip()


def _hub_rows(source: str, split: str) -> Iterable[Row]:
    try:
        from datasets import load_dataset
    except ImportError as error:
        hint = "A Hub dataset needs the train extra: pip install 'brillm-pic[train]'."
        raise ValueError(f"There is no file or folder {shown(source)}. {hint}") from error
    name, _, configuration = source.partition(":")
    return load_dataset(name, configuration or None, split=split)


def _folder_rows(folder: Path, columns: Sequence[str], documents: DocumentReader | None) -> Iterator[tuple[str, Row]]:
    document_suffixes = documents.suffixes if documents else ()
    for file in _data_files(folder, documents):
        try:
            yield from _wanted_columns(shown(file), file_rows(file, columns, documents), columns)
        except ValueError as error:
            if not isinstance(error, EmptyFile) and suffix_of(file) not in document_suffixes:
                raise
            logger.warning("Skipped: %s", error)  # a scan or a locked PDF is no reason to stop


def _data_files(folder: Path, documents: DocumentReader | None) -> list[Path]:
    """What is left out is logged."""
    listing = walk(folder)
    if listing.problems:
        raise ValueError(shown(listing.problems[0]))
    suffixes = (*TABLE_SUFFIXES, *TEXT_SUFFIXES, *documents.suffixes) if documents else TABLE_SUFFIXES
    has_tables = any(suffix_of(file) in TABLE_SUFFIXES for file in listing.files)
    skipped = dict(listing.skipped)
    for file in listing.files:
        if suffix_of(file) not in suffixes:
            skipped[file] = "not a text, document or table" if documents else "not a table"
        elif has_tables and file.stem.lower() == "readme":
            skipped[file] = "it describes the tables"
    if skipped:
        named = [f"{shown(file.relative_to(folder))} ({reason})" for file, reason in skipped.items()]
        more = f", and {len(named) - NAMED_SKIPS:,} more" if len(named) > NAMED_SKIPS else ""
        logger.warning("Skipped in %s: %s%s.", shown(folder), ", ".join(named[:NAMED_SKIPS]), more)
    return [file for file in listing.files if file not in skipped]


def file_rows(file: Path, columns: Sequence[str], documents: DocumentReader | None = None) -> Iterable[Row]:
    name, suffix = shown(file), suffix_of(file)
    if suffix == ".parquet":
        return tables.parquet_rows(file, name)
    if suffix in JSON_SUFFIXES:
        return tables.json_rows(to_text(_unpacked(file), name), name)
    if suffix in TABLE_SUFFIXES:
        return tables.delimited_rows(to_text(_unpacked(file), name), name, columns, "\t" if suffix == ".tsv" else ",")
    if documents is None:
        missing = ", ".join(f"no column {column!r}" for column in columns)
        raise ValueError(f"{name} is no table ({', '.join(TABLE_SUFFIXES)}), so it has {missing}.")
    return [{columns[0]: documents.read(_unpacked(file), file)}]


def _unpacked(file: Path) -> bytes:
    name, data = shown(file), bytearray()
    check_bytes(file.stat().st_size, MAX_DATA_BYTES, name)
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            while len(data) <= MAX_DATA_BYTES and (chunk := stream.read(2**24)):
                data += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is damaged, or is not gzipped: {error}") from error
    check_bytes(len(data), MAX_DATA_BYTES, name)
    return bytes(data)


def _wanted_columns(name: str, rows: Iterable[Row], columns: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Blank rows are passed over. The first of the others must have every column."""
    is_first = True
    for number, row in enumerate(_unnested(rows, columns), start=1):
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values()):
            continue
        found = {column: tables.find_column(row, column) for column in columns}
        if is_first and (missing := [column for column in columns if found[column] is None]):
            raise ValueError(f"{name} has no column {missing[0]!r}. Its columns are {', '.join(map(repr, row))}.")
        is_first = False
        yield f"{name}, row {number}", {column: row.get(key or column) for column, key in found.items()}


def _unnested(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
    """Where a row lacks a column, the rows within it: SQuAD's levels, or `questions` as [question, answer] pairs."""
    for row in rows:
        level = next((key for key in ("data", "paragraphs", "qas") if _is_list_of(row.get(key), dict)), None)
        pairs = row["questions"] if _is_list_of(row.get("questions"), list) else None
        if all(column in row for column in columns):
            yield row
        elif level == "paragraphs" and list(columns) == ["text"] and all("context" in part for part in row[level]):
            yield {"text": "\n\n".join(str(part["context"]) for part in row[level])}  # an article is one text
        elif level:
            outer = {key: value for key, value in row.items() if key != level}
            yield from _unnested((outer | inner for inner in row[level]), columns)
        elif pairs is not None:
            yield from (row | dict(zip(("question", "answers"), pair, strict=False)) for pair in pairs)
        else:
            yield row


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
