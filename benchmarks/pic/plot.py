"""Draws the docs' figures from the results that the benchmarks wrote."""

import statistics
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from . import harness
from .speed_tables import Runs

STYLES = {  # label, colour
    "kv": ("PIC kv", "#1d4ed8"),
    "embeddings": ("PIC embeddings", "#60a5fa"),
    "plain": ("Plain decoder", "#111827"),
    "kvpress": ("kvpress", "#d97706"),
    "LLMLingua-2": ("LLMLingua-2", "#059669"),
    "truncation": ("Truncation", "#9ca3af"),
}
NEEDLE_STYLES = {
    "paragraph": ("Its paragraph alone, as text", "#111827"),
    "text": ("Retrieval, read as text", "#059669"),
    "memory": ("Retrieval, read as memory", "#1d4ed8"),
    "hierarchy": ("The whole book in 2,048 slots", "#d97706"),
}


def line(axes: Axes, points: dict[float, tuple[float, float, float]], method: str, **style: Any) -> None:
    """`points` holds (value, low, high) at each x."""
    label, colour = STYLES[method]
    xs = sorted(points)
    values, lows, highs = zip(*(points[x] for x in xs), strict=True)
    axes.plot(xs, values, **{"marker": "o", "markersize": 4, "color": colour, "label": label, **style})
    axes.fill_between(xs, lows, highs, color=colour, alpha=0.12, linewidth=0)


def logarithmic_x(axes: Axes, ticks: list[int], form: str) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [form.format(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def quality(axes: Axes) -> None:
    f1 = harness.recorded("ratios")
    for method in filter(f1.__contains__, STYLES):
        line(
            axes, {float(r): (s["f1"]["mean"], s["f1"]["low"], s["f1"]["high"]) for r, s in f1[method].items()}, method
        )
    for name, label in (("full_text", "Full text"), ("no_context", "No context")):
        axes.axhline(level := f1["controls"][name]["f1"]["mean"], color="#111827", linewidth=0.8, linestyle=":")
        axes.annotate(
            label,
            (0.85 if name == "full_text" else 0.5, level),
            (0, -11 if name == "no_context" else 3),
            ("axes fraction", "data"),
            "offset points",
        )
    logarithmic_x(axes, sorted(map(int, f1["kv"])), "{}x")
    title = f"{f1['questions']} XQuAD questions, each on one paragraph"
    axes.set(title=title, xlabel="Compression", ylabel="F1", ylim=(0, 65))
    axes.legend(frameon=False, fontsize=8, loc="center", bbox_to_anchor=(0.5, 0.56))


def by_length(axes: Axes, key: str, scale: float = 1, only: tuple[str, ...] = (), **style: Any) -> None:
    runs = Runs(harness.recorded("speed")["runs"])
    lengths = sorted({tokens for method, tokens, _, _ in runs.cases() if method == "plain"})
    for method in only or STYLES:
        rounds = {tokens: [value * scale for value in runs.values(key, method, tokens)] for tokens in lengths}
        if all(rounds.values()):
            line(axes, {x: (statistics.median(own), min(own), max(own)) for x, own in rounds.items()}, method, **style)
    logarithmic_x(axes, lengths, "{:,}")
    axes.set_xlabel("Tokens of context")


def first_token(axes: Axes) -> None:
    by_length(axes, "scratch")
    by_length(axes, "stored", only=("plain",), linestyle="--", label="Reused prefix cache")
    by_length(axes, "stored", only=("kv",), linestyle="--", label="Stored PIC kv memory")
    axes.set(title="Time to the first token, at 4x", ylabel="Seconds (solid lines include compression)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, fontsize=8, loc="upper left", ncols=2)
    axes.set_ylim(top=axes.get_ylim()[1] * 4)


def needle(axes: Axes) -> None:
    result = harness.recorded("needle")
    for offset, (name, (label, colour)) in enumerate(NEEDLE_STYLES.items()):
        counts = result["found_and_asked"][name]
        depths, shares = (
            [int(depth) + 1.8 * offset - 2.7 for depth in counts],
            [100 * a / b for a, b in counts.values()],
        )
        found, asked = map(sum, zip(*counts.values(), strict=True))
        axes.bar(depths, shares, 1.8, color=colour, label=f"{label}: {found} of {asked}")
    axes.set(
        xlabel=f"Depth in a book of {result['words']:,} words, %", ylabel="Facts found, %", xticks=range(0, 101, 10)
    )
    axes.legend(frameon=False, fontsize=8, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


def draw(name: str, *panels: Any) -> None:
    figure = Figure(figsize=(11 if len(panels) > 1 else 8, 4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes)
    figure.savefig(harness.DOCS / "figures" / f"{name}.png", dpi=110)


def main() -> None:
    def decoding(axes: Axes) -> None:
        by_length(axes, "decode")
        axes.set(title="Decoding, at 4x", ylabel="Tokens a second", ylim=(0, None))
        axes.legend(frameon=False, fontsize=8)

    def memory(axes: Axes) -> None:
        by_length(axes, "peak", 1e-6)
        axes.set(title="Peak memory above the weights, at 4x", ylabel="MB", ylim=(0, None))

    draw("pic", quality, first_token)
    draw("pic-decoding", decoding, memory)
    draw("pic-needle", needle)
