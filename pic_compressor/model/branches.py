"""Several continuations of one context, packed behind it so that the context is read once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .reader import TRUNK, Past, Reader

# Attention within a row is quadratic, so a context with many branches is repeated over rows of about this length.
ROW_TOKENS = 192


@dataclass
class Tree:
    """`stem` follows the context; each branch follows the stem, and sees no other branch."""

    stem: list[int]
    branches: list[list[int]]


@dataclass
class Tip:
    """Where a branch lies: its row of the past, its number, and its tokens' place among the packed states."""

    row: int
    number: int
    end_position: int
    states: slice


def read_trees(
    reader: Reader,
    embed: Callable[[list[int]], Tensor],
    past: Past,
    trees: Sequence[Tree],
    row_tokens: int = ROW_TOKENS,
) -> tuple[Tensor, Past, list[Tip]]:
    """Read tree r after row r of `past`. Returns packed last states, the new past, and each branch's tip."""
    ids: list[int] = []
    positions: list[int] = []
    numbers: list[int] = []
    sources: list[int] = []
    lengths: list[int] = []
    tips: list[Tip] = []

    def append(tokens: list[int], start: int, number: int) -> None:
        ids.extend(tokens)
        positions.extend(range(start, start + len(tokens)))
        numbers.extend([number] * len(tokens))
        lengths[-1] += len(tokens)

    for source, (tree, start) in enumerate(zip(trees, past.lengths(), strict=True)):
        total = sum(map(len, tree.branches))
        share = total / max(1, round(total / row_tokens))
        for index, branch in enumerate(tree.branches):
            if index == 0 or lengths[-1] - len(tree.stem) >= share:
                sources.append(source)
                lengths.append(0)
                append(tree.stem, start, TRUNK)
            fork = start + len(tree.stem)
            tips.append(Tip(len(sources) - 1, index + 1, fork + len(branch), slice(len(ids), len(ids) + len(branch))))
            append(branch, fork, index + 1)
    hidden, past = reader.extend(past.select(sources), embed(ids), lengths, positions, numbers)
    return hidden, past, tips


def greedy(
    reader: Reader, embed: Callable[[list[int]], Tensor], past: Past, trees: Sequence[Tree], stops: set[int], limit: int
) -> list[list[int]]:
    """The likeliest continuation of every branch, up to a stop token or `limit` tokens. Finished ones cost nothing."""
    hidden, past, tips = read_trees(reader, embed, past, trees, 4 * ROW_TOKENS)
    hidden = hidden[[tip.states.stop - 1 for tip in tips]]
    outputs: list[list[int]] = [[] for _ in tips]
    active, rows = list(range(len(tips))), list(range(len(past.positions)))
    for step in range(limit):
        tokens = torch.argmax(reader.head()(hidden), dim=-1).tolist()
        for branch, token in zip(active, tokens, strict=True):
            if token not in stops:
                outputs[branch].append(token)
        active = [branch for branch in active if len(outputs[branch]) > step]
        if not active or step == limit - 1:
            break
        counts = {row: count for row in rows if (count := sum(tips[branch].row == row for branch in active))}
        hidden, past = reader.extend(
            past.select([rows.index(row) for row in counts]),
            embed([outputs[branch][-1] for branch in active]),
            list(counts.values()),
            [tips[branch].end_position + step for branch in active],
            [tips[branch].number for branch in active],
        )
        rows = list(counts)
    return outputs
