"""Prints an answer's evidence: its quote and its place, its confidence, and whether it was cut."""

import json
import os
import textwrap
from dataclasses import asdict
from pathlib import Path

from _brillm_pic.terminal import say, show
from pic_compressor.store import Answer, Quote, Source

OUT_OF_REACH = " (a stored copy: the file is out of reach)"


def show_json(answer: Answer) -> None:
    show(json.dumps(asdict(answer)))


def say_evidence(answer: Answer, document: str | None = None) -> None:
    """`document` stands for the sources' ids, where all are of one file."""
    if answer.is_cut:
        say("(Cut short: it reached a limit, such as --max_new_tokens, or began to loop.)")
    confidence = [] if answer.confidence is None or answer.declined else [f"confidence {answer.confidence:.2f}"]
    if quote := answer.quote:
        first, _, rest = quote.text.expandtabs().partition("\n")
        if quote.text != answer.text:  # or it has just been printed
            say(*(f"  > {line}".rstrip() for line in [first, *textwrap.dedent(rest).splitlines()]))
        label = "Closest passage" if answer.declined else "Source"
        say(f"{label}: {', '.join([*_place(quote, document), *confidence])}{OUT_OF_REACH * quote.out_of_reach}")
        return
    for source in answer.sources:
        where = [*_place(source, document), f"characters {source.start} to {source.end}"]
        say(f"Source: {', '.join(where)}{OUT_OF_REACH * source.out_of_reach}")
    if confidence:
        say(f"(Not checked, as there is no text to quote; {confidence[0]}.)")


def _place(found: Quote | Source, document: str | None) -> list[str]:
    numbers = {"line": found.line if isinstance(found, Quote) else None, "page": found.page, "slide": found.slide}
    place = [f"{unit} {number}" for unit, number in numbers.items() if number]
    return [document or short_path(found.document_id), *place, *[f'under "{found.heading}"'] * bool(found.heading)]


def short_path(name: str) -> str:
    return os.path.relpath(name) if Path(name).is_relative_to(Path.cwd()) else name
