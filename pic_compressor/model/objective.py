"""The compressor's training loss: texts are compressed, and the frozen decoder is scored on what follows them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .branches import IGNORE, unpack_trees
from .losses import token_losses
from .segments import Tokens, count_slots

Texts = Sequence[str | Tokens]


def training_losses(
    model: Any, context: Sequence[Texts], ratio: Sequence[float], distill: Sequence[bool], *tokens: Any
) -> Tensor:
    """The loss at each labelled token of a batch from `PicCollator`, whose `tokens` are as `predict` takes them.

    Row r reads the texts `context[r]`, each compressed at `ratio[r]` (0 reads them as text), then a stem and its
    branches. The loss is the cross-entropy or, where `distill[r]`, the divergence from the decoder reading the texts.
    """
    contexts, losses = _compress(model, context, ratio), []
    for is_taught in (False, True):
        if rows := [row for row, flag in enumerate(distill) if flag == is_taught]:
            own = [tensor[rows] for tensor in tokens]
            hidden, targets = predict(model, [contexts[row] for row in rows], *own)
            if is_taught:
                with torch.no_grad():
                    targets, _ = predict(model, [context[row] for row in rows], *own)
            losses.append(token_losses(model.reader, hidden, targets))
    return torch.cat(losses)


def predict(
    model: Any, contexts: Sequence[Any], input_ids: Tensor, branch_ids: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The decoder's last state just before each labelled token, and those tokens."""
    trees, targets = unpack_trees(input_ids, branch_ids, labels)
    hidden = torch.cat(model.read_trees([model.layout.context(context) for context in contexts], trees))
    targets = targets.to(hidden.device)
    return hidden[targets != IGNORE], targets[targets != IGNORE]


def _compress(model: Any, context: Sequence[Texts], ratios: Sequence[float]) -> list[Any]:
    """Every row's texts are compressed together, so that gradients reach each of the joined memories."""
    rows = list(zip(context, ratios, strict=True))
    jobs = [(model.source_layout.tokenize(text), ratio) for texts, ratio in rows if ratio for text in texts]
    slots = [count_slots(len(tokens.ids), ratio, None) for tokens, ratio in jobs]
    memories = iter(model.compressor.write([tokens for tokens, _ in jobs], slots))
    return [[next(memories) for _ in texts] if ratio else texts for texts, ratio in rows]
