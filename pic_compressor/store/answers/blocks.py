"""Cuts what was found into blocks that can be quoted: paragraphs with their code, list items and table rows."""

import re
import textwrap
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from ...tables.table import NOWHERE, Row, Span, Table
from ..outline import Outline
from ..search import Match
from .answer import Quote

REACH = 2000  # characters before and after a segment, within which its first and last blocks are made whole
MAX_PROSE = 1200  # a longer paragraph is cut between sentences
MAX_WITH_LIST = 800
MAX_WITH_CODE = 2000
LINE = re.compile(r"^[^\S\n]*(?P<words>\S(?:.*\S)?)?.*$", re.MULTILINE)
LIST_ITEM = re.compile(r"(?:[-*+•]|\(?(?:\d{1,3}|[a-z]|[ivx]{2,4})[.)])\s")
CODE_OPENING = re.compile(r">>> |\$ |\.\. (?:code|code-block|sourcecode)::|::$")
SENTENCE_END = re.compile(
    r"(?<!\be\.g)(?<!\bi\.e)(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|No|vs))(?<!\bMrs)[.!?][\"'”’)\]*]*\s+(?![a-z])|[。！？][”’」』）]*"
)
MIN_SENTENCE = 12  # characters. What is shorter, such as "3.4.", goes with the next


@dataclass(frozen=True)
class Block:
    """Characters `start` to `end` of a match's document. From `prose_end` on stands the code or list that it opens."""

    match: Match = field(repr=False)
    start: int
    prose_end: int
    end: int
    has_code: bool = False
    row: tuple[Table, Row] | None = field(default=None, repr=False)

    def part(self, start: int, end: int) -> str:
        return self.match.segment.document.text[start:end]

    @property
    def text(self) -> str:
        return self.part(self.start, self.end)

    @property
    def reading(self) -> str:
        """For the reader: prose without its line breaks, and each cell of a row after its column's name."""
        if self.row:
            return self.row[0].spell(self.row[1])
        prose, rest = self.part(self.start, self.prose_end), self.part(self.prose_end, self.end)
        return f"{' '.join(prose.split())}\n{textwrap.dedent(rest).strip()}".strip()

    def titled(self, text: str) -> str:
        """`text` after its file's name and its heading, which often hold the subject that it leaves out."""
        return "\n".join(filter(None, (self.match.segment.title, self.match.segment.heading, text)))

    def sentences(self) -> list[Span]:
        """The last takes the code or list along."""
        edges = [] if self.row else _sentence_edges(self.match.segment.document.text, self.start, self.prose_end)
        spans = pairwise([self.start, *edges, self.end])
        return [(start, start + len(self.part(start, end).rstrip())) for start, end in spans]

    def quote(self) -> Quote:
        header = self.row[0].header if self.row else NOWHERE
        return quote_at(self.match, self.start, self.end, f"{self.part(*header).rstrip()}\n{self.text}".lstrip("\n"))


def quote_at(match: Match, start: int, end: int, text: str) -> Quote:
    segment, document = match.segment, match.segment.document
    outline = Outline(segment.document_id, document)
    heading = document.text[slice(*outline.place(start, max(end, start + 1))[1])].strip()
    line, page, slide = (document.place(start) if unit == document.unit else None for unit in ("line", "page", "slide"))
    return Quote(segment.document_id, start, end, text, line, page, slide, heading or None, match.source.out_of_reach)


def find_blocks(matches: Sequence[Match]) -> list[Block]:
    """The blocks that each match's segment has a part of, in the matches' order. None comes twice."""
    outlines: dict[str, Outline] = {}
    blocks: list[Block] = []
    for match in matches:
        segment = match.segment
        if segment.document_id not in outlines:
            outlines[segment.document_id] = Outline(segment.document_id, segment.document)
        taken = [block for block in blocks if block.match.segment.document_id == segment.document_id]
        pieces = _pieces(match, outlines[segment.document_id])
        for block in _joined(match, pieces):
            is_taken = any(other.start <= block.start and block.end <= other.end for other in taken)
            if block.start < segment.end and segment.start < block.end and not is_taken:
                blocks.append(block)
    first = matches[0].segment
    return blocks or [Block(matches[0], first.start, first.end, first.end)]  # where there are only headings


@dataclass
class Piece:
    """A run of lines. `indent` is that of its first."""

    start: int
    end: int
    kind: Literal["prose", "item", "code", "heading", "row"]
    indent: int = 0
    row: tuple[Table, Row] | None = None


