"""Answers a question from the tables of a text, by the exact values that it names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from .arithmetic import compute, find_operation
from .index import Index
from .mentions import Question
from .notations import find_tables
from .query import Query
from .table import NOWHERE, Row, Span, Table
from .vocabulary import likeness
from .words import has_digit, split_words, stem

MAX_QUESTION_WORDS = 100  # a longer message is no lookup
SHOWN_ROWS = 20
CLAIMED = 0.5  # of a question's words, the share that a table must explain to have a say
ANSWERED = 0.6  # to give a cell as the answer
CERTAIN = 0.75
AMONG_PROSE = 0.55  # what a score is worth in a text that is mostly prose, unless the question names an exact value
HOW_TO = re.compile(r"\b(how (do|does|can|should|would|to|is|are)|what happens|explain)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Lookup:
    """What a table says to a question.

    Attributes:
        rows: The rows that the question names, or that a computed answer rests on.
        header: The characters of their header, or (0, 0) if the rows name their own cells.
        quote: The header and the first rows, as the text has them.
        reading: The first rows for a model to read, each cell after its column's name.
        score: The share of the question's words that the table explains.
        answer: The cells asked for, or the result computed. None if either is in doubt.
        operation: "sum", "count", "average", "maximum", "minimum" or "other", if more is asked than to read cells.
        missing: A value that the question names and no row has. Then there are no `rows`.
    """

    rows: Sequence[Row]
    header: Span
    quote: str
    reading: str
    score: float
    answer: str | None = None
    operation: str | None = None
    missing: str | None = None

    @property
    def start(self) -> int:
        return self.rows[0].start if self.rows else self.header[0]

    @property
    def is_certain(self) -> bool:
        """Whether the question is surely about this table."""
        return self.score >= CERTAIN


def look_up(text: str, question: str, title: str = "") -> Lookup | None:
    """What the tables in `text` say to `question`, or None if it is not about any of them.

    Args:
        text: A whole document. Its tables are indexed once, for the next questions too.
        question: As a user typed it.
        title: Words that say what the document is about, such as its file's name.

    Example:
        >>> look_up("Product,Price\\nLamp,34\\nDesk,215", "How much is the desk?").answer
        '215'
    """
    parsed = Question(question)
    if not 0 < len(parsed.words) <= MAX_QUESTION_WORDS:
        return None
    indexes = _indexes(text)
    is_prose = 2 * sum(index.table.end - index.table.start for index in indexes) < len(text)
    found = [lookup for index in indexes if (lookup := _look_up(text, Query(parsed, index, title), is_prose))]
    if HOW_TO.search(question):
        found = [lookup for lookup in found if lookup.score == 1 and lookup.answer and len(lookup.rows) == 1]
    if not found:
        return None
    best, *rivals = sorted(found, key=_rank, reverse=True)
    ties = [rival for rival in rivals if _rank(rival) == _rank(best) and rival.answer != best.answer]
    if not ties:
        return best
    # Several tables answer, as the sheets of two years do, and the question does not say which is meant.
    tied = [best, *ties][:SHOWN_ROWS]
    quote, reading = "\n\n".join(lookup.quote for lookup in tied), "\n\n".join(lookup.reading for lookup in tied)
    return replace(best, quote=quote, reading=reading, answer=None, operation=best.operation or "other")


def forget() -> None:
    """Drop the texts that are kept for the next question, as when a document is deleted."""
    for cache in (_indexes, find_tables, stem, likeness):
        cache.cache_clear()


@lru_cache(maxsize=8)
def _indexes(text: str) -> list[Index]:
    return [Index(table) for table in find_tables(text)]


def _rank(lookup: Lookup) -> tuple[float, bool, bool]:
    return lookup.score, bool(lookup.rows), lookup.answer is not None


def _look_up(text: str, query: Query, is_prose: bool) -> Lookup | None:
    table, score, operation = query.index.table, query.score, find_operation(query)
    if not query.names_a_column and not query.values and operation != "count":
        is_like_cells = not query.index.holders.keys().isdisjoint(
            split_words(query.missing or "")
        )  # ORD-99 among ORD-1
        is_claimed = not is_prose and (query.asked or is_like_cells or len(query.unexplained) == 1)
        return _absent(table, query.missing, score) if query.missing and is_claimed else None
    if query.missing and operation != "other":
        is_claimed = score >= CLAIMED or (query.names_a_column and not is_prose)
        return _absent(table, query.missing, score) if is_claimed else None
    if not query.values and not operation and len(table.rows) > 1:
        if (unknown := query.unexplained) and score >= CLAIMED:
            return None if is_prose else _absent(table, query.question.written(unknown[0], unknown[-1] + 1), score)
        operation = "other"  # a whole column
    rows = [table.rows[number] for number in query.rows] or table.rows
    answer, rows = (operation and compute(query, operation)) or (None, rows)
    if is_prose and not query.exact_values and answer is None:
        score *= AMONG_PROSE
    has_id = any(has_digit(query.words[value.start]) and len(query.words[value.start]) > 3 for value in query.values)
    if score < CLAIMED and not (has_id and len(rows) == 1 and (query.names_a_column or not is_prose)):
        return None
    if not operation and len(rows) > SHOWN_ROWS:
        is_same = len(query.asked) == 1 and len({row.cell(query.asked[0]) for row in rows}) == 1
        operation = None if is_same else "other"
    if not operation and score >= ANSWERED and query.asked:
        answer = _cells(query, rows)
    reading = "\n\n".join(map(table.spell, rows[:SHOWN_ROWS]))
    return Lookup(rows, table.header, _quote(text, table, rows), reading, score, answer, operation)


def _absent(table: Table, value: str, score: float) -> Lookup:
    return Lookup([], table.header, "", "", score, missing=value)


def _cells(query: Query, rows: Sequence[Row]) -> str | None:
    table = query.index.table
    if any(len(row.cells) > len(table.columns) for row in rows):
        return None
    if len(query.asked) > 1:
        cells = [", ".join(f"{table.columns[column]}: {row.cell(column)}" for column in query.asked) for row in rows]
    else:
        cells = [row.cell(query.asked[0]) for row in rows]
    # Rows that the question names by different cells, as two Smiths or "the Desk and the Lamp", are told apart by them.
    telling = [column for column in sorted(query.given) if len({row.cell(column) for row in rows}) > 1]
    if telling and len(set(cells)) > 1:
        return "; ".join(f"{row.cell(telling[0])}: {cell}" for row, cell in zip(rows, cells, strict=True))
    return ("; " if len(query.asked) > 1 else ", ").join(dict.fromkeys(filter(None, cells))) or None


def _quote(text: str, table: Table, rows: Sequence[Row]) -> str:
    spans = [table.header] * (table.header != NOWHERE) + [(row.start, row.end) for row in rows[:SHOWN_ROWS]]
    lines = [text[start:end].rstrip("\r") for start, end in spans]
    if len(rows) > SHOWN_ROWS:
        lines.append(f"… and {len(rows) - SHOWN_ROWS:,} more rows")
    return "\n".join(lines)
