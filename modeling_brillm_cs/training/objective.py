"""One batch's sampled loss and its gradients, without a dense gradient for the table."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import kernels_for
from ..edges import product, strength
from ..network import GraphNetwork
from .sampling import Candidates, RivalSampler

DROPOUT_MASKS = 4093


class RowGradients(NamedTuple):
    """The table's gradient, as its factors: pair p adds [signals[tokens[p]], 1] ⊗ gradients[p] to row rows[p]."""

    rows: Tensor
    tokens: Tensor
    gradients: Tensor
    signals: Tensor

    @classmethod
    def of(cls, rows: Tensor, gradients: Tensor, signals: Tensor) -> "RowGradients":
        """From the rows (N, R) that each token's signal went through, where -1 names none."""
        tokens, which = torch.nonzero(rows >= 0, as_tuple=True)
        return cls(rows[tokens, which], tokens, gradients[tokens], signals.detach())

    @classmethod
    def join(cls, parts: "list[RowGradients]") -> "RowGradients":
        shifted, offset = [], 0
        for part in parts:
            shifted.append(part._replace(tokens=part.tokens + offset))
            offset += len(part.signals)
        return cls(*(torch.cat(column) for column in zip(*shifted, strict=True)))


def contrast(
    table: Tensor, target_bias: Tensor, narrow: Tensor, drives: Tensor, scale: float, sources: Tensor,
    candidates: Candidates,
) -> tuple[Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]:  # fmt: skip
    """The summed loss of each true token among its candidates.

    Also returns its gradients for `target_bias`, `narrow`, `drives` and the candidates' weights, and the table's
    (rows, tokens, gradients).
    """
    if kernels := kernels_for(table):
        return kernels.contrast(table, target_bias, narrow, drives, scale, sources, candidates)
    targets, rows, weights = candidates
    leaves = [tensor.detach().requires_grad_() for tensor in (target_bias, narrow, drives, weights)]
    target_bias, narrow, drives, weights = leaves
    counted = (weights > 0) & (targets != targets[:, :1])
    counted[:, 0] = True
    tokens, places = torch.nonzero(counted, as_tuple=True)
    rows = rows[tokens, places]
    owned = torch.nonzero(rows >= 0)[:, 0]
    edge_drives = product(table, rows[owned, None], narrow.index_select(0, tokens[owned]))
    drive = drives.index_select(0, tokens) + target_bias.index_select(0, targets[tokens, places])
    scores = scale * strength(drive.index_add_(0, owned, edge_drives)) + weights[tokens, places].log()
    loss = -torch.full_like(weights, -torch.inf).index_put((tokens, places), scores).log_softmax(1)[:, 0].sum()
    *gradients, edge_gradients = torch.autograd.grad(loss, [*leaves, edge_drives])
    return loss.detach(), tuple(gradients), (rows[owned], tokens[owned], edge_gradients)


def dropout_masks(tokens: Tensor, width: int, rate: float, generator: torch.Generator) -> Tensor:
    """Masks that depend on the seed and on each row's own tokens, and not on the rest of the batch."""
    masks = (torch.rand(DROPOUT_MASKS, width, generator=generator) >= rate) / (1 - rate)
    return masks.to(tokens.device)[tokens.cumsum(1).cumsum(1) % DROPOUT_MASKS]


def backpropagate(
    network: GraphNetwork,
    sampler: RivalSampler,
    tokens: Tensor,
    mask: Tensor,
    labels: Tensor,
    dropout: float,
    seed: int,
    bf16: bool = False,
) -> tuple[dict[str, Tensor], list[RowGradients]]:
    """Add the gradient of the summed loss to the dense parameters. Returns summed measures and row gradients."""
    config, table, generator = network.config, network.edges.weight.detach(), torch.Generator().manual_seed(seed)
    tokens, mask, labels = tokens[:, :-1], mask[:, :-1], labels[:, 1:]
    scored = labels != -100
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=bf16):
        trace = network(table, tokens, None if mask.all() else mask, network.empty_state(len(tokens)))
        signals = trace.signals
        if dropout:
            signals = signals * dropout_masks(tokens, signals.shape[2], dropout, generator)
        places = torch.nonzero(scored.flatten())[:, 0]
        signals = signals.flatten(0, 1).index_select(0, places)
        recent, target_bias, narrow = trace.recent[scored], network.targets(), network.narrow(signals).float()
        sources, candidates = recent[:, -1], sampler(recent, signals, labels[scored], generator)
        drives = network.common_drive(table, sources, trace.lengths[scored], signals, narrow).float()
        penalty, measures = network.penalties(trace, mask & scored)
        incoming = torch.nn.functional.pad(network.narrow(trace.signals[:, :-1]).detach().float(), (0, 0, 1, 0))
    loss, gradients, pairs = contrast(table, target_bias, narrow, drives, config.energy_scale, sources, candidates)
    inputs = target_bias, narrow, drives, candidates.weights
    linearised = sum((a * b).sum() for a, b in zip(inputs, gradients, strict=True))
    trace.offsets.retain_grad()
    (linearised + penalty * len(sources)).backward()

    assert trace.offsets.grad is not None
    return {"loss": loss, **{name: value.detach() * len(sources) for name, value in measures.items()}}, [
        RowGradients._make([*pairs, narrow.detach()]),
        RowGradients.of(network.node_rows(sources)[:, None], gradients[2], narrow),
        RowGradients.of(
            trace.rows.masked_fill(~mask[..., None], -1).flatten(0, 1),
            trace.offsets.grad.flatten(0, 1),
            incoming.flatten(0, 1),
        ),
    ]
