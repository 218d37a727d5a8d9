"""Finds every benchmark that has `tables()` or `draw()`, and puts what they give into the docs."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import harness, pages
from .headlines import headlines

NOT_BENCHMARKS = ("worker", "plot")  # workers run in their peers' environments


def functions(name: str) -> list[Callable[[], Any]]:
    """Each benchmark's function of that name."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f".{name}", __package__) for name in names if not name.endswith(NOT_BENCHMARKS)]
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def all_tables() -> dict[str, str]:
    return {name: text for tables in functions("tables") for name, text in tables().items()}


PAGES = {harness.DOCS / "pic-results.md": all_tables, harness.DOCS.parent / "README.md": headlines}


def main() -> None:
    for page, make_tables in PAGES.items():
        page.write_text(pages.fill(page.read_text(encoding="utf-8"), make_tables()), encoding="utf-8")
    for draw in functions("draw"):
        draw()
