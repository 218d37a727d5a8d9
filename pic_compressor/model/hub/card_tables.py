"""An evaluation's results as a Markdown table, for the terminal and for model cards."""

from collections.abc import Mapping
from typing import Any

CONDITIONS = {
    "memory": "Memory",
    "full_text": "Full text",
    "truncation": "Truncated to the same budget",
    "other_memory": "Another document's memory",
    "no_context": "No context",
}
METRICS = {  # heading, decimals
    "f1": ("F1", 1),
    "exact_match": ("Exact match", 1),
    "share_of_full_text": ("% of full-text F1", 1),
    "kl_quotation": ("KL on quotations", 3),
    "kl_continuation": ("KL on the continuation", 3),
}


def interval(score: Mapping[str, float], decimals: int = 1) -> str:
    return "{mean:.{0}f} ({low:.{0}f} to {high:.{0}f})".format(decimals, **score)


def table(result: dict[str, Any]) -> str:
    metrics = {metric: METRICS.get(metric, (metric, 1)) for metric in result["conditions"]["memory"]}
    rows = [["The decoder reads", *(heading for heading, _ in metrics.values())]]
    for name, scores in result["conditions"].items():
        cells = [interval(scores[metric], decimals) for metric, (_, decimals) in metrics.items()]
        rows.append([CONDITIONS.get(name, name), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    unit = "questions" if "questions" in result else "tokens"
    sample = f"{result[unit]:,} {unit} on {result['documents']:,} documents"
    setting = f"`{result['carrier']}` at {result['ratio']:g}x in {result['dtype']}"
    return "\n".join([f"{setting}; {sample}; 95% intervals in brackets.", "", *lines])
