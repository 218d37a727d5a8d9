"""Reads the rows of JSON, CSV, TSV and Parquet files. Every value stays as it was written: 007 and 1.10 are text."""

import ast
import contextlib
import csv
import io
import json
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

Row = dict[str, Any]

SEPARATORS = ",;\t|"
TITLE_ROWS = 20  # at most so many rows stand above the header
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
BLANK = re.compile(r"[\s\ufeff]*")


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """The name that is `wanted`, or else one that differs only in case or in the spaces around it."""
    names = list(names)
    alike = (name for name in names if name.strip().casefold() == wanted.strip().casefold())
    return wanted if wanted in names else next(alike, None)


def json_rows(text: str, name: str) -> Iterator[Row]:
    """Objects one after another, as in JSON Lines, or in a list."""
    position = 0
    while (position := BLANK.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = JSON.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{name}, line {_line(text, position)} starts what is not JSON: {error}.") from error
        rows = value if isinstance(value, list) else [value]
        if not all(isinstance(row, dict) for row in rows):
            raise ValueError(f"{name}, line {_line(text, position)} is not a JSON object or a list of them.")
        yield from rows
        position = end


def parquet_rows(file: Path, name: str) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"Reading {name} needs the train extra: pip install 'brillm-pic[train]'.") from error
    try:
        with file.open("rb") as stream:
            for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(1000):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise ValueError(f"{name} could not be read as Parquet: {error}") from error


def delimited_rows(text: str, name: str, columns: Sequence[str], usual_separator: str) -> Iterator[Row]:
    """The rows under the header that has `columns`, or any two. The separator is the one that splits that header."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = re.findall(r".*\n|.+", text)
    declared = re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)  # Excel's
    skipped, separator = _find_header(lines, declared[1] if declared else usual_separator + SEPARATORS, columns)
    skipped = max(skipped, bool(declared))
    records = (_tab_records if separator == "\t" else _records)(lines[skipped:], separator, name, skipped)
    _, header = next(records, (0, []))
    header = [cell.strip() for cell in header]
    if repeated := [
        column for column in columns or header if column and header.count(find_column(header, column) or column) > 1
    ]:
        raise ValueError(f"{name} has two columns named {repeated[0]!r}.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{name}, line {line} has more cells than the header. Quote text that holds {separator!r}."
            )
        yield dict.fromkeys(header) | dict(zip(header, cells, strict=False))


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _find_header(lines: list[str], separators: str, columns: Sequence[str]) -> tuple[int, str]:
    """How many lines stand above the header, and its separator. Failing that, the first line is the header."""
    filled = [(number, line) for number, line in enumerate(islice(lines, TITLE_ROWS)) if line.strip()] or [(0, "")]
    found = []
    for separator in separators:
        widest = 0
        for number, line in filled:
            cells = [cell for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if cell]
            # Titles are narrower than a header. Under a row as wide as itself, a row is data, whatever it says.
            has_columns = all(find_column(cells, column) for column in columns) if columns else len(cells) > 1
            if widest < max(len(cells), 2) and has_columns:
                found.append((number, len(cells), separator))
            widest = max(widest, len(cells))
    if not found:
        number, line = filled[0]
        return number, max(separators, key=line.count)
    number, _, separator = min(found, key=lambda header: (header[0], -header[1]))  # the first, split most finely
    return number, separator


def _records(lines: list[str], separator: str, name: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each record's cells, with the number of the line that it starts on."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'{name}, line {line} has a quote that is not closed, or not doubled ("") in a cell.'
        ) from error


def _tab_records(lines: list[str], separator: str, name: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets and pandas quote a TSV's cells as in CSV. Other programs write each row on one line, as it is."""
    plain = [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines, skipped + 1) if line.strip()]
    try:
        quoted = list(_records(lines, separator, name, skipped))
    except ValueError:
        return iter(plain)
    # Two stray quotes can pass for one cell of many lines. Then each of those lines has all the header's tabs.
    widths = {len(cells) for _, cells in plain}
    return iter(plain if len(quoted) < len(lines) and len(widths) == 1 and widths != {1} else quoted)


def structure_in(cell: Any) -> Any:
    """The list or dictionary that pandas wrote into a cell as Python, JSON or NumPy spells it; or else the cell."""
    if not isinstance(cell, str) or not re.match(r"""\s*(\[\s*\]|\[\s*\{|[\[{]\s*["'])""", cell):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return JSON.decode(cell)
    try:
        words: list[str] = []
        for token in tokenize.generate_tokens(io.StringIO(cell.strip()).readline):
            # NumPy puts no commas between the items of a list, and Python would join such strings into one.
            if words and words[-1][-1] in "'\"}" and token.string[:1] in ("'", '"', "{"):
                words.append(",")
            words += [token.string] if token.string.strip() else []
        return _literal(ast.parse(" ".join(words), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, IndexError, RecursionError, tokenize.TokenError):
        return cell


def _literal(node: Any) -> Any:
    if isinstance(node, ast.Call):  # array([...], dtype=object)
        return _literal(node.args[0])
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        return {_literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True)}
    return ast.literal_eval(node)
