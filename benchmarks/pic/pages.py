"""Markdown tables, and docs pages in which generated text stands between two markers."""

import re
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, rule, *rows))


def fill(page: str, tables: Mapping[str, str]) -> str:
    for name, text in tables.items():
        before, _, after = re.split(f"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", page, maxsplit=1)
        page = f"{before}{text}\n{after}"
    return page
