"""Writes the tables and figures of docs/brillm-cs-results.md from the results that the benchmarks recorded."""

from ..pic.pages import fill
from . import baselines, bits_per_byte, long_context_report, recovery, speed
from .harness import DOCS

PAGE = DOCS / "brillm-cs-results.md"


def filled_page() -> str:
    benchmarks = baselines, bits_per_byte, long_context_report, recovery, speed
    tables = {name: text for benchmark in benchmarks for name, text in benchmark.tables().items()}
    return fill(PAGE.read_text(encoding="utf-8"), tables)


if __name__ == "__main__":
    PAGE.write_text(filled_page(), encoding="utf-8")
    long_context_report.draw()
    recovery.draw()
