"""Several continuations of one context, which is read once and shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.cache import MemoryCache, Part
from ..attention.packing import Packing
from ..memory.memory import Memory
from .passes import Observer, Pass
from .reader import Reader, is_kv

# In a batch's `branch_ids`. Branches count from 1.
STEM = 0
PADDING = -1
IGNORE = -100  # in its `labels`


@dataclass
class Tree:
    """`stem` follows the context; each branch follows the stem, and sees no other branch."""

    stem: list[int]
    branches: list[list[int]]

    @property
    def height(self) -> int:
        return len(self.stem) + max(map(len, self.branches))


def open_trees(
    reader: Reader, embed: Callable[[list[int]], Tensor], contexts: Sequence[Sequence[Part]], trees: Sequence[Tree]
) -> tuple[MemoryCache, list[Tensor]]:
    """A cache with a row for each branch, after its context and stem, and the branches' embeddings."""
    pieces = [*(tree.stem for tree in trees), *(branch for tree in trees for branch in tree.branches)]
    embedded = embed([token for piece in pieces for token in piece]).split(list(map(len, pieces)))
    trunks = [[*context, stem] for context, stem in zip(contexts, embedded, strict=False)]
    if all(len(tree.branches) == 1 for tree in trees):  # with nothing to share, one pass reads it all
        cache = reader.open([[(0, part) for part in trunk] for trunk in trunks])
    else:
        cache = reader.prefill(trunks).fork([row for row, tree in enumerate(trees) for _ in tree.branches])
    return cache, list(embedded[len(trees) :])


def embed_part(embed: Callable[[list[int]], Tensor], part: Part) -> Tensor:
    return embed(part) if isinstance(part, list) else part.embeddings if isinstance(part, Memory) else part


def read_trees(
    reader: Reader,
    embed: Callable[[list[int]], Tensor],
    contexts: Sequence[Sequence[Part]],
    trees: Sequence[Tree],
    wanted: Tensor,
    observe: Observer | None = None,
) -> Tensor:
    """The last states of the branches' tokens, end to end, at the indices `wanted`.

    With gradients and without kv memories, a tree is one row under a mask, and `observe` sees all of it but the sink.
    """
    reader.check(contexts, [tree.height for tree in trees])
    has_cells = any(is_kv(part) for parts in contexts for part in parts)
    if has_cells or not torch.is_grad_enabled():
        return reader.read(*open_trees(reader, embed, contexts, trees))[wanted]
    pieces: list[Tensor] = []
    positions: list[int] = []
    numbers: list[int] = []
    lengths = []
    for (sink, *parts), tree in zip(contexts, trees, strict=True):
        parts += [tree.stem, [token for branch in tree.branches for token in branch]]
        own = [embed_part(embed, part) for part in parts]
        pieces += own
        lengths.append(sum(map(len, own)))
        end = len(sink) + lengths[-1] - len(own[-1])
        positions += [*range(len(sink), end), *(end + at for branch in tree.branches for at in range(len(branch)))]
        numbers += [STEM] * (end - len(sink)) + [n for n, branch in enumerate(tree.branches, 1) for _ in branch]
    cache, branches = reader.prefill([[reader.layout.sink]] * len(trees), refresh=False), reader.tensor(numbers)
    run = Pass(cache, Packing(lengths, branches.device), reader.tensor(positions), branches=branches)
    wanted = reader.tensor([at for at, number in enumerate(numbers) if number != STEM])[wanted]
    return reader.stack.norm(
        reader.run(run, torch.cat([own.to(reader.model.dtype) for own in pieces]), wanted, observe)
    )


def unpack_trees(input_ids: Tensor, branch_ids: Tensor, labels: Tensor) -> tuple[list[Tree], Tensor]:
    """A padded batch as trees, and the label that follows each token of their branches."""
    trees, following = [], []
    for ids, numbers, row_labels in zip(input_ids.tolist(), branch_ids.cpu(), labels.tolist(), strict=True):
        stem, *members = ((numbers == number).nonzero()[:, 0].tolist() for number in range(int(numbers.max()) + 1))
        trees.append(Tree([ids[at] for at in stem], [[ids[at] for at in member[:-1]] for member in members]))
        following += [row_labels[at] for member in members for at in member[1:]]
    return trees, labels.new_tensor(following)
