"""Finds a table's cells by their words."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import islice

from .table import Table
from .vocabulary import CUES
from .words import ISO_DATE, MONTHS, has_digit, split_name, split_words

Key = tuple[str, ...]  # a cell's words
Places = dict[int, set[int]]  # for each column, the rows

SAMPLE = 50  # so many cells show what a column holds
NUMBER = re.compile(r"\W{0,3}\d[\d,. ]*(?:\W{0,2}\D{0,8})")
SLASHED_DATE = re.compile(r"(\d\d?)[/-](\d\d?)[/-](\d{4})")
DECIMAL_COMMA = re.compile(r"[€$£]? ?(-?\d+(?:[.\s]\d{3})*,\d\d?)\s?[€$£]?")
CAMEL_CASE = re.compile("[a-z]{2}[A-Z]")


class Index:
    """`cells` has every cell under its words, and `holders` has for each word the cells that hold it among others."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.names = [split_name(name) for name in table.columns]
        self.cells: dict[Key, list[tuple[int, list[int]]]] = defaultdict(list)
        self.holders: dict[str, set[Key]] = defaultdict(set)
        for column in range(len(table.columns)):
            rows_of = defaultdict(list)
            for number, row in enumerate(table.rows):
                rows_of[row.cell(column)].append(number)
            dates = _slashed_dates(rows_of)
            is_money = not CUES["much"].isdisjoint(self.names[column])
            for cell, rows in rows_of.items():
                key = split_words(cell)
                others = dates.get(cell) or _amounts(cell, key, is_money)
                for spelling in {key, *others} - {()}:
                    self._add(spelling, cell, column, rows)

    def _add(self, key: Key, cell: str, column: int, rows: list[int]) -> None:
        self.cells[key].append((column, rows))
        parts = [*(key if len(key) > 1 else ()), *(split_name(cell) if CAMEL_CASE.search(cell) else ())]
        for word in key:
            if len(word) == 10 and (date := ISO_DATE.fullmatch(word)):
                parts += [date[1], MONTHS[int(date[2]) - 1], f"{MONTHS[int(date[2]) - 1]} {int(date[3])}"]
        for part in parts:
            self.holders[part].add(key)

    def places(self, keys: Iterable[Key]) -> Places:
        places: Places = {}
        for key in keys:
            for column, rows in self.cells.get(key, ()):
                places.setdefault(column, set()).update(rows)
        return places

    @cached_property
    def numeric(self) -> set[int]:
        """The columns that mostly hold numbers, with or without a unit."""
        return {column for column, cells in self._samples() if _mostly([NUMBER.fullmatch(cell) for cell in cells])}

    @cached_property
    def dated(self) -> set[int]:
        def is_date(cell: str) -> bool:
            return any(ISO_DATE.fullmatch(word) or SLASHED_DATE.fullmatch(word) for word in split_words(cell))

        return {column for column, cells in self._samples() if _mostly([*map(is_date, cells)])}

    def _samples(self) -> Iterator[tuple[int, list[str]]]:
        for column in range(len(self.names)):
            cells = (row.cell(column) for row in self.table.rows)
            yield column, list(islice((cell for cell in cells if any(map(str.isalnum, cell))), SAMPLE))


def _mostly(results: Sequence[object]) -> bool:
    return 2 * sum(map(bool, results)) > len(results)


def _amounts(cell: str, key: Key, is_money: bool) -> list[Key]:
    """12.5, 12.50 and 12,50 are one amount, though 3.1 and 3.10 are two versions."""
    number = key[0] if len(key) == 1 else ""
    if "," in cell and (written := DECIMAL_COMMA.fullmatch(cell)):
        number = re.sub(r"[.\s]", "", written[1]).replace(",", ".")
    elif not is_money and not cell.startswith(("$", "€", "£")) and not number.endswith((".0", ".00")):
        return []
    if not re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]{1,2})?", number):
        return []
    return [(f"{Decimal(number):.2f}",), (f"{Decimal(number).normalize():f}",)]


def _slashed_dates(cells: Iterable[str]) -> dict[str, list[Key]]:
    """Each date such as 05/03/2024 in ISO's spelling, if its column shows whether the day or the month comes first."""
    dates = [date for cell in cells if has_digit(cell[:1]) and (date := SLASHED_DATE.fullmatch(cell))]
    months = [group for group in (1, 2) if all(int(date[group]) <= 12 for date in dates)]
    if len(months) != 1:
        return {}
    month, day = months[0], 3 - months[0]
    return {date[0]: [(f"{date[3]}-{int(date[month]):02}-{int(date[day]):02}",)] for date in dates}
