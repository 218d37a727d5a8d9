"""AdamW for the dense parameters, and row-wise Adagrad for the rows of the table that a step touched."""

from typing import Any

import torch
from torch import Tensor

from ..backend import kernels_for
from ..edges import chunk_size
from .objective import RowGradients

INITIAL_SQUARES = 300.0  # About six tokens' worth of squared gradient, which keeps a rare edge's first steps small.


@torch.no_grad()
def update_rows(table: Tensor, squares: Tensor, factors: RowGradients, rate: float, decay: float) -> None:
    """For each touched row: G = gradient + decay · W;  squares += ‖G‖²;  W -= rate · G / √squares."""
    if kernels := kernels_for(table):
        kernels.update_rows(table, squares, factors, rate, decay)
        return
    touched, places = factors.rows.unique(return_inverse=True)
    summed = table[touched].mul_(decay)
    inputs = torch.nn.functional.pad(factors.signals, (0, 1), value=1.0)
    for pairs in places.argsort().split(chunk_size(table, table.shape[1:].numel())):
        summed.index_add_(0, places[pairs], inputs[factors.tokens[pairs], :, None] * factors.gradients[pairs, None])
    squares[touched] += torch.linalg.vector_norm(summed, dim=(1, 2)).square()
    table.index_add_(0, touched, summed.mul_(squares[touched].rsqrt()[:, None, None]), alpha=-rate)


class GraphOptimizer(torch.optim.AdamW):
    """The last group holds the table alone. It has no `.grad`, so AdamW passes over it; its gradient is `pending`."""

    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        super().__init__(groups, fused=True, **settings)
        self.pending: list[RowGradients] = []

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        super().step(closure)
        group = self.param_groups[-1]
        (table,) = group["params"]
        if not self.state[table]:
            self.state[table] = {"step": torch.zeros(()), "squares": table.new_full((len(table),), INITIAL_SQUARES)}
        squares = self.state[table]["squares"]
        update_rows(table, squares, RowGradients.join(self.pending), group["lr"], group["weight_decay"])
        self.pending.clear()
