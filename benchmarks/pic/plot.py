"""Draws a figure of the docs."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from . import harness


def logarithmic_x(axes: Axes, ticks: list[int], form: str) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [form.format(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def draw(name: str, *panels: Callable[[Axes], None]) -> None:
    figure = Figure(figsize=(11 if len(panels) > 1 else 8, 4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes)
    figure.savefig(harness.DOCS / "figures" / f"{name}.png", dpi=110)
