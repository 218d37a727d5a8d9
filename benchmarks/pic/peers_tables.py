"""The table and the plot of PIC beside the strongest ways to shrink a cache."""

from typing import Any

from matplotlib.axes import Axes

from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card_tables import interval

from . import harness, plot
from .pages import prose, table

METHODS = {  # title, colour
    "full_text": ("Full text", "#111827"),
    "kv": ("PIC kv", "#1d4ed8"),
    "KVzip": ("KVzip", "#d97706"),
    "KVgrad": ("KVgrad", "#be123c"),
    "quantized": ("4-bit cache", "#059669"),
    "no_context": ("No context", "#6b7280"),
}
Rows = dict[str, dict[str, Any]]


def scores(row: dict[str, Any]) -> list[list[float]]:
    return [list(map(float, line.split())) for line in row["f1"]]


def lead_over(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    """The difference in F1, question by question, with its interval."""
    differences = harness.differences(scores(ours), scores(theirs))
    return summarize({"lead": {"f1": differences}})["lead"]["f1"]


def figures(result: dict[str, Any]) -> Rows:
    """Each finished row. One with no ratio in its name is compared with ours at 4x."""
    rows = {name: row for name, row in result["rows"].items() if len(row["f1"]) == result["documents"]}
    found = summarize({name: {"f1": scores(row)} for name, row in rows.items()})
    seconds = result.get("time", {}).get("seconds", {})
    for name, own in found.items():
        own["method"], _, own["ratio"] = name.partition(" ")
        own["bytes"] = rows[name]["bytes"] / result["tokens"]
        if name in seconds:
            own["time"] = seconds[name] / seconds["full_text"]
        if own["method"] not in ("kv", "no_context") and (ours := rows.get(f"kv {own['ratio'] or 4}")):
            own["lead"] = lead_over(ours, rows[name])
    return dict(sorted(found.items(), key=lambda item: list(METHODS).index(item[1]["method"])))


def tables() -> dict[str, str]:
    result, lines = harness.recorded("peers"), []
    for own in figures(result).values():
        title = METHODS[own["method"]][0] + (f", {own['ratio']}x" if own["ratio"] else "")
        lines.append(
            [
                title,
                interval(own["f1"]),
                interval(own["share_of_full_text"], 0),
                interval(own["lead"]) if "lead" in own else "",
                f"{own['bytes']:,.0f}",
                f"{own['time']:.2f}" if "time" in own else "",
            ]
        )
    header = ["Method", "F1", "% of text", "PIC's lead in F1", "Bytes a token", "Time, in prefills"]
    method = (
        f"{result['questions']} XQuAD questions on {result['documents']} paragraphs, read by "
        f"{result['decoder'].split('/')[-1]} with the shipped task prompt. Brackets are 95% intervals over paragraphs, "
        "paired for shares and leads. A lead is at the same ratio, or at 4x over the text and the 4-bit cache. Every "
        "number counts as 16 bits, but the 4-bit cache's codes; its scales and zeros count, and so do the numbers that "
        "place PIC's cells. The template's opening is kept exactly by all, and not counted. KVzip and KVgrad are from "
        "kvpress {kvpress}. The 4-bit cache is transformers' with HQQ, its keys grouped along the tokens."
    ).format(**result["versions"])
    if timed := result.get("time"):
        method += (
            " Time is that from text to cache, over the plain decoder's prefill, on {0} paragraphs in one run: "
            "{device}, {threads} threads, {dtype}.".format(timed["documents"], **timed["hardware"])
        )
    if len({row["prompt"] for row in result["rows"].values()}) > 1:
        method += " The rows were not all measured with one task prompt."
    return {"peers": f"{table(header, lines)}\n\n{prose(method)}"}


def panel(axes: Axes, rows: Rows, key: str) -> None:
    for method, (title, colour) in METHODS.items():
        own = [row for row in rows.values() if row["method"] == method and row.get(key)]
        if not own:
            continue
        xs, means = [row[key] for row in own], [row["f1"]["mean"] for row in own]
        errors = [[abs(row["f1"][end] - row["f1"]["mean"]) for row in own] for end in ("low", "high")]
        bars = axes.errorbar(xs, means, errors, color=colour, label=title, linewidth=1.2, elinewidth=0.5, capsize=2)
        bars.lines[0].set(marker="o", markersize=5)
        for x, mean, row in zip(xs, means, own, strict=True):
            if row["ratio"] and (key == "time" or method == "kv"):
                axes.annotate(f"{row['ratio']}x", (x, mean), (6, 4), "data", "offset points", color=colour, fontsize=8)
    for name in harness.CONTROLS:
        axes.axhline(rows[name]["f1"]["mean"], color=METHODS[name][1], linewidth=0.8, linestyle=":")
    level = rows["no_context"]["f1"]["mean"]
    axes.annotate("No context", (0.02, level), (0, 3), ("axes fraction", "data"), "offset points", fontsize=8)
    axes.set(ylabel="F1", ylim=(0, None))


def draw() -> None:
    result = harness.recorded("peers")
    rows = figures(result)

    def by_bytes(axes: Axes) -> None:
        panel(axes, rows, "bytes")
        plot.logarithmic_x(axes, [round(rows["full_text"]["bytes"] / ratio) for ratio in (16, 8, 4, 2, 1)], "{:,}")
        axes.set(title=f"{result['questions']} XQuAD questions", xlabel="Bytes for each token of text")
        axes.legend(frameon=False, fontsize=8, loc="center right")

    def by_time(axes: Axes) -> None:
        panel(axes, rows, "time")
        axes.set(title="The same, by the time to compress", xlabel="Multiples of a plain prefill", xlim=(0, None))

    plot.draw("pic-peers", by_bytes, by_time)
