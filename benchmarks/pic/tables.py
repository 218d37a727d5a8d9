"""Lookups in real and made-up tables of every notation, through `MemoryStore.ask`.

`--data` is JSON Lines, each `{"rows": [header, row, ...]}`. The lookup was developed on the first half of
WikiTableQuestions' tables, so only the second half of the file is used. A run that is stopped goes on from there.
"""

import gzip
import io
import json
import random
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import xlsxwriter

from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.files import load_stream

from . import harness
from .pages import table
from .table_questions import NOTATIONS, Case, Grid, absent_orders, is_usable, lookups, order_questions, orders

SIZES = (10, 1000, 10_000)
REAL, ABSENT, CONTROL = "Real tables", "Absent values, declined", "Control: the decoder reads the real table"


def sheet(grid: Grid) -> str:
    """The text of an Excel file that has the table under a title."""
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True, "strings_to_formulas": False}) as book:
        cells = book.add_worksheet()
        for number, row in enumerate([["Export"], [], *grid]):
            cells.write_row(number, 0, row)
    return load_stream(io.BytesIO(file.getvalue()), "The sheet").text


def real_tables(path: Path) -> list[Grid]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        grids = [json.loads(line)["rows"] for line in lines]
    return list(filter(is_usable, grids[len(grids) // 2 :]))


def asker(model: PicCompressorModel, text: str) -> Callable[[str], str]:
    """Asks a store that holds the text, under an id that says nothing of its kind."""
    store = MemoryStore(None, model, compress=False, embedder="none")
    store.add("document", text)
    return lambda question: "" if (answer := store.ask(question)).declined else answer.text


def outcomes(cases: Iterable[Case], ask: Callable[[str], str]) -> Counter[str]:
    """An answer is right only if it is the cell, character for character. An empty one is declined."""
    answers = ((ask(question), cell) for question, cell in cases)
    return Counter("right" if answer == cell else "wrong" if answer else "declined" for answer, cell in answers)


def measure(model: PicCompressorModel, notation: str, grids: list[Grid], count: int) -> dict[str, Any]:
    write, rng = NOTATIONS.get(notation, sheet), random.Random(notation)
    result: dict[str, Any] = {name: Counter() for name in (REAL, CONTROL, ABSENT)}
    for number, grid in enumerate(rng.sample(grids, count)):
        text, cases = write(grid), lookups(grid, 4, rng)
        result[REAL] += outcomes(cases, asker(model, text))
        if number % 2:
            result[CONTROL] += outcomes(cases[:1], partial(model.ask, context=text))
    for size in SIZES:
        grid = orders(size, rng)
        ask, cases = asker(model, write(grid)), lookups(grid, count, rng) + order_questions(grid, count, rng)
        result[ABSENT] += outcomes(absent_orders(2, rng), ask)
        result[f"{size:,} rows"] = outcomes(cases, ask)
    return result


def docs_table(result: dict[str, Any]) -> str:
    columns = [REAL, *(f"{size:,} rows" for size in SIZES), ABSENT, CONTROL]
    rows = {name: [Counter(found[column]) for column in columns] for name, found in result["notations"].items()}
    rows["All"] = [sum(counts, Counter[str]()) for counts in zip(*rows.values(), strict=True)]

    def cell(column: str, counts: Counter[str]) -> str:
        wrong = f" ({counts['wrong']} wrong)" if counts["wrong"] else ""
        return f"{counts['declined' if column == ABSENT else 'right']} of {counts.total()}{wrong}"

    return table(["Notation", *columns], ([name, *map(cell, columns, counts)] for name, counts in rows.items()))


def tables() -> dict[str, str]:
    return {"lookups": docs_table(harness.recorded("tables"))}


def main() -> None:
    parser = harness.options(__doc__, "tables")
    parser.add_argument("--tables", type=int, default=8, help="real ones for each notation")
    options = parser.parse_args()
    model, grids = PicCompressorModel.from_pretrained(options.model), real_tables(Path(options.data))
    for notation in (*NOTATIONS, "Excel, under a title"):
        if notation not in harness.load(options.json).get("notations", {}):
            harness.keep(options.json, "notations", notation, measure(model, notation, grids, options.tables))
    print(docs_table(harness.load(options.json)))


if __name__ == "__main__":
    main()
