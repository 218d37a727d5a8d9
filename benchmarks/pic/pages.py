"""Markdown tables, and docs pages in which generated text stands between two markers."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, rule, *rows))


def prose(text: str) -> str:
    """One paragraph, or one item of a list, wrapped as the pages are."""
    indent = "  " if text.startswith("- ") else ""
    return textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def fill(page: str, tables: Mapping[str, str]) -> str:
    for name, text in tables.items():
        before, _, after = re.split(f"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", page, maxsplit=1)
        page = f"{before}{text}\n{after}"
    return page
