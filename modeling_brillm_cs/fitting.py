"""Fits what mixes a document's counts into a prediction, on evidence from held-out text."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .experts import PAIR_VIEW, READER_WIDTH
from .heavy_hitters import Evidence, Gates
from .sketch_reader import Candidates, SketchReader, with_copies

GATE_STEPS, GATE_BATCH = 1500, 1024
READER_STEPS, READER_BATCH = 2500, 256
FIRST_SHARE = -6.0  # of copies, as a logarithm


def _minimise(
    loss: Callable[..., Tensor], groups: list[dict[str, Any]], columns: tuple[Tensor, ...], steps: int, batch: int
) -> None:
    """`loss` takes random rows of each of `columns`."""
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for rows in tqdm(torch.randint(len(columns[0]), (steps, batch)), desc="Fitting", unit="step", delay=2):
        optimizer.zero_grad()
        loss(*(column.index_select(0, rows) for column in columns)).backward()
        optimizer.step()
        schedule.step()


def fit_table_gates(gates: Gates, evidence: Evidence) -> None:
    steps = min(GATE_STEPS, 50 + len(evidence.features) // 50)  # A small slice is soon learned by heart.
    groups = [{"params": gates.parameters()}]
    _minimise(lambda *columns: -gates(Evidence(*columns)).mean(), groups, evidence, steps, GATE_BATCH)


def fit_reader(reader: SketchReader, candidates: Candidates, descriptions: Tensor) -> None:
    """Held-out text shows most tokens too seldom, so their biases are fitted as a map of (V, any) `descriptions`."""
    to_bias = nn.Parameter(torch.zeros(descriptions.shape[1], READER_WIDTH))
    with torch.no_grad():
        reader.gate_out.bias[-1] = FIRST_SHARE

    def loss(*columns: Tensor) -> Tensor:
        batch = Candidates(*columns)
        token_bias = nn.functional.embedding(batch.tokens, descriptions) @ to_bias
        gate, share = reader.gate(batch.features, batch.signals)
        corrections = reader.corrections(gate, batch.token_features, token_bias.mT)
        scores = with_copies(batch.logs + corrections, share, batch.token_features[:, 1 + PAIR_VIEW])
        return -(scores + batch.log_weights).log_softmax(-1)[:, 0].mean()

    groups: list[dict[str, Any]] = [
        {"params": [*reader.gate_in.parameters(), *reader.gate_out.parameters(), reader.token_weight]},
        {"params": [reader.from_signal.weight], "lr": 0.001, "weight_decay": 1.0},
        {"params": [to_bias], "lr": 0.003},
    ]
    steps = min(READER_STEPS, 50 + len(candidates.tokens) // 64)
    _minimise(loss, [{**group, "betas": (0.9, 0.98)} for group in groups], candidates, steps, READER_BATCH)
    with torch.no_grad():
        reader.token_bias.copy_((descriptions @ to_bias).T)
