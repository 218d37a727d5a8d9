"""Finds the tables in a text by its content alone. This file reads Markdown and delimited text."""

import re
from collections.abc import Iterator
from functools import lru_cache
from statistics import mode

from _brillm_pic.tables import SEPARATORS

from ..formats.grids import has_header, join_header, split_grid
from .records import json_tables, pair_tables
from .table import NOWHERE, Row, Table

MARKDOWN = re.compile(r"^.*\|.*\n(?=.*\|)[ :|]*+-[-: |]*+\r?$(?:\n.*\|.*)+", re.MULTILINE)
RULE = re.compile(r"[ :|]*+-[-: |]*+")
HEADING = re.compile(r"^#{1,6} +(.*)", re.MULTILINE)
MAX_NAME = 120  # characters; a first line with a longer cell is no header
MAX_TITLE = 200
MAX_LONE_LINES = 5  # after more lines than these without a separator, a table has ended


@lru_cache(maxsize=16)
def find_tables(text: str) -> tuple[Table, ...]:
    """The tables of `text`, in order: Markdown, CSV and its kin, JSON records, and `KEY=value` lines.

    Example:
        >>> find_tables("Prices\\n\\nProduct;Price\\nLamp;34\\nDesk;215")[0].columns
        ['Product', 'Price']
    """
    if tables := json_tables(text):
        return tuple(sorted(tables, key=lambda table: table.start))
    delimited = [table for separator in SEPARATORS if separator in text for table in _delimited(text, separator)]
    delimited.sort(key=lambda table: (table.end - table.start, len(table.columns)), reverse=True)
    taken = bytearray(len(text))
    for table in (*_markdown(text), *pair_tables(text), *delimited):
        if taken.find(1, table.start, table.end) < 0:
            taken[table.start : table.end] = b"\1" * (table.end - table.start)
            tables.append(table)
    return tuple(sorted(tables, key=lambda table: table.start))


def _markdown(text: str) -> Iterator[Table]:
    heading, last_end = "", 0
    for block in MARKDOWN.finditer(text) if "|" in text else ():
        before, rows, start = text[last_end : block.start()], [], block.start()
        heading = ["", heading, *HEADING.findall(before)][-1]
        for number, line in enumerate(block[0].split("\n")):
            cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
            if number != 1:
                rows.append(Row(start, start + len(line.rstrip()), [_unmarked(cell) for cell in cells]))
            start += len(line) + 1
        caption = before.rstrip().rpartition("\n")[2]
        yield from _tables(rows, f"{heading} {caption[-MAX_TITLE:]}")
        last_end = block.end()


def _unmarked(cell: str) -> str:
    cell = cell.strip().replace("\\|", "|")
    marked = re.fullmatch(r"(\*\*|`)([^*`]+)\1|\[([^][]+)\]\(\S+\)", cell) if cell.startswith(("*", "`", "[")) else None
    return marked[2] or marked[3] if marked else cell


def _delimited(text: str, separator: str) -> Iterator[Table]:
    rows: list[Row] = []
    lone = 0
    for row in _records(text, separator):
        lone = lone + 1 if len(row.cells) == 1 else 0
        rows.append(row)
        if lone > MAX_LONE_LINES or row.end >= len(text):
            if any(len(row.cells) > 1 for row in rows):
                yield from (table for table in _tables(rows) if _is_regular(table, text, separator))
            rows, lone = [], 0


def _records(text: str, separator: str) -> Iterator[Row]:
    """Unlike `csv.reader`, this gives offsets, and a stray quote in the prose around a table swallows nothing."""
    mark = re.escape(separator)
    field = re.compile(rf' *"((?:[^"]|"")*+)" *\r?(?={mark}|\n|\Z)|[^{mark}\n]*')
    start = 0
    while start <= len(text):
        end = text.find("\n", start)
        end = len(text) if end < 0 else end
        line = text[start:end]
        cells = line.split(separator)
        if '"' in line:
            cells, end = [], start - 1
            while (not cells or text.startswith(separator, end)) and (cell := field.match(text, end + 1)):
                cells.append(cell[0] if cell[1] is None else cell[1].replace('""', '"'))
                end = cell.end()
        if line.startswith(("# ", "sep=", "```")):
            cells = [line] if line.startswith("#") else [""]
        yield Row(start, end, [cell.strip() for cell in cells])
        start = end + 1


def _is_regular(table: Table, text: str, separator: str) -> bool:
    """Whether these lines are a table, and not prose or code that happens to hold the separator."""
    widths = [len(row.cells) for row in table.rows]
    if mode(widths) == 1 or not all(map(_is_name, table.columns)):
        return False
    first_line = text[table.start : table.rows[0].end].partition("\n")[0]
    is_most = 2 * (table.end - table.start) > len(text)
    is_spaced = separator != "\t" and separator + " " in re.sub('"[^"]*"', "", first_line)  # as in a sentence
    if is_most and not is_spaced:
        return sum(1 < width <= len(table.columns) for width in widths) > 0.6 * len(widths)
    is_even = widths.count(len(table.columns)) > 0.8 * len(widths) and len(widths) > 1
    has_names = all(0 < len(name.split()) < 6 for name in table.columns[1:]) and first_line[0] != " "
    return is_even and has_names and (not is_spaced or (is_most and text[table.end - 1] not in ".!?"))


def _is_name(cell: str) -> bool:
    """A piece of a line of code, cut at its commas, is none."""
    is_closed = all(cell.count(opening) == cell.count(closing) for opening, closing in ("()", "[]", "{}"))
    return len(cell) <= MAX_NAME and is_closed and not re.search(r"[=`]|^'", cell)


def _tables(lines: list[Row], title: str = "") -> Iterator[Table]:
    for part in split_grid([line.cells for line in lines]):
        if len(part.rows) < 2:
            continue
        first, *rows = (lines[number] for number in part.rows)
        words = " ".join([title, *(cell for number in part.titles[-3:] for cell in lines[number].cells)]).strip()
        if names := join_header([row.cells for row in (first, *rows[:2])]):
            first = Row(first.start, rows.pop(0).end, names)
        if not has_header(first.cells, rows[0].cells):
            yield Table([""] * len(first.cells), [first, *rows], NOWHERE, words)
        elif rows := [row for row in rows if row.cells != first.cells and not RULE.fullmatch("|".join(row.cells))]:
            yield Table(first.cells, rows, (first.start, first.end), words)
