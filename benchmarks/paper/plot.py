"""Draws the learning curves of the comparisons."""

from functools import partial

from matplotlib.axes import Axes

from ..pic import harness
from ..pic.plot import draw
from .tables import ARMS, SETTINGS, curve

COLOURS = {"block": "#1d4ed8", "global": "#d97706", "pre-trained": "#059669"}


def curves(setting: str, axes: Axes) -> None:
    """A line for each seed."""
    result = harness.recorded(f"paper-{setting}")
    for arm in filter(result.__contains__, COLOURS):
        for number, run in enumerate(result[arm].values()):
            axes.plot(*curve(run), color=COLOURS[arm], linewidth=1.2, alpha=0.8, label=None if number else ARMS[arm])
    axes.set(title=SETTINGS[setting], xlabel="Steps of fine-tuning", ylabel="Loss on held-out answers")
    axes.legend(frameon=False, fontsize=8)


def main() -> None:
    draw("pic-paper", *(partial(curves, setting) for setting in SETTINGS))
