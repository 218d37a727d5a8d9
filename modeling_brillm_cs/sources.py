"""Documents from a Hub dataset, a folder, or a text, JSON, CSV or Parquet file."""

import glob
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
from datasets import Dataset, load_dataset
from datasets.exceptions import DatasetGenerationError

FORMATS = {
    ".txt": "text", ".md": "text", ".rst": "text",
    ".jsonl": "json", ".ndjson": "json", ".json": "json",
    ".csv": "csv", ".tsv": "csv", ".parquet": "parquet",
}  # fmt: skip


def is_hub_id(source: str) -> bool:
    return not (Path(source).exists() or source.startswith(("/", ".", "~")) or _format(Path(source)))


def read_documents(source: str, column: str = "text", split: str = "train") -> list[str]:
    """One document for each row, or for each text file. A Hub id may end with `:configuration`.

    Blank documents and exact repeats are dropped, since a repeat could land on both sides of a held-out split.
    """
    path = Path(source)
    if is_hub_id(source):
        name, _, configuration = source.partition(":")
        texts: Iterable[str] = _column(load_dataset(name, configuration or None, split=split), column, source)
    elif path.is_dir():
        texts = (text for file in _files(path) for text in _read(file, column))
    elif path.exists():
        texts = _read(path, column)
    else:
        raise FileNotFoundError(f"{source} does not exist.")
    documents = list(dict.fromkeys(filter(None, (text.replace("\r\n", "\n").strip() for text in texts))))
    if not documents:
        raise ValueError(f"The corpus is empty: {source} has no text.")
    return documents


def _format(file: Path) -> str | None:
    return FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def _files(folder: Path) -> list[Path]:
    """Every file of a known format, but for hidden ones, and a README that describes the others."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and _format(file) and not any(part[0] == "." for part in file.relative_to(folder).parts)
    ]
    if any(_format(file) != "text" for file in files):
        return [file for file in files if file.stem.lower() != "readme"]
    return files


def _open(file: Path) -> Any:
    return fsspec.open(str(file), "rt", compression="infer", encoding="utf-8-sig", expand=False)


def _read(file: Path, column: str) -> Iterator[str]:
    kind = _format(file) or "text"
    try:
        if kind != "parquet":
            with _open(file) as stream:
                start = stream.read() if kind == "text" else next((line for line in stream if line.strip()), "")
            if "\0" in start:
                raise ValueError(f"{file} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
            if kind == "text" or not start:
                yield start
                return
        with tempfile.TemporaryDirectory() as cache:
            options: dict[str, Any] = {"cache_dir": cache, "keep_in_memory": True}
            if kind == "csv":
                # Cells stay as typed: "007" is not a number, and "NA" is not missing.
                separator = max(",\t;", key=start.count)
                as_typed = dict.fromkeys(range(start.count(separator) + 1), str)
                options |= {
                    "sep": separator,
                    "converters": as_typed,
                    "keep_default_na": False,
                    "skipinitialspace": True,
                }
            yield from _column(_table(file, kind, options), column, str(file))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def _table(file: Path, kind: str, options: dict[str, Any]) -> Dataset:
    try:
        table = getattr(Dataset, f"from_{kind}")(glob.escape(str(file)), **options)
    except (DatasetGenerationError, ValueError, TypeError, StopIteration) as error:
        if kind == "json":
            _name_bad_json(file)
        raise ValueError(f"{file} cannot be read as {kind}: {error.__cause__ or error}") from error
    if "__index_level_0__" in table.column_names:
        raise ValueError(f"{file}: row 1 has more cells than the header. Quote text that holds {options['sep']!r}.")
    return table


def _name_bad_json(file: Path) -> None:
    with _open(file) as stream:
        for number, text in enumerate([stream.read()] if ".json" in file.suffixes else stream):
            try:
                json.loads(text.strip() or "{}")
            except json.JSONDecodeError as error:
                raise ValueError(f"{file}, line {number + error.lineno}, is not valid JSON: {error.msg}.") from error


def _column(table: Dataset, column: str, name: str) -> Iterator[str]:
    if column not in table.column_names and {"data", "paragraphs"} & set(table.column_names):
        yield from _squad_contexts(table.to_list(), name)
        return
    if column not in table.column_names:
        raise ValueError(f"{name} has no column {column!r}, only {table.column_names}. Choose one with --text_column.")
    for number, row in enumerate(table.select_columns([column]), 1):
        if not isinstance(row[column], str):
            found = "nothing" if row[column] is None else f"a value of type {type(row[column]).__name__}"
            raise ValueError(f"{name}, row {number}, has {found} in column {column!r}, where text should be.")
        yield row[column]


def _squad_contexts(rows: list[Any], name: str) -> list[str]:
    try:
        articles = [article for row in rows for article in row.get("data", [row])]
        return ["\n\n".join(paragraph["context"] for paragraph in article["paragraphs"]) for article in articles]
    except (KeyError, TypeError) as error:
        raise ValueError(f"{name} has neither the text column nor SQuAD's data/paragraphs/context nesting.") from error
