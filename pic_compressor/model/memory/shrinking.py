"""Compresses a memory again. It has no tokens or hidden states, so its own slots and scores are all there is to use."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from .memory import Memory, Routes

Corrector = Callable[[Tensor, Tensor, Tensor], Tensor]  # cells, their owners, and the factors by which their ratio grew

MAX_DIRECT_RATIO = 64  # the highest that is trained; past it, segments are compressed at this ratio, then the whole


def shrink(memory: Memory, slots: int, correct: Corrector | None, even: bool = False) -> Memory:
    """`memory` in fewer `slots`, each of which spans a run of the old ones. With `even`, an even memory stays so."""
    memory = memory.dequantize()
    edges = torch.arange(slots + 1) * len(memory) // slots
    groups = torch.repeat_interleave(edges.diff())
    salience = torch.zeros(slots).scatter_reduce(0, groups, memory.salience, "amax", include_self=False)
    spans = [(memory.spans[first][0], memory.spans[last - 1][1]) for first, last in pairwise(edges.tolist())]
    smaller = replace(memory, salience=salience, spans=spans)
    if memory.routes is not None:
        cells, routes = _best_cells(memory.slots, memory.routes, slots, correct, even)
        return replace(smaller, slots=cells, routes=routes)
    margins, device = memory.salience - salience[groups], memory.slots.device
    if memory.carrier == "embeddings":  # a mean of embeddings is no word, so the most salient one stands for the run
        chosen = torch.zeros_like(edges[1:]).scatter_reduce(
            0, groups, torch.arange(len(memory)) * (margins == 0), "amax"
        )
        return replace(smaller, slots=memory.slots[chosen.to(device)])
    weights = margins.exp() / torch.zeros(slots).index_add_(0, groups, margins.exp())[groups]
    pooled = memory.slots.new_zeros(*memory.slots.shape[:3], slots, memory.slots.shape[-1])
    pooled.index_add_(3, groups.to(device), memory.slots * weights[:, None].to(memory.slots))
    return replace(smaller, slots=pooled)


def best(scores: Tensor, counts: Tensor) -> Tensor:
    """Marks the `counts[r]` highest scores of each row. The earlier of two equal scores wins."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    is_early = torch.arange(scores.shape[1], device=scores.device) < counts[:, None]
    return torch.zeros_like(is_early).scatter_(1, order, is_early)


def _best_cells(
    pool: Tensor, routes: Routes, slots: int, correct: Corrector | None, even: bool
) -> tuple[Tensor, Routes]:
    """The highest-scoring cells of the whole memory or, if `even`, of each head, in their old order."""
    layers, heads, before = routes.owners.shape
    scores = routes.scores.permute(2, 0, 1)
    if even:
        rivals = routes.owners.permute(2, 0, 1).flatten().argsort(stable=True).view(layers * heads, before)
    else:
        rivals = torch.arange(scores.numel(), device=scores.device)[None]
    counts = torch.full((len(rivals),), slots * layers * heads // len(rivals), device=scores.device)
    kept = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    kept[rivals] = best(scores.flatten()[rivals].float(), counts)
    slot, layer, head = kept.view_as(scores).nonzero().view(slots, layers, heads, 3).permute(3, 1, 2, 0)
    owners, places, scores = (x[layer, head, slot] for x in (routes.owners, routes.places, routes.scores))
    cells = pool[layer, :, head, slot]
    if correct is not None:
        factors = (MAX_DIRECT_RATIO * _token_spacing(routes)).clamp(1, before / slots)[slot]
        for at in range(layers):  # a layer at a time, so that no float32 copy of the whole is held
            cells[at] = correct(cells[at], owners[at], factors[at])
    return cells.permute(0, 3, 1, 2, 4).contiguous(), Routes(owners, (places + 0.5) * (slots / before) - 0.5, scores)


def _token_spacing(routes: Routes) -> Tensor:
    """1 / ratio in each slot: the least distance between two of its tokens, or to a neighbour's; 0 if there is none.

    Joined memories differ in ratio. In one that grows and shrinks by turns, old cells would otherwise be corrected
    without end.
    """
    places = routes.places.flatten(0, 1)  # (cells of a slot, slots), in the text's order
    before, after = torch.cat([places[:1, :1], places[-1:, :-1]], 1), torch.cat([places[:1, 1:], places[-1:, -1:]], 1)
    gaps = places.diff(dim=0, prepend=before, append=after)
    return gaps.where(gaps > 0, torch.inf).amin(dim=0).nan_to_num(posinf=0)
