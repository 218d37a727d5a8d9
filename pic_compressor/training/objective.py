"""The training loss: texts are compressed, and the decoder is scored on what follows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..model.attention.transfers import send
from ..model.decoder.branches import IGNORE, PADDING, STEM, Tree, read_trees, unpack_trees
from ..model.excerpts import excerpt
from ..model.inputs.segments import Tokens, count_slots
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..model.writers.base import FrozenText
from ..model.writers.batch import unit_rms
from ..model.writers.draft import TargetedMemory
from .losses import token_losses
from .teacher import teacher_states

Texts = Sequence[str | Tokens]

MATCH_WEIGHT = 2


@dataclass
class TrainingText(Tokens):
    """A context's text, with the way in which it is to be compressed.

    Attributes:
        even: every head keeps as many cells.
        is_final: the memory is written as in use, without soft gates, so the compressor learns nothing from it.
        characters: only the slots of this range are read, as after focus. It needs `is_final`.
    """

    even: bool = False
    is_final: bool = False
    characters: range | None = None


def plain_branch(number: int) -> int:
    """The id of a row's `number`th plain branch, from 1.

    A plain branch follows the context without the stem or the answer adapter, and is always distilled.
    """
    return PADDING - number


def training_losses(
    model: PicCompressorModel,
    context: Sequence[Texts],
    ratio: Sequence[float],
    distill: Sequence[bool],
    input_ids: Tensor,
    branch_ids: Tensor,
    labels: Tensor,
) -> Tensor:
    """The loss at each labelled token of a batch from `PicCollator`.

    Row r reads the texts `context[r]`, each compressed at `ratio[r]` (0 reads them as text), then a stem and its
    branches. The loss is the cross-entropy or, where `distill[r]`, the divergence from the decoder reading the texts.
    """
    input_ids, branch_ids, labels = input_ids.cpu(), branch_ids.cpu(), labels.cpu()  # before any work is queued
    (memories, frozen), task_stem = _compress(model, context, ratio), model.question_tree(["?"]).stem
    groups: dict[tuple[bool, bool], list[tuple[int, Tensor]]] = {}  # rows that can be read together, with their ids
    for row, numbers in enumerate(branch_ids):
        if numbers.max() > STEM:
            is_question = input_ids[row][numbers == STEM].tolist() == task_stem
            groups.setdefault((distill[row], is_question), []).append((row, numbers.clamp(min=PADDING)))
        if numbers.min() < PADDING:
            groups.setdefault((True, False), []).append((row, (PADDING - numbers).where(numbers < PADDING, PADDING)))
    losses = []
    for (is_distilled, _), members in sorted(groups.items(), key=lambda group: group[0]):
        rows = [row for row, _ in members]
        tokens = input_ids[rows], torch.stack([numbers for _, numbers in members]), labels[rows]
        states: list[Tensor] = []
        read = [memories[row] for row in rows]
        hidden, targets = predict(model, read, *tokens, states=states if model.compressor.target_layers else None)
        if is_distilled:
            trees, wanted, _ = _labelled_trees(model, *tokens)
            texts = [context[row] for row in rows]
            targets = teacher_states(model, texts, [frozen[row] for row in rows], trees)[wanted]
        losses.append(token_losses(model.reader, hidden, targets) + _mismatch(model, read, states))
    return torch.cat(losses)


def predict(
    model: PicCompressorModel,
    contexts: Sequence[Any],
    input_ids: Tensor,
    branch_ids: Tensor,
    labels: Tensor,
    *,
    states: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The decoder's last state just before each labelled token, and those tokens.

    A row whose stem is `ask`'s is read through the answer adapter. `states` takes each layer's input at the slots of
    the memories that hold target states.
    """
    trees, wanted, targets = _labelled_trees(model, input_ids, branch_ids, labels)
    rows, observe = [model.layout.context(context) for context in contexts], None
    if states is not None and trees[0].adapter is None:
        parts = [part for row, tree in zip(rows, trees, strict=True) for part in (*row[1:], tree.stem, *tree.branches)]
        flags = (isinstance(part, TargetedMemory) for part in parts for _ in range(len(part)))
        if len(slots := model.reader.tensor([at for at, flag in enumerate(flags) if flag])):
            observe = lambda _, hidden, __: states.append(hidden[slots])  # noqa: E731
    return read_trees(model.reader, model.embed, rows, trees, wanted, observe), targets


def _labelled_trees(
    model: PicCompressorModel, input_ids: Tensor, branch_ids: Tensor, labels: Tensor
) -> tuple[list[Tree], Tensor, Tensor]:
    """The rows as trees, the indices of their branches' tokens that a label follows, and those labels."""
    trees, targets = unpack_trees(input_ids, branch_ids, labels.cpu())
    task = model.question_tree(["?"])
    for tree in trees:
        tree.adapter = task.adapter if tree.stem == task.stem else None
    wanted = (targets != IGNORE).nonzero()[:, 0]
    return trees, send(wanted, model.device), send(targets[wanted], model.device)


def _mismatch(model: PicCompressorModel, contexts: Sequence[Any], states: list[Tensor]) -> Tensor | float:
    """How far the slots' states are from their targets. It teaches at every slot, where an answer needs a few."""
    if not states:
        return 0
    targets = [part.targets for context in contexts for part in context if isinstance(part, TargetedMemory)]
    wanted, spreads = torch.cat(targets, dim=-2)
    made = unit_rms(torch.stack([states[at] for at in model.compressor.target_layers]).float())
    return MATCH_WEIGHT * ((made - wanted) / spreads).square().mean()


def _compress(
    model: PicCompressorModel, context: Sequence[Texts], ratios: Sequence[float]
) -> tuple[list[Sequence[Any]], list[FrozenText | None]]:
    """What each row reads, and its text's frozen pass, if it has one text and the compressor read that whole.

    Texts that are written in the same way are written together. Gradients reach each of a row's memories.
    """
    rows = list(zip(context, ratios, strict=True))
    jobs = [(model.source_layout.tokenize(text), ratio) for texts, ratio in rows if ratio for text in texts]
    ways: dict[tuple[bool, bool], list[int]] = {}
    for number, (tokens, _) in enumerate(jobs):
        way = (tokens.even, tokens.is_final) if isinstance(tokens, TrainingText) else (False, False)
        ways.setdefault(way, []).append(number)
    memories: dict[int, Memory] = {}
    frozen: dict[int, FrozenText] = {}
    for (even, is_final), numbers in ways.items():
        slots = [count_slots(len(jobs[at][0].ids), jobs[at][1], None) for at in numbers]
        read_whole: dict[int, FrozenText] = {}
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_final):
            written = model.compressor.write([jobs[at][0] for at in numbers], slots, even, frozen=read_whole)
        frozen.update((numbers[at], text) for at, text in read_whole.items())
        memories.update(zip(numbers, written, strict=True))
    parts = (_part_read(tokens, memories[number]) for number, (tokens, _) in enumerate(jobs))
    counts = [len(texts) if ratio else 0 for texts, ratio in rows]
    ends = zip(counts, accumulate(counts), strict=True)
    by_row = [frozen.get(end - 1) if count == 1 else None for count, end in ends]
    return [[next(parts) for _ in texts] if ratio else texts for texts, ratio in rows], by_row


def _part_read(tokens: Tokens, memory: Memory) -> Memory | None:
    if not isinstance(tokens, TrainingText) or not (wanted := tokens.characters):
        return memory
    slots = [at for at, (start, end) in enumerate(memory.spans) if start < wanted.stop and end > wanted.start]
    return excerpt(memory, [slice(slots[0], slots[-1] + 1)])
