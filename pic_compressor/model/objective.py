"""The compressor's training loss: texts are compressed, and the frozen decoder is scored on what follows them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .decoder.branches import IGNORE, read_trees, unpack_trees
from .inputs.segments import Tokens, count_slots
from .losses import token_losses
from .writers.batch import unit_rms
from .writers.draft import TaughtMemory

Texts = Sequence[str | Tokens]

MATCH_WEIGHT = 2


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
            states: list[Tensor] = []
            read = [contexts[row] for row in rows]
            hidden, targets = predict(model, read, *own, states=states if model.compressor.taught_layers else None)
            if is_taught:
                with torch.no_grad():
                    targets, _ = predict(model, [context[row] for row in rows], *own)
            losses.append(token_losses(model.reader, hidden, targets) + _mismatch(model, read, states))
    return torch.cat(losses)


def predict(
    model: Any,
    contexts: Sequence[Any],
    input_ids: Tensor,
    branch_ids: Tensor,
    labels: Tensor,
    *,
    states: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The decoder's last state just before each labelled token, and those tokens.

    `states` takes each layer's input at the slots of the memories that hold a lesson.
    """
    trees, targets = unpack_trees(input_ids, branch_ids, labels)
    rows, targets = [model.layout.context(context) for context in contexts], targets.to(model.device)
    wanted, observe = (targets != IGNORE).nonzero()[:, 0], None
    if states is not None:
        parts = [part for row, tree in zip(rows, trees, strict=True) for part in (*row[1:], tree.stem, *tree.branches)]
        flags = (isinstance(part, TaughtMemory) for part in parts for _ in range(len(part)))
        if len(slots := model.reader.tensor([at for at, flag in enumerate(flags) if flag])):
            observe = lambda _, hidden, __: states.append(hidden[slots])  # noqa: E731
    return read_trees(model.reader, model.embed, rows, trees, wanted, observe), targets[wanted]


def _mismatch(model: Any, contexts: Sequence[Any], states: list[Tensor]) -> Tensor | float:
    """How far the slots' states are from their lessons. It teaches at every slot, where an answer needs a few."""
    if not states:
        return 0
    lessons = [part.lesson for context in contexts for part in context if isinstance(part, TaughtMemory)]
    wanted, spreads = torch.cat(lessons, dim=-2)
    made = unit_rms(torch.stack([states[at] for at in model.compressor.taught_layers]).float())
    return MATCH_WEIGHT * ((made - wanted) / spreads).square().mean()


def _compress(model: Any, context: Sequence[Texts], ratios: Sequence[float]) -> list[Any]:
    """Every row's texts are compressed together, so that gradients reach each of the joined memories."""
    rows = list(zip(context, ratios, strict=True))
    jobs = [(model.source_layout.tokenize(text), ratio) for texts, ratio in rows if ratio for text in texts]
    slots = [count_slots(len(tokens.ids), ratio, None) for tokens, ratio in jobs]
    memories = iter(model.compressor.write([tokens for tokens, _ in jobs], slots))
    return [[next(memories) for _ in texts] if ratio else texts for texts, ratio in rows]
