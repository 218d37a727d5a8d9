"""Finds the titles, headers and separate tables in a grid of cells, such as a sheet or a CSV file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_high

Cells = Sequence[str]

NEARBY_ROWS = 20  # so many rows show how wide a table is
YEAR = re.compile(r"(?:19|20)\d\d")
VALUE = re.compile(r"\W{0,3}\d.*|\S*\d\d\S*|\S+@\S+|n/?a|tb[acd]|\W+", re.IGNORECASE | re.DOTALL)


@dataclass
class Part:
    """One table of a grid, as the numbers of its rows. The first of `rows` is its header, if it has one."""

    titles: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)


def split_grid(grid: Sequence[Cells]) -> Iterator[Part]:
    """Every row that holds text is in one part. The last part may be titles alone: the notes under a table."""
    numbers = [number for number, cells in enumerate(grid) if any(cells)]
    part, lone = Part(), list[int]()  # `lone` rows have one cell: a title if a header follows, or else a row
    for index, number in enumerate(numbers):
        cells, below = grid[number], numbers[index + 1 : index + NEARBY_ROWS]
        if not part.rows:
            is_title = _is_title(cells, [grid[row] for row in below], is_apart=number + 1 not in below)
            (part.titles if is_title else part.rows).append(number)
        elif len(_filled(cells)) == 1:
            lone.append(number)
        else:
            titles = _after_gap(lone, part.rows[-1]) or lone
            is_apart = number - part.rows[-1] > len(lone) + 1
            neighbours = [grid[row] for row in (part.rows[-1], *below[:1])] if lone or is_apart else []
            if below and len(part.rows) > 1 and _starts_table(cells, grid[part.rows[0]], neighbours, lone, is_apart):
                yield Part(part.titles, part.rows + lone[: len(lone) - len(titles)])
                part = Part(titles, [number])
            else:
                part.rows += [*lone, number]
            lone = []
    notes = _after_gap(lone, part.rows[-1]) if lone else []
    yield Part(part.titles, part.rows + lone[: len(lone) - len(notes)])
    if notes:
        yield Part(notes)


def has_header(first: Cells, second: Cells) -> bool:
    """A first row is data if it holds a number, and is like the second in every column."""
    has_number = any(_kind(cell) == "value" and re.match(r"\W?\d", cell) for cell in first)
    return not has_number or [*map(_kind, first)] != [*map(_kind, second)]


def join_header(rows: Sequence[Cells]) -> list[str] | None:
    """The columns' names, if the first two rows are one header, whose upper cells each span several columns."""
    if len(rows) < 3 or len(rows[0]) != len(rows[1]) or "value" in map(_kind, rows[1]):
        return None
    upper, lower, first = rows[:3]
    columns = list(zip(upper, lower, first, strict=False))
    is_spanned = any(name and not group for group, name, _ in columns[1:])
    if not is_spanned or not any(name and _kind(cell) == "value" for _, name, cell in columns):
        return None
    names, group = [], ""
    for cell, name in zip(upper, lower, strict=True):
        group = cell or group
        names.append(f"{group} {name}".strip() if name else cell)
    return names


def side_by_side(grid: Sequence[Cells]) -> list[list[Cells]]:
    """The grid, cut at each empty column that parts two tables: they differ in their rows, or share a column's name."""
    used = sorted({column for cells in grid for column in _filled(cells)})
    for index in range(2, len(used) - 1):
        if (edge := used[index]) > used[index - 1] + 1:
            left, right = [cells[:edge] for cells in grid], [cells[edge:] for cells in grid]
            rows = [[n for n, cells in enumerate(side) if len(_filled(cells)) > 1] for side in (left, right)]
            if all(rows) and (rows[0] != rows[1] or set(left[rows[0][0]]) & set(right[rows[1][0]]) - {""}):
                return [left, *side_by_side(right)]
    return [list(grid)]


def _filled(cells: Cells) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell]


def _kind(cell: str) -> str:
    return cell and ("year" if YEAR.fullmatch(cell) else "value" if VALUE.fullmatch(cell) else "name")


def _after_gap(rows: list[int], last: int) -> list[int]:
    """Those of `rows` that an empty row parts from the row `last`."""
    return [row for count, row in enumerate(rows, 1) if row > last + count]


def _is_title(cells: Cells, below: list[Cells], is_apart: bool) -> bool:
    """A title, or a line such as `Printed: | 5 May`, is narrower than the table under it."""
    filled, wide = _filled(cells), [row for row in below if len(_filled(row)) > 1]
    if not wide:
        return len(filled) == 1
    width, first = median_high(len(_filled(row)) for row in wide), _filled(wide[0])[0]
    if len(filled) == 1:  # unless it is the header of two columns, with nothing over the rows' names
        return width > 2 or filled[0] == first or is_apart or "value" not in map(_kind, wide[0])
    is_narrow = is_apart or cells[filled[0]].endswith(":") or (2 * len(filled) <= width and filled[0] == first)
    return len(filled) < width and is_narrow


def _starts_table(cells: Cells, header: Cells, neighbours: list[Cells], titles: list[int], is_apart: bool) -> bool:
    """Whether a row is a new header. Only one after a title or an empty row has `neighbours` to be compared with."""
    if not neighbours or "value" in map(_kind, cells):
        return False
    pairs = (pair for row in neighbours for pair in zip(cells, row, strict=False) if all(pair))
    if any(_kind(cell) != _kind(other) for cell, other in pairs) or set(cells) & set(header) - {""}:
        return True
    return is_apart and (bool(titles) or all(_filled(cells) != _filled(row) for row in (header, neighbours[0])))
