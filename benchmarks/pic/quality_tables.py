"""The tables of the docs' page of PIC results."""

from typing import Any

from pic_compressor import results
from pic_compressor.model.results import interval

from . import harness, strings
from .pages import table
from .targets import ROWS

METHODS = {
    "kv": "PIC `kv`",
    "kv by way of 4x": "PIC `kv`, a 4x memory compressed again",
    "embeddings": "PIC `embeddings`",
    "kvpress": "kvpress (ExpectedAttention)",
    "LLMLingua-2": "LLMLingua-2",
    "truncation": "Truncation",
}
READS = {
    "full_text": "Full text",
    "kv 4": "`kv`, 4x",
    "kv 16": "`kv`, 16x",
    "embeddings 4": "`embeddings`, 4x",
    "truncation": "Truncated to a quarter",
    "no_context": "No context",
}


def targets(sets: dict[str, Any]) -> str:
    rows = []
    for name, row in ROWS.items():
        for title, own in ((title, own[name]) for title, own in sets.items() if name in own):
            f1 = [f"{own['conditions'][key]['f1']['mean']:.1f}" for key in ("memory", "full_text", "no_context")]
            share = interval(own["conditions"]["memory"]["share_of_full_text"], 0)
            rows.append([row.title, f"{title}, {own['questions']:,}", *f1, share, str(row.target)])
    return table(["Memory", "Questions", "F1", "Full text", "No context", "% of full text", "Target"], rows, left=2)


def ratios(f1: dict[str, Any]) -> str:
    columns, controls = sorted(f1["kv"], key=float), f1["controls"]
    rows = [
        [title, *(interval(f1[name][ratio]["f1"], 0) if ratio in f1[name] else "" for ratio in columns)]
        for name, title in METHODS.items()
    ]
    return (
        f"F1 on {f1['questions']} fixed XQuAD questions. The full text gives {interval(controls['full_text']['f1'], 0)}"
        f", and no context {interval(controls['no_context']['f1'], 0)}.\n\n"
    ) + table(["Method", *(f"{ratio}x" for ratio in columns)], rows)


def fidelity(parts: dict[str, Any]) -> dict[str, str]:
    def by_read(part: str, header: list[str], cells: Any) -> str:
        own = parts[part]["conditions"]
        return table(["The decoder reads", *header], ([title, *cells(own[name])] for name, title in READS.items()))

    def replies(own: Any) -> list[str]:
        return [interval(own["holds_answer"]), interval(own["like_text"]), f"{own['words']['mean']:.0f}"]

    def language(own: Any) -> list[str]:
        return [interval(own["perplexity"]), interval(own["reconstruction"])]

    def exact(own: Any) -> list[str]:
        return [
            " / ".join(f"{own[f'{kind} {way}']['mean']:.0f}" for way in ("quoted", "asked")) for kind in strings.KINDS
        ]

    return {
        "replies": by_read("replies", ["Holds the answer, %", "Word F1 with the text's reply", "Words"], replies),
        "language": by_read("language", ["Perplexity of the continuation", "Tokens rebuilt, %"], language),
        "strings": by_read("strings", [kind.capitalize() for kind in strings.KINDS], exact),
    }


def tables() -> dict[str, str]:
    return {
        "targets": targets(harness.recorded("targets")),
        "ratios": ratios(harness.recorded("ratios")),
        **{name: results.table(harness.recorded(name)) for name in ("kv", "kv-zh", "360m")},
        **fidelity(harness.recorded("fidelity")),
    }
