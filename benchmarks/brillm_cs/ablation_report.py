"""The ablation's table, in Markdown, and its figure, from the results file."""

import json
import statistics
from collections import defaultdict
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from .ablation import DISTANCES, LENGTHS, SIZES, VARIANTS
from .harness import DOCS, results_file

Groups = dict[tuple[str, int], list[dict[str, Any]]]
COLOURS = {"mean": "#0072b2", "projection": "#999999", "sketch": "#009e73", "learned": "#cc79a7", "hybrid": "#d55e00"}


def grouped(runs: list[dict[str, Any]]) -> Groups:
    """Each variant and size's seeds, in the order of `VARIANTS`."""
    names, groups = [variant[0] for variant in VARIANTS], defaultdict(list)
    for run in sorted(runs, key=lambda run: (names.index(run["name"]), run["size"])):
        groups[run["name"], run["size"]].append(run)
    return dict(groups)


def mean(runs: list[dict[str, Any]], key: str, index: int | None = None) -> float:
    return statistics.mean(run[key] if index is None else run[key][index] for run in runs)


def table(groups: Groups, controls: dict[str, list[float]]) -> str:
    def score(runs: list[dict[str, Any]], key: str, index: int) -> str:
        spread = f" ± {statistics.stdev(run[key][index] for run in runs):.1f}" if len(runs) > 1 else ""
        return f"{mean(runs, key, index):.1f}{spread}"

    lengths = [f"Length {length}" for length in LENGTHS]
    rows = [
        ["Model", "State", *lengths, f"Held-out, {LENGTHS[1]}", "Recall 1 / 4 back", "Consistency error", "Near zero"]
    ]
    rows.append(["---", *["---:"] * 7])
    for (name, size), runs in groups.items():
        recall = " / ".join(f"{mean(runs, 'recall', DISTANCES.index(distance)):.0%}" for distance in (1, 4))
        scores = score(runs, "validation", 0), score(runs, "validation", 1), score(runs, "held_out", 1)
        rows.append(
            [name, str(size), *scores, recall, f"{mean(runs, 'consistency'):.3f}", f"{mean(runs, 'near_zero'):.0%}"]
        )
    rows += [[name, "", *(f"{value:.1f}" for value in values), *[""] * 4] for name, values in controls.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw_perplexity(axes: Axes, groups: Groups, bigrams: float) -> None:
    shown = {key: runs for key, runs in groups.items() if key[0] != "published"}
    for y, ((name, _), runs) in enumerate(shown.items()):
        colour, values = COLOURS[name.split()[0].strip(",")], [mean(runs, "validation", index) for index in (0, 1)]
        axes.plot(values, [y, y], color=colour, linewidth=1)
        axes.plot(values[0], y, "o", color=colour, markerfacecolor="white")
        axes.plot(values[1], y, "o", color=colour)
    axes.plot([], "o", color="black", markerfacecolor="white", label=f"length {LENGTHS[0]}, as trained")
    axes.plot([], "o", color="black", label=f"length {LENGTHS[1]}")
    axes.axvline(bigrams, color="black", linestyle=":", linewidth=1, label="the bigram prior alone")
    axes.set_yticks(range(len(shown)), [f"{name} ({size})" for name, size in shown])
    published = " and ".join(f"{mean(groups['published', SIZES[0]], 'validation', index):.0f}" for index in (0, 1))
    axes.set(xlabel=f"perplexity (the published model is off the scale, at {published})", title="Lower is better")
    axes.invert_yaxis()
    axes.legend(loc="center right", framealpha=1)


def draw_recall(axes: Axes, groups: Groups, chance: float) -> None:
    for (name, size), runs in groups.items():
        if name == "published" or (name in COLOURS and size == SIZES[-1]):
            values = [mean(runs, "recall", index) for index in range(len(DISTANCES))]
            axes.plot(DISTANCES, values, "o-", color=COLOURS.get(name, "black"), markersize=4, label=f"{name} ({size})")
    axes.axhline(chance, color="black", linestyle=":", linewidth=1, label="always the commonest token")
    axes.set_xscale("symlog", linthresh=4)
    axes.set_xticks(DISTANCES, map(str, DISTANCES))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="tokens back", xlim=(-0.2, 27), title="Tokens that a linear probe recalls from the state")
    axes.legend(frameon=False)


def main() -> None:
    results = json.loads(results_file("ablation").read_text())
    groups, figure = grouped(results["runs"]), Figure((12, 5.5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(5, 4))
    draw_perplexity(left, groups, results["controls"]["Kneser-Ney 2-grams"][0])
    draw_recall(right, groups, results["recall_of_the_commonest_token"])
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.savefig(DOCS / "figures" / "brillm-cs-ablation.png", dpi=110)
    print(table(groups, results["controls"]))


if __name__ == "__main__":
    main()
