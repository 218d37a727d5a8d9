"""A table, whatever its notation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Span = tuple[int, int]

NOWHERE = (0, 0)


class Row(NamedTuple):
    """A row's characters in the text, and its cells. A malformed row has more cells than its table has columns."""

    start: int
    end: int
    cells: Sequence[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True, eq=False)
class Table:
    """`header` is `NOWHERE` if the rows name their own cells, as in JSON. Columns without a header have empty names."""

    columns: Sequence[str]
    rows: Sequence[Row]
    header: Span = NOWHERE
    title: str = ""

    @property
    def start(self) -> int:
        return self.rows[0].start if self.header == NOWHERE else self.header[0]

    @property
    def end(self) -> int:
        return self.rows[-1].end

    def spell(self, row: Row) -> str:
        """Each cell after its column's name, as a small decoder cannot count columns."""
        if len(row.cells) > len(self.columns):
            return ", ".join(row.cells)
        pairs = zip(self.columns, row.cells, strict=False)
        return "\n".join(f"{column}: {cell}" if column else cell for column, cell in pairs if cell)
