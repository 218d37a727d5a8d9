"""How headings, lists, tables and superscripts are spelled in the text: as in Markdown, but with nothing escaped."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import accumulate

from .grids import join_header, split_grid

NOT_A_POWER = re.compile(r"st|nd|rd|th|ère|er|re|ème|e|TM|\[.*\]|\W*")  # 1st, 2e, a note's [3], ®
ROMAN = [(1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l"), (40, "xl"),
         (10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")]  # fmt: skip


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def starts(texts: Sequence[str]) -> list[int]:
    """The character at which each text starts in their `paragraphs`."""
    return list(accumulate((len(text) + len("\n\n") if text.strip() else 0 for text in texts[:-1]), initial=0))


def one_line(text: str) -> str:
    return " ".join(text.split())


def heading(level: int, text: str) -> str:
    return f"{'#' * level} {one_line(text)}" if text.strip() else ""


def superscript(text: str) -> str:
    """`^6` or `^(n+1)`, so that a power or a footnote's mark never joins the number before it."""
    power = text.strip()
    if NOT_A_POWER.fullmatch(power):
        return text
    return text.replace(power, f"^{power}" if re.fullmatch(r"[-−–+]?\w+|\(.*\)", power) else f"^({power})")


def struck(text: str) -> str:
    return text.replace(text.strip(), f"~~{text.strip()}~~") if text.strip() else text


def label(number: int, style: str) -> str:
    """A list item's number in one of HTML's styles: 1, a, A, i or I."""
    if style not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return f"{number}."
    letters = ""
    if style in "aA":
        while number:
            number, letter = divmod(number - 1, 26)
            letters = chr(ord("a") + letter) + letters
    else:
        for value, numeral in ROMAN:
            count, number = divmod(number, value)
            letters += numeral * count
    return (letters.upper() if style.isupper() else letters) + "."


def item(marker: str, text: str) -> str:
    lines = re.sub(r"\n{2,}", "\n", text)
    return f"{marker} {textwrap.indent(lines, '  ').lstrip()}" if text.strip() else ""


def table(rows: Iterable[Sequence[str]]) -> str:
    """Titles stand as paragraphs, and each table under its own header. One row or one column only lays out its text."""
    cells = [[cell.strip() and cell for cell in row] for row in rows]
    filled = [row for row in cells if any(row)]
    if len(_used_columns(filled)) < 2 or (len(filled) == 1 and any("\n" in cell for cell in filled[0])):
        return paragraphs(cell for row in filled for cell in row)
    blocks = []
    for part in split_grid(cells):
        blocks += [" ".join(filter(None, cells[number])) for number in part.titles]
        lines = [cells[number] for number in part.rows]
        blocks.append(grid([names, *lines[2:]] if (names := join_header(lines)) else lines))
    return paragraphs(blocks)


def grid(rows: Sequence[Sequence[str]]) -> str:
    """One line for each row, under the first as their header."""
    columns = _used_columns(rows)
    lines = [[one_line(row[column]) if column < len(row) else "" for column in columns] for row in rows]
    if len(lines) > 1:
        lines.insert(1, ["---"] * len(columns))
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _used_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    return sorted({column for row in rows for column, cell in enumerate(row) if cell})
