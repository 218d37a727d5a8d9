"""Sums, counts, averages and extremes, computed only where the column, the rows and the unit are beyond doubt."""

import re
from decimal import Decimal

from .query import Query
from .table import Row
from .vocabulary import OPERATIONS, PRICE_EXTREMES, RELATIONS

AMOUNT = re.compile(
    r"(?P<before>[$€£¥]? ?)(?P<number>-?(?:\d{1,3}(?:,\d{3})+|\d{1,18})(?:\.\d{1,9})?)(?P<after>\D{0,8})"
)
TOTAL = re.compile(r"\W*(?:grand |sub-?)?(?:totals?|sum|average|overall|all)\b", re.IGNORECASE)
UNITS = frozenset(["currency", "unit", "uom"])
LABELS = frozenset(["id", "no", "number", "code", "#", "year", "version", "rank", "position", "place", "pos"])
ROW_WORDS = frozenset(["rows", "records", "entries", "lines"])


def find_operation(query: Query) -> str | None:
    """What the question wants done with the rows, or None if it wants their cells."""
    spare = query.spare
    if RELATIONS.intersection(spare):
        return "other"
    named = {PRICE_EXTREMES[word] for word in query.words if word in PRICE_EXTREMES}
    named |= {OPERATIONS[word] for word in spare if word in OPERATIONS}
    is_one_row = bool(query.values) and len(query.rows) == 1
    if query.cue == "many" or "count" in named or ("number", "of") in zip(spare, spare[1:], strict=False):
        if _counts_rows(query):
            return "count" if named <= {"count", "sum"} else "other"
        if not is_one_row and not named:
            return "other"  # perhaps a sum, perhaps each row's own number
    if query.cue == "much" and query.values and not is_one_row and not named and "and" not in spare:
        return "other"
    if is_one_row or not named:
        return None
    return named.pop() if len(named) == 1 else "other"


def compute(query: Query, operation: str) -> tuple[str, list[Row]] | None:
    """The result, and the rows that show it."""
    table = query.index.table
    rows = [table.rows[number] for number in query.rows]
    is_exact = not query.unexplained and all(value.whole and len(value.whole) == 1 for value in query.values)
    is_sound = not any(len(row.cells) > len(table.columns) or any(map(TOTAL.match, row.cells[:2])) for row in rows)
    if operation == "other" or not is_exact or not is_sound or any(len(name.columns) > 1 for name in query.names):
        return None
    columns = list(dict.fromkeys(name.columns[0] for name in query.names))
    if operation == "count":
        is_each_once = all(len({row.cell(column) for row in rows} - {""}) == len(rows) for column in columns)
        return (str(len(rows)), rows) if len(columns) < 2 and is_each_once else None
    measures = [column for column in columns if _is_measure(query, column)]
    units = [column for column, name in enumerate(query.index.names) if UNITS.intersection(name[-1:])]
    if len(measures) != 1 or any(len({row.cell(column) for row in rows}) > 1 for column in units):
        return None
    amounts = [AMOUNT.fullmatch(row.cell(measures[0])) for row in rows]
    parsed = [amount for amount in amounts if amount]
    if len(parsed) < len(rows) or len({(amount["before"], amount["after"]) for amount in parsed}) != 1:
        return None
    if {len(amount["number"].partition(".")[2]) for amount in parsed} - {0} == {3}:  # 1.250 may be over a thousand
        return None
    numbers = [Decimal(amount["number"].replace(",", "")) for amount in parsed]
    if operation in ("sum", "average"):
        if query.cue in ("which", "who") or "value" in query.spare:  # the value of a stock is no sum of units
            return None
        total = sum(numbers, Decimal())
        result = total if operation == "sum" else _rounded(total / len(numbers))
        grouping = "," if any("," in amount["number"] for amount in parsed) else ""
        return f"{parsed[0]['before']}{result:{grouping}f}{parsed[0]['after']}", rows
    extreme = max(numbers) if operation == "maximum" else min(numbers)
    best = [row for row, number in zip(rows, numbers, strict=True) if number == extreme]
    shown = _column_of_extreme(query, measures[0], rows)
    return None if shown is None else (", ".join(dict.fromkeys(row.cell(shown) for row in best)), best)


def _is_measure(query: Query, column: int) -> bool:
    return column in query.index.numeric and LABELS.isdisjoint(query.index.names[column][-1:])


def _counts_rows(query: Query) -> bool:
    """Whether what is counted is the rows ("how many orders"), and not what a column holds ("how many goals")."""
    if any(_is_measure(query, column) for name in query.names for column in name.columns):
        return False
    if len(query.rows) == 1 and query.asked and query.asked[0] in query.index.numeric:
        return False
    counted = {query.words[number] for number in query.titled} | ROW_WORDS.intersection(query.words)
    return bool(query.names) or any(word.endswith("s") and len(word) > 3 for word in counted)


def _column_of_extreme(query: Query, measure: int, rows: list[Row]) -> int | None:
    """The price for "the highest price", and the product for "which product has" it."""
    others = [name.columns[0] for name in query.names if name.columns != [measure]]
    first = query.names[0]
    is_adjective = query.words[first.start] in (*PRICE_EXTREMES, "expensive") and query.cue != "much"
    if first.columns == [measure] and not is_adjective and query.cue not in ("which", "who", "when", "where"):
        return measure
    others = others or query.subject
    # Where a name has several rows, "the most" may mean their sum.
    return others[0] if len(others) == 1 and len({row.cell(others[0]) for row in rows}) == len(rows) else None


def _rounded(number: Decimal) -> Decimal:
    """To two decimals, or to four digits if that is finer."""
    return round(number, max(2, 3 - number.adjusted())).normalize()
