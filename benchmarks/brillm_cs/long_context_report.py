"""The table and the figure of the long-context benchmark."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..pic.pages import table
from .harness import COLOURS, DOCS, recorded, tidy
from .long_context import ALONE, LENGTHS

SIZES = {"4 KB": 2**12, "64 KB": 2**16, "1.6 MB": 1_600_000}
KINDS = "Count-Sketch", "Table"
PAIRS = 1000


def _rows(results: dict[str, Any], names: list[str]) -> list[list[str]]:
    return [
        [
            name,
            *(f"{results[name][length]['perplexity']:.1f}" for length in ("120", "1000", "16000")),
            *(f"{results[name][length]['recall']:.0%}" for length in ("120", "1000", "16000")),
        ]
        for name in names
    ]


def tables() -> dict[str, str]:
    results = recorded("long-context")
    names = [ALONE, *(f"{kind}, {size}" for size in SIZES for kind in KINDS)]
    names += [name for name in results["heavy_hitters"] if name not in names]
    header = ["Memory", "Perplexity at 120", "at 1,000", "at 16,000", "Recall at 120", "at 1,000", "at 16,000"]
    return {
        "long-context": table(header, _rows(results["heavy_hitters"], names)),
        "small-networks": table(header, _rows(results["networks"], list(results["networks"]))),
    }


def draw() -> None:
    results, figure = recorded("long-context"), Figure((12, 4.6), layout="constrained")
    (recall, perplexity), shared = figure.subplots(1, 2), results["heavy_hitters"]
    sizes, shares = zip(*results["estimates"].items(), strict=True)
    recall.plot(list(map(int, sizes)), shares, "--", color=COLOURS[0], label="Count-Sketch, read with no model")
    for colour, kind in zip(COLOURS, KINDS, strict=False):
        curves = [shared[f"{kind}, {size}"] for size in SIZES]
        recall.plot(list(SIZES.values()), [curve["1000"]["recall"] for curve in curves], "o-", color=colour, label=kind)
        for size, curve, line in zip(SIZES, curves, (":", "--", "-"), strict=True):
            values = [at["perplexity"] for at in curve.values()]
            perplexity.plot(LENGTHS, values, "o", linestyle=line, color=colour, label=f"{kind}, {size}")
    for colour, marker, (name, curve) in zip(COLOURS[2:], "sx", results["networks"].items(), strict=False):
        recall.plot(SIZES["4 KB"], curve["1000"]["recall"], marker, color=colour, markersize=9, label=name)
    bound = PAIRS * math.log(results["vocab_size"] ** 2 / PAIRS)
    recall.axvline(bound, color="grey", linestyle=":", label="k·ln(n/k) cells of one byte")
    recall.set(xscale="log", xlabel="size of the memory", title="Planted pairs recalled after 1,000 tokens")
    recall.set_xticks(list(SIZES.values()), list(SIZES))
    recall.yaxis.set_major_formatter(PercentFormatter(1))
    perplexity.plot(LENGTHS, [at["perplexity"] for at in shared[ALONE].values()], "o-", color="grey", label=ALONE)
    perplexity.set(xscale="log", xlabel="position in the text", title="Perplexity of the same tokens")
    perplexity.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
    tidy(recall)
    recall.legend(fontsize=9, loc="upper left", framealpha=1, edgecolor="white")  # over the bound's line
    tidy(perplexity)
    figure.savefig(DOCS / "figures" / "brillm-cs-long-context.png", dpi=110)
