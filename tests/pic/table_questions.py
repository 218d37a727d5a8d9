"""Tables in every notation, with lookups that are made by rule and worded in several ways."""

import csv
import io
import json
import random
import re
from collections import Counter
from collections.abc import Callable
from datetime import date, timedelta
from functools import partial
from typing import NamedTuple

Grid = list[list[str]]  # the header first

WORDINGS = (
    "What is the {asked} of {value}?",
    "What was the {asked} when the {known} was {value}?",
    "Which {asked} has {known} {value}?",
    "For {known} {value}, what's the {asked}?",
    "tell me the {asked} for {lower}",
    "Can you look up {value}'s {asked}?",
    "I need the {asked} where {known} is {value}.",
    "{asked} for {known} = {value}",
)
ORDER_COLUMNS = ["order_id", "customer", "email", "city", "order_date", "firmware", "amount", "status"]
ORDER_QUESTIONS = (  # each with the column that it asks for
    ("Who placed order {order_id}?", "customer"),
    ("When was {order_id} ordered?", "order_date"),
    ("How much did {customer} pay?", "amount"),
    ("Which order came to ${amount}?", "order_id"),
    ("Where is {customer} based?", "city"),
    ("Whose email address is {email}?", "customer"),
    ("What's the status of the order placed on {day}?", "status"),
    ("Which customer runs firmware {firmware}?", "customer"),
    ("What firmware version does {customer} have?", "firmware"),
    ("how can I email {customer}", "email"),
)
SYLLABLES = ("ba", "del", "fi", "gor", "ha", "kin", "lo", "mar", "nu", "os", "pra", "ril", "sen", "tu", "vik", "zo")


class Case(NamedTuple):
    question: str
    answer: str | None  # None where no row has the value


def _delimited(grid: Grid, separator: str, title: str = "") -> str:
    text = io.StringIO()
    titles = [[title] + [""] * (len(grid[0]) - 1), []] if title else []
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(titles + grid)
    return text.getvalue()


def _markdown(grid: Grid) -> str:
    rows = [grid[0], ["---"] * len(grid[0]), *grid[1:]]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "# Records\n\nThese are kept up to date.\n\n" + "\n".join(lines)


def _records(grid: Grid) -> list[dict[str, str]]:
    return [dict(zip(grid[0], row, strict=True)) for row in grid[1:]]


def _pairs(grid: Grid) -> str:
    def pair(name: str, cell: str) -> str:
        return re.sub(r"\W+", "_", name).strip("_").upper() + "=" + cell

    return "\n\n".join("\n".join(map(pair, grid[0], row)) for row in grid[1:])


NOTATIONS: dict[str, Callable[[Grid], str]] = {
    "CSV": partial(_delimited, separator=","),
    "TSV": partial(_delimited, separator="\t"),
    "Semicolons, under a title": partial(_delimited, separator=";", title="Export"),
    "Markdown": _markdown,
    "JSON": lambda grid: json.dumps({"records": _records(grid)}, indent=2, ensure_ascii=False),
    "JSON Lines": lambda grid: "\n".join(map(json.dumps, _records(grid))),
    "KEY=value": _pairs,
}


def is_usable(grid: Grid) -> bool:
    """Whether every column has a name of its own, which can be a key too."""
    names = [re.sub(r"\W+", "", name).lower() for name in grid[0]]
    return len(grid) > 10 and len(set(names)) == len(names) and all(name[:1].isalpha() for name in names)


def lookups(grid: Grid, count: int, rng: random.Random) -> list[Case]:
    """By any column. The value is in one row of its column; where the wording leaves the column out, in one cell."""
    header, *rows = grid
    in_table = Counter(cell.lower() for row in rows for cell in row)
    in_column = Counter((column, cell.lower()) for row in rows for column, cell in enumerate(row))
    cases: list[Case] = []
    for _ in range(50 * count):
        row, wording, (known, asked) = rng.choice(rows), rng.choice(WORDINGS), rng.sample(range(len(header)), 2)
        value = row[known]
        repeats = in_column[known, value.lower()] if "{known}" in wording else in_table[value.lower()]
        if repeats == 1 and len(value) < 60 and re.search(r"\w", value) and re.search(r"\w", row[asked]):
            known_name, asked_name = (header[column].replace("_", " ").lower() for column in (known, asked))
            question = wording.format(asked=asked_name, known=known_name, value=value, lower=value.lower())
            cases.append(Case(question, row[asked]))
    return cases[:count]


def orders(size: int, rng: random.Random) -> Grid:
    """Made-up orders, in which all but the city and the status tell the rows apart."""

    def name(number: int) -> str:
        return "".join(SYLLABLES[number >> shift & 15] for shift in (0, 4)).title()

    people, cents, days = (rng.sample(range(limit), size) for limit in (2**16, 10**6, 2 * 10**4))
    grid = [ORDER_COLUMNS]
    for number, person, amount, day in zip(range(size), people, cents, days, strict=True):
        first, last = name(person), name(person >> 8)
        grid.append([
            f"ORD-{10000 + number}", f"{first} {last}", f"{first}.{last}@example.com".lower(),
            rng.choice(("Oslo", "New York", "York", "São Paulo", "Nice")), str(date(1975, 1, 1) + timedelta(day)),
            f"{number // 100}.{number % 100:02}", f"{amount / 100:.2f}", rng.choice(("open", "shipped", "on hold")),
        ])  # fmt: skip
    return grid


def order_questions(grid: Grid, count: int, rng: random.Random) -> list[Case]:
    """Worded without the columns' own names, and with dates and amounts spelled as in a sentence."""
    cases = []
    for record in rng.choices(_records(grid), k=count):
        wording, asked = rng.choice(ORDER_QUESTIONS)
        day = date.fromisoformat(record["order_date"])
        spelled = {"day": f"{day:%B} {day.day}, {day.year}", "amount": f"{float(record['amount']):,.2f}"}
        cases.append(Case(wording.format_map(record | spelled), record[asked]))
    return cases


def absent_orders(count: int, rng: random.Random) -> list[Case]:
    wordings = ("What is the status of order ORD-{}?", "Which customer has firmware 700.{}?", "Who paid ${}.125?")
    return [Case(rng.choice(wordings).format(rng.randrange(30000, 99999)), None) for _ in range(count)]
