"""Whether a solver can recover a text from each memory's state alone.

A text is a sparse vector x, with a 1 for each (position, token) that it has, and a linear memory's state is Φx. Each
token has a fixed random energy. Orthogonal matching pursuit is given Φ and the state, and must name every token.
"""

import argparse
import math
import warnings
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.linear_model import orthogonal_mp
from torch import Tensor

from modeling_brillm_cs import BrillmCsConfig
from modeling_brillm_cs.count_sketch import CountSketch
from modeling_brillm_cs.memories import MEMORIES

from ..pic.pages import table
from .harness import COLOURS, DOCS, recorded, results_file, save_results, tidy

LENGTH, VOCABULARY, WIDTH, TEXTS = 16, 128, 32, 50
SIZES = (32, 64, 128, 256, 512, 1024, 2048)
COUNT_SKETCH = "Count-Sketch"
BOUND = LENGTH * math.log(VOCABULARY)  # k·ln(n/k), for k tokens among n pairs of a position and a token


@torch.no_grad()
def energy_memory_matrix(name: str, size: int, energies: Tensor) -> Tensor:
    """Φ, (size, LENGTH · VOCABULARY). Row i of the batch is the state when only the i-th input number is 1."""
    recent = min(LENGTH, max(1, size // WIDTH // 2))  # The hybrid keeps exact energies in half of its numbers.
    sizes: dict[str, Any] = {"memory_size": size, "recent_steps": recent, "max_positions": LENGTH}
    memory = MEMORIES[name](BrillmCsConfig(memory=name, hidden_size=WIDTH, sketch_matrix="rademacher", **sizes))
    memory.reset_parameters()
    states = torch.zeros(LENGTH * WIDTH, size)
    for position, inputs in enumerate(torch.eye(len(states)).split(WIDTH, dim=1)):
        states = memory(states, inputs, torch.full((len(states),), position))
    return (energies @ states.view(LENGTH, WIDTH, size)).flatten(0, 1).T


def count_sketch_matrix(size: int) -> Tensor:
    """Each token is written in an empty sketch, with its position as the context that chooses its cells."""
    columns = torch.arange(LENGTH * VOCABULARY)
    sketch = CountSketch.empty(
        BrillmCsConfig(vocab_size=VOCABULARY, count_sketch_bytes=size), len(columns), columns.device
    )
    sketch.recent[:] = columns[:, None] // VOCABULARY
    sketch.advance(columns[:, None] % VOCABULARY, torch.ones(len(columns), 1, dtype=torch.bool), read=False)
    return sketch.cells.float().T


def recovered(matrix: Tensor, texts: Tensor) -> float:
    """The share of `texts` of which every token is found. They hold the numbers of their columns."""
    matrix = matrix.double()
    states, unit = matrix[:, texts].sum(-1), matrix / matrix.norm(dim=0).clamp(min=1e-300)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # It stops early where columns depend on each other.
        found = orthogonal_mp(unit.numpy(), states.numpy(), n_nonzero_coefs=LENGTH)
    return round(float((torch.from_numpy(found).T.gather(1, texts) != 0).all(1).float().mean()), 2)


def tables() -> dict[str, str]:
    rows = [
        [name, *(f"{shares[str(size)]:.0%}" if str(size) in shares else "" for size in SIZES)]
        for name, shares in recorded("recovery")["recovered"].items()
    ]
    return {"recovery": table(["Numbers in the state", *(f"{size:,}" for size in SIZES)], rows)}


def draw() -> None:
    figure = Figure((7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for number, (name, shares) in enumerate(recorded("recovery")["recovered"].items()):
        size = 12 - 2 * number  # so that curves which coincide all show
        axes.plot(
            list(map(int, shares)), list(shares.values()), "o-", label=name, color=COLOURS[number], markersize=size
        )
    axes.axvline(BOUND, color="grey", linestyle=":", label="k·ln(n/k)")
    axes.set(xscale="log", xlabel="numbers in the state", title=f"Texts of {LENGTH} tokens that are recovered exactly")
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes)
    figure.savefig(DOCS / "figures" / "brillm-cs-recovery.png", dpi=110)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    energies = torch.randn(VOCABULARY, WIDTH)
    texts = torch.randint(VOCABULARY, (TEXTS, LENGTH)) + torch.arange(LENGTH) * VOCABULARY
    shares = {
        name: {size: recovered(energy_memory_matrix(name, size, energies), texts) for size in SIZES}
        for name in ("mean", "sketch", "hybrid", "projection")
    }
    shares[COUNT_SKETCH] = {size: recovered(count_sketch_matrix(size), texts) for size in SIZES if size >= 256}
    save_results(results_file("recovery"), {"texts": TEXTS, "recovered": shares})


if __name__ == "__main__":
    main()