def _pieces(match: Match, outline: Outline) -> Iterator[Piece]:
    """Those within reach of the segment, in order."""
    text = outline.text
    low, high = max(match.segment.start - REACH, 0), min(match.segment.end + REACH, len(text))
    known = [Piece(start, end, "code") for start, end in outline.fences]
    known += [Piece(heading.start, heading.end, "heading") for heading in outline.headings]
    for table in outline.tables:
        if not any(start <= table.start < end for start, end in outline.fences):
            first, last = (bisect_right(table.rows, edge, key=lambda row: row.end) for edge in (low, high))
            known.append(Piece(table.start, table.rows[0].start, "heading"))
            known += [Piece(row.start, row.end, "row", row=(table, row)) for row in table.rows[first : last + 1]]
    known += [Piece(start, start, "heading") for start in outline.document.pages]
    at = low
    for piece in sorted(known, key=lambda piece: (piece.start, piece.end)):
        if piece.end >= at and piece.start < high:
            yield from _paragraphs(text, at, piece.start)
            at = piece.end
            yield replace(piece, start=max(piece.start, low), end=min(at, high)) if piece.kind == "code" else piece
    yield from _paragraphs(text, at, high)


def _paragraphs(text: str, start: int, end: int) -> Iterator[Piece]:
    """A blank line ends one, and so does the next item of a list."""
    piece = None
    for line in LINE.finditer(text[start:end]):
        words = line["words"] or ""
        is_item = LIST_ITEM.match(words) and (piece is None or piece.kind == "item" or words[0] in "-*+•")
        if piece and (is_item or not words):
            yield piece
            piece = None
        if words and piece:
            piece.end = start + line.end("words")
        elif words:
            first, last = line.span("words")
            piece = Piece(start + first, start + last, "item" if is_item else "prose", indent=first - line.start())
            if CODE_OPENING.match(words):
                piece.kind = "code"
    if piece:
        yield piece


def _joined(match: Match, pieces: Iterator[Piece]) -> Iterator[Block]:
    """Code joins the paragraph before it. So does a short list, or indented text, after a colon."""
    text, block, lead = match.segment.document.text, None, Piece(0, 0, "heading")
    for piece in pieces:
        if block and not block.row:
            is_announced = text[lead.start : lead.end].endswith(":") or block.has_code or lead.kind == "code"
            is_indented = is_announced and piece.kind == "prose" and piece.indent > lead.indent
            is_listed = is_announced and piece.kind == "item" and not block.has_code
            is_code = piece.kind == "code" or is_indented
            if piece.end - block.start <= (MAX_WITH_CODE if is_code else MAX_WITH_LIST * is_listed):
                block = replace(block, end=piece.end, has_code=block.has_code or is_code)
                continue
        if block:
            yield block
        block, lead = None, piece
        if piece.kind != "heading" and any(map(str.isalnum, text[piece.start : piece.end])):
            *earlier, block = _cut(match, piece)
            yield from earlier
    if block:
        yield block


def _cut(match: Match, piece: Piece) -> list[Block]:
    """A long paragraph in parts, between sentences where it has any, or else between lines or words."""
    text, edges = match.segment.document.text, [piece.start]
    is_code, limit = piece.kind == "code", MAX_WITH_CODE if piece.kind == "code" else MAX_PROSE
    while not piece.row and piece.end - edges[-1] > limit:
        start, end = edges[-1] + limit // 4, edges[-1] + limit * 2 // 3
        sentences = [] if is_code else _sentence_edges(text, start, end)
        after_line, after_word = (text.rfind(gap, start, end) + 1 for gap in "\n ")
        edges.append(max(sentences, default=0) or after_line or after_word or end)
    spans = [(start, start + len(text[start:end].rstrip())) for start, end in pairwise([*edges, piece.end])]
    return [Block(match, start, start if is_code else end, end, is_code, piece.row) for start, end in spans]


def _sentence_edges(text: str, start: int, end: int) -> list[int]:
    """Where each sentence but the first starts."""
    edges = [start]
    for mark in SENTENCE_END.finditer(text, start, end):
        if mark.end() < end and (mark.end() - edges[-1] >= MIN_SENTENCE or not mark[0].isascii()):
            edges.append(mark.end())
    return edges[1:]
