"""The docs' figures on the paper's claims."""

from typing import Any

import numpy as np

from ..pic import harness
from ..pic.pages import prose, table
from ..pic.speed_tables import spread
from .settings import RATIOS

Run = dict[str, Any]

SETTINGS = {"plain": "Plain form, small decoder", "shipped": "Shipped recipe"}
ARMS = {
    "block": "Block-causal mask",
    "global": "Global mask",
    "pre-trained": "Pre-trained first",
    "longer": "Fine-tuned longer",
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


def comparison() -> str:
    """Steps are compared within a seed, which fixes the data."""
    rows, ratio = [], RATIOS[0]
    for setting in SETTINGS:
        result = harness.recorded(f"paper-{setting}")
        for arm in filter(result.__contains__, ARMS):
            f1 = spread([run["f1"][str(ratio)] for run in result[arm].values()], "{:.0f}")
            fewer = [times_fewer(run, result["block"][seed]) for seed, run in result[arm].items()]
            rows.append([setting, ARMS[arm], f1, "" if arm == "block" else f"{np.median(fewer):.2f}"])
    return table(["Setting", "Run", f"F1 at {ratio}x", "Times fewer steps"], rows, left=2)


def controls() -> str:
    sentences = []
    for setting in SETTINGS:
        own = harness.recorded(f"paper-{setting}")
        f1 = own["f1"]
        sentences.append(
            f"In the {setting} setting ({len(own['block'])} seeds, {own['steps']} steps, {own['questions']} "
            f"questions) the text gives {f1['full_text']:.0f} and truncation {f1[f'truncation {RATIOS[0]}']:.0f}."
        )
    return " ".join(sentences)


def cosines() -> str:
    result = harness.recorded("paper-plain")
    block, wide = (np.mean([run["cosines"]["below_0"] for run in result[arm].values()]) for arm in ("block", "global"))
    return f"As in the paper, the block mask leaves fewer plain slots opposed: {block:.1%} of pairs against {wide:.1%}."


def gsm8k() -> str:
    result = harness.recorded("paper-gsm8k")
    gain = {name: f"{own['gain']['mean']:.3f}" for name, own in result["conditions"].items()}
    solved = max(own["accuracy"]["mean"] for own in result["conditions"].values())
    return (
        f"On {result['problems']} GSM8K problems (Cobbe et al. 2021; MIT), worked examples lower the solution's loss "
        f"by {gain['full_text']} as text, {gain['memory 4']} at 4x, {gain['memory 16']} at 16x and "
        f"{gain['truncation']} cut to a quarter. At most {solved:.0f}% are solved."
    )


def tables() -> dict[str, str]:
    return {"paper": "\n\n".join([comparison(), prose(f"{controls()} {cosines()}"), prose(gsm8k())])}
