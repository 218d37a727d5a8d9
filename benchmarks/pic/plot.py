"""Draws the docs' figure from the results that the quality and speed benchmarks wrote."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from pic_compressor.results import CONDITIONS

DOCS = Path(__file__).parents[2] / "docs"
OURS, OTHERS = "#2563eb", "#9ca3af"


def bars(axes: Axes, rows: dict[str, tuple[float, float, float]], label: str) -> None:
    """One bar for each (value, low, high), the largest on top."""
    for name, (value, low, high) in sorted(rows.items(), key=lambda row: row[1]):
        colour = OURS if name.startswith("PIC") else OTHERS
        axes.barh(name, value, xerr=[[value - low], [high - value]], color=colour, ecolor="#374151")
        axes.annotate(label.format(value), (high, name), xytext=(4, 0), textcoords="offset points", va="center")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.18)


def main() -> None:
    kv, speed = (json.loads((DOCS / "results" / f"pic-{name}.json").read_text()) for name in ("kv", "speed"))
    names = {**CONDITIONS, "memory": "PIC memory"}
    scores = {names.get(name, name): score for name, score in kv["conditions"].items()}
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained")
    bars(left, {name: (s["f1"]["mean"], s["f1"]["low"], s["f1"]["high"]) for name, s in scores.items()}, "{:.1f}")
    left.set(title=f"Answers at {kv['ratio']:g}x", xlabel=f"F1 on {kv['questions']:,} XQuAD questions, 95% intervals")
    times = {
        (name.capitalize() if "plain" in name or "prefix" in name else f"PIC, {name}"): (t["seconds"], *t["range"])
        for name, t in speed["first_token"].items()
    }
    bars(right, times, "{:.2f} s")
    right.set(title=f"First token after {speed['tokens']:,} tokens", xlabel="Seconds, median and range")
    figure.savefig(DOCS / "figures" / "pic.png", dpi=110)


if __name__ == "__main__":
    main()
