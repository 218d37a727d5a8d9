"""Markdown tables, and docs pages in which generated text stands between two markers."""

import re
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, rule, *rows))


def fill(page: str, tables: Mapping[str, str]) -> str:
    """The page with each table between its markers, `<!-- name -->` and `<!-- end -->`."""
    for name, text in tables.items():
        if len(pieces := re.split(f"(?s)<!-- {name} -->\n.*?(?=<!-- end -->)", page)) != 2:
            raise ValueError(f"The page needs one block named {name}, and has {len(pieces) - 1}.")
        page = f"<!-- {name} -->\n\n{text}\n\n".join(pieces)  # Python-Markdown reads a table only between blank lines
    return page
