"""Several continuations of one context, which is read once and shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .cache import MemoryCache, Part
from .reader import Reader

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


def unpack_trees(input_ids: Tensor, branch_ids: Tensor, labels: Tensor) -> tuple[list[Tree], Tensor]:
    """A padded batch as trees, and the label that follows each token of their branches."""
    trees, following = [], []
    for ids, numbers, row_labels in zip(input_ids.tolist(), branch_ids.cpu(), labels.tolist(), strict=True):
        stem, *members = ((numbers == number).nonzero()[:, 0].tolist() for number in range(int(numbers.max()) + 1))
        trees.append(Tree([ids[at] for at in stem], [[ids[at] for at in member[:-1]] for member in members]))
        following += [row_labels[at] for member in members for at in member[1:]]
    return trees, labels.new_tensor(following)
