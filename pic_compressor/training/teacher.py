"""The decoder reading the text itself, from which a memory is distilled. It reads no text that the compressor has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..model.attention.cache import MemoryCache
from ..model.decoder.branches import Tree, open_trees
from ..model.modeling_pic import PicCompressorModel
from ..model.writers.base import FrozenText


@torch.no_grad()
def teacher_states(
    model: PicCompressorModel, texts: Sequence[Any], frozen: Sequence[FrozenText | None], trees: Sequence[Tree]
) -> Tensor:
    """The last states of every tree's branches, end to end. Row r reads `texts[r]`, unless `frozen[r]` holds it."""
    reader, contexts = model.reader, list(map(model.layout.context, texts))
    reader.check(contexts, [tree.height for tree in trees])
    by_cache: dict[MemoryCache | None, list[int]] = {}
    for row, text in enumerate(frozen):
        by_cache.setdefault(text.cache if text else None, []).append(row)
    states: dict[int, Tensor] = {}
    for cache, rows in by_cache.items():
        chosen = [trees[row] for row in rows]
        if cache is None:
            opened = open_trees(reader, model.embed, [contexts[row] for row in rows], chosen)
        else:
            opened = _open_after(model, cache.fork([text.row for row in rows if (text := frozen[row])]), chosen)
        lengths = [sum(map(len, tree.branches)) for tree in chosen]
        states.update(zip(rows, reader.read(*opened).split(lengths), strict=True))
    return torch.cat([states[row] for row in range(len(trees))])


def _open_after(model: PicCompressorModel, cache: MemoryCache, trees: list[Tree]) -> tuple[MemoryCache, list[Tensor]]:
    """As `open_trees`, from a cache that has read the contexts."""

    def embed(pieces: list[list[int]]) -> list[Tensor]:
        return list(model.embed([token for piece in pieces for token in piece]).split(list(map(len, pieces))))

    cache.adapter = trees[0].adapter
    model.reader.read(cache, embed([tree.stem for tree in trees]), keep=0)
    branches = embed([branch for tree in trees for branch in tree.branches])
    return cache.fork([row for row, tree in enumerate(trees) for _ in tree.branches]), branches
