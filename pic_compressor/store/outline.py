"""A document's shape: its headings, pages and tables, read from its Markdown or reStructuredText."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from ..formats.document import Document
from ..tables import find_tables
from ..tables.table import NOWHERE, Span

MAX_HEADER = 2000  # characters; a longer first line is data
ENTRIES = "module|class|exception|function|(?:class|static)?method|attribute|property|data|option|envvar"
HEADING = re.compile(
    r"^(?:#{1,6} +(?P<marked>\S.{0,200})"
    r"|(?:[=*#-]{4,}\r?\n)?(?P<underlined>[\w`:].{0,200})\n(?:={3,}|-{4,}|~{4,}|\^{4,}|\*{4,})\r?"
    rf"| *\.\. (?:\w+:)?(?:{ENTRIES}):: +(?P<entry>\S.{{0,200}}))$",
    re.MULTILINE,
)
FENCE = re.compile(r"^[ \t]*(?P<fence>```+(?=[^`\n]*$)|~~~(?!~)).*$", re.MULTILINE)
BLANKS = re.compile(r"\s*")
# Where `#` starts a comment, or is printed on a page.
UNHEADED = re.compile(
    r"\.(pdf|pyi?|sh|bash|zsh|ps1|rb|pl|r|jl|tf|mk|cmake|ya?ml|toml|ini|cfg|conf|properties|csv|tsv)", re.IGNORECASE
)


class Heading(NamedTuple):
    start: int
    end: int
    title: Span


class Outline:
    """The suffix of `name` tells code from prose."""

    def __init__(self, name: str, document: Document) -> None:
        self.text, self.document = document.text, document
        self.fences, headings = read_markup(self.text)
        self.headings = [] if UNHEADED.fullmatch(PurePath(name).suffix) else headings
        self.tables = sorted(find_tables(self.text), key=lambda table: table.start)

    def sections(self, start: int, end: int) -> list[Span]:
        """That stretch, cut where a page or a heading starts. No piece is blank, or headings alone."""
        starts = {*self.document.pages, *(heading.start for heading in self.headings)}
        inner = sorted(edge for edge in starts if start < edge < end)
        edges = [start, *(edge for last, edge in pairwise([start, *inner]) if self._body_start(last, edge) < edge)]
        if len(edges) > 1 and not self.text[edges[-1] : end].strip():
            edges.pop()
        return list(pairwise([*edges, end]))

    def place(self, start: int, end: int) -> tuple[int | None, Span, Span]:
        """A segment's page or slide, its heading, and the header of the table in whose rows it starts."""
        first = min(self._body_start(start, end), end - 1)
        page = bisect_right(self.document.pages, first) or None
        above = bisect_right(self.headings, first, key=lambda heading: heading.start)
        heading = self.headings[above - 1].title if above else NOWHERE
        if page and self.document.unit == "slide" and heading[0] < self.document.pages[page - 1]:
            heading = NOWHERE  # an earlier slide's title
        begun = bisect_right(self.tables, first, key=lambda table: table.start)
        header = self.tables[begun - 1].header if begun and first < self.tables[begun - 1].end else NOWHERE
        return page, heading, header if header[1] <= start and header[1] - header[0] <= MAX_HEADER else NOWHERE

    def _body_start(self, start: int, end: int) -> int:
        """Past the blanks and headings that open the stretch."""
        at = bisect_left(self.headings, start, key=lambda heading: heading.start)
        while True:
            blanks = BLANKS.match(self.text, start, end)
            start = blanks.end() if blanks else start
            if start >= end or at == len(self.headings) or self.headings[at].start > start:
                return start
            start, at = min(self.headings[at].end, end), at + 1


@lru_cache(maxsize=16)
def read_markup(text: str) -> tuple[list[Span], list[Heading]]:
    """The fenced code and the headings. They are kept for the next questions, as a document's tables are."""
    fences = list(_fences(text))
    return fences, list(_headings(text, fences))


def _fences(text: str) -> Iterator[Span]:
    """Each fenced block of code, with its fences. One that is never closed runs to the end."""
    opening = None
    for line in FENCE.finditer(text):
        if opening is None:
            opening = line
        elif line["fence"].startswith(opening["fence"]):
            yield opening.start(), line.end()
            opening = None
    if opening:
        yield opening.start(), len(text)


def _headings(text: str, fences: list[Span]) -> Iterator[Heading]:
    edges = [0, *(edge for fence in fences for edge in fence), len(text)]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        for line in HEADING.finditer(text, start, end):
            yield Heading(*line.span(), line.span(line.lastgroup or 0))
