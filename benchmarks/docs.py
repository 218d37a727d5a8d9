"""Writes the docs' tables and plots, and the shipped cards' figures, from the results that the benchmarks recorded."""

from collections.abc import Callable

from .paper import plot as paper_plot
from .paper import tables as paper_tables
from .pic import (
    cards,
    command_speed,
    decoders,
    embeddings,
    focus_tables,
    harness,
    images,
    llama_cpp_tables,
    pages,
    peers_tables,
    plot,
    precisions,
    quality_tables,
    segments,
    serving_tables,
    speed_tables,
    store_tables,
    tables,
)

PAGES: dict[str, Callable[[], dict[str, str]]] = {
    "speed.md": lambda: (
        speed_tables.tables() | llama_cpp_tables.tables() | command_speed.tables() | precisions.tables()
    ),
    "pic-results.md": lambda: quality_tables.tables() | peers_tables.tables() | paper_tables.tables(),
    "pic-decoders.md": lambda: decoders.tables() | segments.tables(),
    "pic-embeddings.md": embeddings.tables,
    "pic-files.md": tables.tables,
    "pic-images.md": images.tables,
    "pic-store.md": store_tables.store,
    "pic-answers.md": store_tables.answers,
    "pic-chat.md": store_tables.chat,
    "pic-serving.md": serving_tables.tables,
    "pic-long-texts.md": focus_tables.tables,
    "../README.md": lambda: (
        quality_tables.headlines() | speed_tables.headline() | llama_cpp_tables.headline() | images.headline()
    ),
}


def main() -> None:
    for name, make_tables in PAGES.items():
        page = harness.DOCS / name
        page.write_text(pages.fill(page.read_text(encoding="utf-8"), make_tables()), encoding="utf-8")
    plot.main()
    plot.draw("pic-embeddings", embeddings.curve)
    peers_tables.draw()
    paper_plot.main()
    cards.main()
