"""The tables of the docs' page on the paper's claims."""

from typing import Any

import numpy as np

from pic_compressor.model.results import interval
from pic_compressor.tasks.inspection import describe

from ..pic import harness
from ..pic.pages import table
from ..pic.speed_tables import spread
from .settings import RATIOS

Run = dict[str, Any]

SETTINGS = {"plain": "Plain form, small decoder", "shipped": "Shipped recipe"}
ARMS = {
    "block": "Block-causal mask",
    "global": "Global mask",
    "pre-trained": "Pre-trained first",
    "longer": "As many more steps of fine-tuning",
}
READS = {
    "full_text": "As text",
    "memory 4": "As memory, 4x",
    "memory 16": "As memory, 16x",
    "truncation": "Their last quarter, as text",
    "no_context": "None",
}


def curve(run: Run) -> tuple[list[int], list[float]]:
    return list(map(int, run["curve"])), list(run["curve"].values())


def steps_to(run: Run, loss: float) -> float:
    """When the curve, drawn with straight lines, first comes down to `loss`."""
    steps, losses = curve(run)
    at = next(i for i, own in enumerate(losses) if own <= loss)
    return float(np.interp(loss, [losses[at], losses[at - 1]], [steps[at], steps[at - 1]])) if at else 0.0


def times_fewer(ours: Run, theirs: Run) -> float:
    """Their steps over ours, to the lowest loss that both reach."""
    loss = max(min(run["curve"].values()) for run in (ours, theirs))
    return steps_to(theirs, loss) / steps_to(ours, loss)


def comparison(arms: dict[str, str], baseline: str) -> str:
    """A cell is the median over seeds, with their range. Steps are compared within a seed, which fixes the data."""
    rows = []
    for setting, title in SETTINGS.items():
        result = harness.recorded(f"paper-{setting}")
        for arm, name in arms.items() if arms.keys() <= result.keys() else ():
            runs = result[arm]
            fewer = [times_fewer(run, result[baseline][seed]) for seed, run in runs.items() if arm != baseline]
            f1 = (spread([run["f1"][str(ratio)] for run in runs.values()], "{:.1f}") for ratio in RATIOS)
            loss = spread([curve(run)[1][-1] for run in runs.values()], "{:.3f}")
            rows.append([title, name, str(len(runs)), loss, spread(fewer), *f1])
    header = ["Setting", "Run", "Seeds", "Last loss", "Times fewer steps", *(f"F1 at {ratio}x" for ratio in RATIOS)]
    return table(header, rows, left=2)


def controls() -> str:
    rows = []
    for setting, title in SETTINGS.items():
        own = harness.recorded(f"paper-{setting}")
        f1 = (f"{own['f1'][key]:.1f}" for key in ("full_text", *(f"truncation {r}" for r in RATIOS), "no_context"))
        rows.append([title, f"{own['steps']} of {own['batch']}", str(own["questions"]), *f1])
    truncated = (f"Truncated, {ratio}x" for ratio in RATIOS)
    return table(["Setting", "Steps, passages each", "Questions", "F1, full text", *truncated, "No context"], rows)


def cosines() -> str:
    rows = []
    for setting, title in SETTINGS.items():
        for arm in ("block", "global"):
            found = [run["cosines"] for run in harness.recorded(f"paper-{setting}")[arm].values()]
            rows.append([title, ARMS[arm], describe({key: np.mean([own[key] for own in found]) for key in found[0]})])
    return table(["Setting", "Run", "Cosines between slots"], rows, left=3)


def gsm8k() -> str:
    conditions = harness.recorded("paper-gsm8k")["conditions"]
    rows = [
        [
            title,
            interval(own["accuracy"], 0),
            f"{own['format']['mean']:.0f}",
            f"{own['loss']['mean']:.3f}",
            interval(own["gain"], 3),
        ]
        for name, title in READS.items()
        for own in [conditions[name]]
    ]
    return table(["Demonstrations", "Solved, %", "Ends in `####`, %", "Solution's loss", "Below none's"], rows)


def tables() -> dict[str, str]:
    return {
        "controls": controls(),
        "masks": comparison({arm: ARMS[arm] for arm in ("block", "global")}, baseline="global"),
        "cosines": cosines(),
        "pretraining": comparison(
            {"block": "Fine-tuning alone"} | {arm: ARMS[arm] for arm in ("pre-trained", "longer")}, "block"
        ),
        "gsm8k": gsm8k(),
    }
