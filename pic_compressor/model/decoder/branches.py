"""Several continuations of one context, which is read once and shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..attention.cache import Factors, MemoryCache
from ..attention.packing import Packing, batches
from ..inputs.layout import Part
from ..memory.memory import Memory
from .lines import is_kv
from .passes import Observer, Pass
from .reader import Reader

# In a batch's `branch_ids`. Branches count from 1.
STEM = 0
PADDING = -1
IGNORE = -100  # in its `labels`
BATCH_POSITIONS = 4096


@dataclass
class Tree:
    """`stem` follows the context; each branch follows the stem, and sees no other branch. `adapter` acts on both."""

    stem: list[int]
    branches: list[list[int]]
    adapter: Factors | None = None

    @property
    def height(self) -> int:
        return len(self.stem) + max(map(len, self.branches))


def tree_batches(
    reader: Reader, contexts: Sequence[Sequence[Part]], trees: Sequence[Tree], max_new_tokens: int
) -> list[slice]:
    """The runs of trees that are continued together. If any would pass the window, all are refused first."""
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    reader.check(contexts, [tree.height + max_new_tokens for tree in trees])
    sizes = [sum(map(len, [*parts, *tree.branches])) for parts, tree in zip(contexts, trees, strict=True)]
    return list(batches(sizes, BATCH_POSITIONS))


def _adapter_of(trees: Sequence[Tree]) -> Factors | None:
    if len({tree.adapter is None for tree in trees}) > 1:
        raise ValueError("Trees with and without an adapter cannot be read in one batch.")
    return trees[0].adapter


def open_trees(
    reader: Reader, embed: Callable[[list[int]], Tensor], contexts: Sequence[Sequence[Part]], trees: Sequence[Tree]
) -> tuple[MemoryCache, list[Tensor]]:
    """A cache with a row for each branch, after its context and stem, and the branches' embeddings."""
    pieces = [*(tree.stem for tree in trees), *(branch for tree in trees for branch in tree.branches)]
    embedded = embed([token for piece in pieces for token in piece]).split(list(map(len, pieces)))
    stems, branches = embedded[: len(trees)], list(embedded[len(trees) :])
    is_shared = len(branches) > len(trees)
    if adapter := _adapter_of(trees):
        cache = reader.prefill(contexts)
        cache.adapter = adapter
        if not is_shared:  # the stem is read in the same pass as its branch
            pairs = zip(cache.rows, stems, strict=True)
            cache.rows = [replace(row, insertions=(*row.insertions, (0, stem))) for row, stem in pairs]
            return cache, branches
        reader.read(cache, stems, keep=0)
    else:
        trunks = [[*context, stem] for context, stem in zip(contexts, stems, strict=True)]
        if not is_shared:  # one pass reads it all
            return reader.open([[(0, part) for part in trunk] for trunk in trunks]), branches
        cache = reader.prefill(trunks)
    return cache.fork([row for row, tree in enumerate(trees) for _ in tree.branches]), branches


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

    With gradients a tree is one row under a mask, unless recurrent layers would see through that. Without kv memories
    and an adapter, its context is part of that row, and `observe` sees all of it but the sink.
    """
    reader.check(contexts, [tree.height for tree in trees])
    if not torch.is_grad_enabled() or reader.architecture.recurrent:
        return reader.read(*open_trees(reader, embed, contexts, trees))[wanted]
    adapter, parts = _adapter_of(trees), [part for context in contexts for part in context]
    first_in_row = None if adapter or any(map(is_kv, parts)) else 1
    with torch.set_grad_enabled(any(isinstance(part, Memory) for part in parts)):
        cache = reader.prefill([context[:first_in_row] for context in contexts])
    cache.adapter = adapter
    pieces: list[Tensor] = []
    positions: list[int] = []
    numbers: list[int] = []
    lengths = []
    for context, tree, row in zip(contexts, trees, cache.rows, strict=True):
        trunk = [*(context[first_in_row:] if first_in_row else ()), tree.stem]
        pieces += [embed_part(embed, part) for part in (*trunk, [token for ids in tree.branches for token in ids])]
        end = row.position + sum(map(len, trunk))
        lengths.append(end - row.position + len(pieces[-1]))
        positions += [*range(row.position, end), *(end + at for branch in tree.branches for at in range(len(branch)))]
        numbers += [STEM] * (end - row.position) + [n for n, branch in enumerate(tree.branches, 1) for _ in branch]
    branches = reader.tensor(numbers)
    wanted = reader.tensor([at for at, number in enumerate(numbers) if number != STEM])[wanted]
    packing = Packing(lengths, branches.device)
    forward = Pass(cache, packing, reader.tensor(positions), wanted=wanted, observe=observe, branches=branches)
    return reader.run(forward, torch.cat([piece.to(reader.decoder.dtype) for piece in pieces]))


def unpack_trees(input_ids: Tensor, branch_ids: Tensor, labels: Tensor) -> tuple[list[Tree], Tensor]:
    """A padded batch as trees, and the label that follows each token of their branches."""
    trees, following = [], []
    for ids, numbers, row_labels in zip(input_ids.tolist(), branch_ids.cpu(), labels.tolist(), strict=True):
        stem, *members = ((numbers == number).nonzero()[:, 0].tolist() for number in range(int(numbers.max()) + 1))
        trees.append(Tree([ids[at] for at in stem], [[ids[at] for at in member[:-1]] for member in members]))
        following += [row_labels[at] for member in members for at in member[1:]]
    return trees, labels.new_tensor(following)
