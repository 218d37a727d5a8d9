"""Tells prose from what must be exact (code, tables and JSON), and finds the instructions around a user's content."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from ..model.inputs.layout import Layout
from ..model.inputs.segments import PARAGRAPH_END, SENTENCE_END

LEAD_CHARACTERS = 400  # a longer first paragraph is content, and no instruction
TAIL_TOKENS = 128  # the most that counts as the instruction at a message's end
RUN_CHARACTERS = 256  # shorter paragraphs join the next
FENCE = re.compile(r"^[ \t]*(`{3,}+|~{3,}+).*?(?:\n[ \t]*\1|\Z)", re.DOTALL | re.MULTILINE)
CODE_OR_TABLE = re.compile(r"^(?: {2,}+|\t++)\S|\t|[{};]\r?$|\|[^|\n]*+\||^[^\s,]++,[^\s,]++,", re.MULTILINE)
JSON_START = re.compile(r'[\[{]\s*+"|\[\s*+(?:[\[{]|-?[\d.]++,)')
SENTENCE_LINE = re.compile(r"[^\W\da-z][^{}\[\]|=;\t(\n]*[.?!:。？：]\s*")
BREAKS = (PARAGRAPH_END, re.compile(r"\n"), SENTENCE_END, re.compile(r"(?= )"))


@dataclass(frozen=True)
class Stretch:
    text: str
    is_exact: bool = False
    is_instruction: bool = False


def stretches(text: str) -> list[Stretch]:
    """`text` as prose and exact content in turn. Blank lines go with what precedes them."""
    pieces: list[Stretch] = []
    done = 0
    for fence in FENCE.finditer(text):
        pieces += [*_unfenced(text[done : fence.start()]), Stretch(fence[0], is_exact=True)]
        done = fence.end()
    pieces += _unfenced(text[done:])
    kinds: list[bool] = []
    for piece in pieces:
        kinds.append(piece.is_exact if piece.text.strip() or not kinds else kinds[-1])
    runs = groupby(zip(kinds, pieces, strict=True), key=lambda pair: pair[0])
    joined = (Stretch("".join(piece.text for _, piece in run), is_exact) for is_exact, run in runs)
    return [stretch for stretch in joined if stretch.text]


def _unfenced(text: str) -> Iterator[Stretch]:
    for paragraph in _paragraphs(text):
        start, end = _exact_range(paragraph)
        yield from (Stretch(paragraph[:start]), Stretch(paragraph[start:end], is_exact=True), Stretch(paragraph[end:]))


def _paragraphs(text: str) -> list[str]:
    edges = [0, *(match.end() for match in PARAGRAPH_END.finditer(text, 0, len(text.rstrip()))), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


def _exact_range(paragraph: str) -> tuple[int, int]:
    """The code, table or JSON in a paragraph, without a sentence before or after it."""
    if CODE_OR_TABLE.search(paragraph) and "\n" in paragraph.strip() or paragraph.startswith(("  ", "\t")):
        first, last = paragraph.partition("\n")[0], paragraph.rstrip().rpartition("\n")[2]
        start = len(first) + 1 if SENTENCE_LINE.fullmatch(first) else 0
        return start, max(start, len(paragraph.rstrip()) - len(last) * bool(SENTENCE_LINE.fullmatch(last)))
    if opening := JSON_START.search(paragraph):
        return opening.start(), max(opening.start(), paragraph.rfind("}") + 1, paragraph.rfind("]") + 1)
    return 0, 0


def with_lead(parts: list[Stretch]) -> list[Stretch]:
    """A short first paragraph of prose becomes an instruction."""
    first, *rest = parts
    lead = _paragraphs(first.text)[0]
    if first.is_exact or first.is_instruction or len(lead) > LEAD_CHARACTERS:
        return parts
    return [Stretch(lead, is_instruction=True), Stretch(first.text[len(lead) :]), *rest]


def with_tail(parts: list[Stretch], layout: Layout) -> list[Stretch]:
    """So does the end of the last prose, from the first of the strongest kind of break among its last tokens."""
    *rest, last = parts
    if last.is_exact:
        return parts
    text = last.text.rstrip()
    cut = max(len(text) - 32 * TAIL_TOKENS, 0)
    if len(starts := layout.tokenize(text[cut:]).starts) > TAIL_TOKENS:
        first = cut + starts[-TAIL_TOKENS]
        found = (pattern.search(text, first, len(text) - 1) for pattern in BREAKS)
        cut = next((match.end() for match in found if match), first)
    return [*rest, Stretch(last.text[:cut]), Stretch(last.text[cut:], is_instruction=True)]


def paragraph_runs(text: str) -> list[str]:
    """Every long paragraph ends a run, so a document gives the same runs whatever text it is joined to."""
    runs: list[list[str]] = [[]]
    size = 0
    for paragraph in _paragraphs(text):
        if size >= RUN_CHARACTERS and paragraph.strip():
            runs.append([])
            size = 0
        runs[-1].append(paragraph)
        size += len(paragraph.strip())
    return ["".join(run) for run in runs]
