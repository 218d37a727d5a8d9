"""A document's shape: its headings, pages and tables, read from the Markdown in which every reader spells them."""

import csv
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath

from .terms import count_terms

Span = tuple[int, int]

NOWHERE = (0, 0)
MAX_HEADER = 2000  # characters; a longer first line is data
FENCE_OR_HEADING = re.compile(r"^(?:(?P<fence>```|~~~).*|#{1,6} +(?P<title>\S.{0,200}))$", re.MULTILINE)
TABLE = re.compile(r"^(?P<header>\|.*)\n\|[ :|]*-[-: |]*\r?$(?:\n\|.*)*", re.MULTILINE)
# Where `#` starts a comment, or is printed on a page.
UNHEADED = re.compile(
    r"\.(pdf|pyi?|sh|bash|zsh|ps1|rb|pl|r|jl|tf|mk|cmake|ya?ml|toml|ini|cfg|conf|properties)", re.IGNORECASE
)
SEPARATORS = ",;\t|"
TITLE_LINES = 20  # at most so many stand above a CSV file's header


class Outline:
    """`pages` are the characters at which pages start. The suffix of `name` tells code and CSV from prose."""

    def __init__(self, name: str, text: str, pages: Sequence[int] = ()) -> None:
        self.text, self.pages, suffix = text, pages, PurePath(name).suffix.lower()
        is_table = suffix in (".csv", ".tsv")
        self._headings = [] if is_table or UNHEADED.fullmatch(suffix) else list(_headings(text))
        found = [(table.span("header"), table.end()) for table in TABLE.finditer(text)]
        tables = [(_csv_header(text), len(text))] if is_table else found
        self._tables = [(header, end) for header, end in tables if header[1] - header[0] <= MAX_HEADER]

    def sections(self, start: int, end: int) -> list[Span]:
        """That stretch, cut where a page or a heading starts. No piece is blank, or headings alone."""
        inner = sorted(edge for edge in {*self.pages, *(line for line, _ in self._headings)} if start < edge < end)
        edges = [start, *(edge for last, edge in pairwise([start, *inner]) if _has_body(self.text[last:edge]))]
        if len(edges) > 1 and not self.text[edges[-1] : end].strip():
            edges.pop()
        return list(pairwise([*edges, end]))

    def place(self, start: int, end: int) -> tuple[int | None, Span, Span]:
        """A segment's page, its heading, and the header of the table in whose rows it starts."""
        body = re.compile(r"(?:\s*^#{1,6} .*$)*\s*", re.MULTILINE).match(self.text, start, end)
        first = min(body.end() if body else start, end - 1)
        heading = bisect_right(self._headings, first, key=lambda heading: heading[0])
        table = bisect_right(self._tables, start, key=lambda table: table[0][1])
        header, table_end = self._tables[table - 1] if table else (NOWHERE, 0)
        return (
            bisect_right(self.pages, first) or None,
            self._headings[heading - 1][1] if heading else NOWHERE,
            header if first < table_end else NOWHERE,
        )


def _has_body(text: str) -> bool:
    return any(line.strip() and not line.startswith("#") for line in text.splitlines())


def _headings(text: str) -> Iterator[tuple[int, Span]]:
    """Where each heading's line starts, and its words."""
    fence = None
    for line in FENCE_OR_HEADING.finditer(text):
        if line["fence"] and fence in (None, line["fence"]):
            fence = None if fence else line["fence"]
        elif line["title"] and not fence:
            yield line.start(), line.span("title")


def _csv_header(text: str) -> Span:
    """The first of the widest lines at the top: titles are narrower."""
    lines = [line for line, _ in zip(re.finditer(r".+", text), range(TITLE_LINES), strict=False)]
    lines = [line for line in lines if len(line[0]) <= MAX_HEADER and not line[0].lower().startswith("sep=")]
    header = max(lines, key=lambda line: sum(map(bool, _cells(line[0], _separator(line[0])))), default=None)
    return header.span() if header else NOWHERE


def _separator(header: str) -> str:
    return "|" if header.startswith("|") else max(SEPARATORS, key=re.sub('"[^"]*"', "", header).count)


def _cells(line: str, separator: str) -> list[str]:
    if line.startswith("|"):
        return [cell.strip() for cell in re.split(r"(?<!\\)\|", line.strip().strip("|"))]
    return [cell.strip() for cell in next(csv.reader([line.rstrip("\r")], delimiter=separator), [])]


def table_reading(name: str, header: str, text: str, question: str) -> str | None:
    """A segment with each table as the rows that `question` names, every cell after its column. None without a table.

    A small decoder cannot count columns, and among many rows it takes the wrong one.
    """
    text = text.replace("\r", "")
    if header:
        text = f"{header.strip()}\n{'|---|' + chr(10) if header.startswith('|') else ''}{text.lstrip()}"
    if PurePath(name).suffix.lower() in (".csv", ".tsv"):
        start, end = _csv_header(text)
        return text[:start] + _named_rows(text[start:].strip().split("\n"), question) if end else text
    reading, tables = TABLE.subn(lambda table: _named_rows(table[0].split("\n"), question), text)
    return reading.strip() if tables else None


def _named_rows(lines: list[str], question: str) -> str:
    header, *rows = (line for line in lines if line.strip(" :|-")) if lines[0].strip(" :|-") else [""]
    separator, asked = _separator(header), count_terms(question).keys()
    shared = [count_terms(row).keys() & asked for row in rows]
    rows_with = Counter(term for terms in shared for term in terms)
    weights = [sum(1 / rows_with[term] for term in sorted(terms)) for terms in shared]
    if not any(weights):
        return "\n".join(lines)
    columns, spelt = _cells(header, separator), []
    for row in (row for row, weight in zip(rows, weights, strict=True) if weight == max(weights)):
        cells = _cells(row, separator)
        named = (f"{column}: {cell}".lstrip(": ") for column, cell in zip(columns, cells, strict=False) if cell)
        spelt.append("\n".join(named) if len(cells) == len(columns) else f"{header}\n{row}")
    return "\n\n".join(spelt)
