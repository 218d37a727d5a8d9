"""Lookups made by rule: in tables of several notations, and among facts that differ only in a date or a number."""

import csv
import io
import json
from collections.abc import Callable, Sequence

from ..data import Passage, Question
from .quizzes import FIELDS, SENTENCE_GAP, Planter

Table = Sequence[Sequence[str]]  # the header first

COLUMNS = (*FIELDS, "name", "item", "quantity", "owner", "status", "version", "date", "city", "port", "total", "size")
TABLE_CHARACTERS = 480
LONGEST_CELL = 40
LOOKUPS = 6
MADE_UP_SHARE = 0.5
ASKS = (
    "What is the {column} of {key}?",
    "What is the {column} for {key}?",
    "Which {column} does {key} have?",
    "What was {key}'s {column}?",
    "{column} of {key}?",
    "What is the {column} where the {key_column} is {key}?",
    "Which {column} goes with {key_column} {key}?",
)
EVENTS = ("repaired", "sold", "surveyed", "rebuilt", "audited", "opened", "approved", "painted", "tested", "insured")
SERIES = (  # a fact, and the question that its name answers
    ("{name} {event} the {thing} in {number}. ", "Who {event} the {thing} in {number}?"),
    ("In {number}, the {thing} was {event} by {name}. ", "Who {event} the {thing} in {number}?"),
    ("The {thing} of {number} was {event} by {name}. ", "By whom was the {thing} of {number} {event}?"),
    ("{thing} {number} was {event} in {name}. ", "Where was {thing} {number} {event}?"),
    ("The {thing} was {event} at {name} in {number}. ", "Where was the {thing} {event} in {number}?"),
)


def _markdown(table: Table) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _delimited(table: Table) -> str:
    lines = io.StringIO()
    csv.writer(lines, lineterminator="\n").writerows(table)
    return lines.getvalue().strip()


def _records(table: Table) -> list[dict[str, str]]:
    return [dict(zip(table[0], row, strict=False)) for row in table[1:]]


def _pairs(start: str, mark: str, gap: str, between: str = "\n") -> Callable[[Table], str]:
    def write(table: Table) -> str:
        records = (gap.join(map(mark.join, record.items())) for record in _records(table))
        return between.join(start + record for record in records)

    return write


NOTATIONS: tuple[Callable[[Table], str], ...] = (
    *[_markdown] * 5,
    _delimited,
    lambda table: json.dumps(_records(table), ensure_ascii=False),
    _pairs("- ", ": ", "\n  "),  # YAML
    _pairs("", "=", " "),  # a log
    _pairs("", ": ", "; "),
    _pairs("", ": ", "\n", "\n\n"),
)


def table_passage(tables: Sequence[Table], planter: Planter) -> Passage:
    """Some rows of a real or made-up table, with lookups. One asks for a row that is left out, and has no answer."""
    rng = planter.rng
    header, *rows = rng.choice(tables) if tables and rng.random() > MADE_UP_SHARE else _made_up(planter)
    rows = [row for row in rows if len(row) == len(header)]
    rows, write = rng.sample(rows, min(len(rows), 12)), rng.choice(NOTATIONS)
    shown = rows[: rng.randint(2, 11)]
    while len(shown) > 1 and len(write([header, *shown])) > TABLE_CHARACTERS:
        shown = shown[:-1]
    questions: dict[str, Question] = {}
    for row in [*rows[len(shown) :][:1], *rng.choices(shown, k=LOOKUPS)] if shown and len(header) > 1 else ():
        key, column = rng.sample(range(len(header)), 2)
        key = 0 if column and rng.random() < 0.5 else key
        is_clear = [other[key] for other in shown].count(row[key]) == (row in shown)
        if is_clear and all(0 < len(row[at]) < LONGEST_CELL for at in (key, column)):
            text = rng.choice(ASKS).format(column=header[column].lower(), key=row[key], key_column=header[key].lower())
            questions[text] = Question(text[0].upper() + text[1:], [row[column] if row in shown else ""])
    return Passage(write([header, *shown]), list(questions.values()))


def _made_up(planter: Planter) -> Table:
    rng = planter.rng
    header = rng.sample([*COLUMNS, *rng.choices(planter.words, k=4)], rng.randint(2, 5))
    subjects = rng.choice((planter.words, planter.names))
    makers = [lambda: rng.choice(subjects), *(planter.kind_of_value() for _ in header[1:])]
    header = [name.capitalize() for name in header] if rng.random() < 0.5 else header
    return [header, *([make() for make in makers] for _ in range(12))]


def with_series(passage: Passage, planter: Planter) -> Passage:
    """The passage with a few facts of one wording among its sentences, and a question on each and on one left out."""
    rng, text, questions = planter.rng, passage.text, []
    fact, question = rng.choice(SERIES)
    shared, first = {"thing": rng.choice(planter.words), "event": rng.choice(EVENTS)}, rng.randint(1700, 2000)
    for order, number in enumerate(rng.sample(range(first, first + 40), rng.randint(2, 4))):
        words = {**shared, "number": number, "name": rng.choice(planter.names)}
        questions.append(Question(question.format(**words), [str(words["name"]) if order else ""]))
        if order:
            at, sentence = rng.choice([0, *(gap.end() for gap in SENTENCE_GAP.finditer(text))]), fact.format(**words)
            text = text[:at] + sentence[0].upper() + sentence[1:] + text[at:]
    return Passage(text, questions + passage.questions)
