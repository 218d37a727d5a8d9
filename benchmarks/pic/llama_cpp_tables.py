"""The tables of our speed beside llama.cpp's."""

import statistics
from typing import Any

from . import harness
from .pages import prose, table

ROWS = {  # by our figure: llama.cpp's, and a title
    "short": ("short", "Decoding from a short prompt, tokens/s"),
    "decode": ("decode", "Decoding after {tokens:,} tokens, tokens/s"),
    "stored": ("stored", "First token from a stored state, s"),
    "scratch_lone": ("scratch", "First token from the text, lone segments, s"),
    "scratch_in_context": ("scratch", "First token from the text, segments in context, s"),
}
RATES = ("short", "decode")
WEIGHTS = {"F16": "exact", "Q8_0": "8 bits"}


def rows(precision: str, result: dict[str, Any]) -> list[list[str]]:
    lines = []
    for figure, (peer_figure, title) in ROWS.items():
        ours, theirs = statistics.median(result["pic"][figure]), statistics.median(result["llama.cpp"][peer_figure])
        cells = [f"{1 / own if figure in RATES else own:.3g}" for own in (ours, theirs)]
        chosen = result["chosen"][peer_figure]
        build = chosen["build"] + (", flash" if chosen["flash"] else "")
        lines.append([title.format(**result), WEIGHTS[precision], build, *cells, f"{gain(result, figure):.2f}"])
    return lines


def section(decoder: str, results: dict[str, Any]) -> str:
    first = next(iter(results.values()))
    lead = "**{0}** at {1:,} tokens. {device} ({instructions}), {threads} threads, ours in {dtype}.".format(
        decoder, first["tokens"], **first["hardware"]
    )
    header = ["Figure", "Weights", "llama.cpp's best", "PIC, 4x", "llama.cpp", "Times as fast"]
    lines = [line for precision, result in results.items() for line in rows(precision, result)]
    return f"{prose(lead)}\n\n{table(header, lines, left=3)}"


def headline() -> dict[str, str]:
    results = harness.recorded("llama-cpp")["SmolLM2-135M-Instruct"]

    def gains(figure: str) -> str:
        return " and ".join(f"{gain(results[precision], figure):.1f}" for precision in WEIGHTS)

    text = (
        f"Beside llama.cpp's best build, in F16 and in Q8_0, on 135M at {results['F16']['tokens']:,} tokens: the first "
        f"token comes {gains('scratch_in_context')} times as fast from the text and {gains('stored')} from a stored "
        f"state, and decoding is {gains('decode')} times as fast. After a short prompt, decoding is {gains('short')} "
        "times as fast. [Speed](docs/speed.md) also has 1.7B, at a shorter length."
    )
    return {"llama_cpp": prose(text)}


def gain(result: dict[str, Any], figure: str) -> float:
    return statistics.median(result["llama.cpp"][ROWS[figure][0]]) / statistics.median(result["pic"][figure])


def tables() -> dict[str, str]:
    return {"llama_cpp": "\n\n".join(section(*own) for own in harness.recorded("llama-cpp").items())}
