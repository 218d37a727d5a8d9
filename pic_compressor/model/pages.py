"""Lays the cells of kv memories out for reading: in pages, each of which belongs to one head of one context."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from .decoder import Layer, Stack
from .memory import Memory, Routes, WindowedMemory
from .rotation import Rotation

HIDDEN = -1e30  # as a logit's bias. It is finite, so that a query which sees nothing of a page gives no NaN
PAGE_SIZES = (256, 128, 64, 32, 16)
PAGES_EACH = 8  # that a head fills on average, of which the last is half empty

Placed = Sequence[tuple[int, Memory]]  # one context's memories, each after the position at which it starts


@dataclass(frozen=True)
class Pages:
    """One layer's cells. `...` is (pages,), or (rows, kv heads) where each head's cells are one page."""

    keys: Tensor  # (..., cells, head size), turned to where they stand
    values: Tensor
    owners: Tensor  # (...): context × kv heads + head
    positions: Tensor  # (..., 1, cells)
    bias: Tensor  # (..., 1, cells): hides padding, and holds the gates of training

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


def place(contexts: Sequence[Placed], stack: Stack, like: Tensor) -> list[Pages]:
    """Each layer's pages, in the dtype and on the device of `like`."""
    pages: dict[int, Pages] = {}
    for numbers, own in ((stack.compressed, contexts), (stack.sliding, list(map(_recent, contexts)))):
        if numbers:
            pages.update(zip(numbers, _place(own, [stack.layers[at] for at in numbers], like), strict=True))
    return [pages[at] for at in range(len(stack.layers))]


def _recent(placed: Placed) -> Placed:
    """What sliding layers read of each memory, where it stands when positions count the text's tokens."""
    recent, skipped = [], 0
    for at, memory in placed:
        skipped += memory.num_tokens - len(memory)
        if isinstance(memory, WindowedMemory):
            recent.append((at + len(memory) + skipped - memory.recent.shape[-2], memory.recent_memory()))
    return recent


def _place(contexts: Sequence[Placed], layers: Sequence[Layer], like: Tensor) -> list[Pages]:
    entries = [(context, at, memory.to(like.device)) for context, own in enumerate(contexts) for at, memory in own]
    pool = entries[0][2].slots if len(entries) == 1 else torch.cat([e[2].slots.to(like) for e in entries], dim=-2)
    depth, _, heads, width, head_size = pool.shape
    sequences = len(contexts) * heads  # in a layer
    routes = Routes.join([_routes(memory, at, context, sequences) for context, at, memory in entries])
    owners, positions, _, gates = (x.flatten() for x in routes.tensors)

    mean_length = width // len(contexts)
    size = next((size for size in PAGE_SIZES if size * PAGES_EACH <= mean_length), PAGE_SIZES[-1])
    source, is_real, page_counts = _fill_pages(owners, gates > -torch.inf, depth * sequences, size)
    page_owners = torch.repeat_interleave(page_counts) % sequences
    key_rows = source + source // (heads * width) * (heads * width)  # in `pool`, a layer's values follow its keys
    bias = torch.where(is_real, gates[source], HIDDEN)

    cells, counts = pool.reshape(-1, head_size), page_counts.view(depth, -1).sum(dim=1).tolist()
    wanted = torch.stack([key_rows, key_rows + heads * width])
    select = partial(F.embedding, weight=cells)
    states: Iterator[Iterable[Tensor]]
    if cells.requires_grad:  # each selection's gradient is as large as the pool, so there is only one
        states = iter(select(wanted).split(counts, dim=1))
    else:  # a layer at a time, which stays in the processor's cache
        states = (map(select, own) for own in wanted.split(counts, dim=1))
    pieces = zip(layers, states, *(x.split(counts) for x in (page_owners, positions[source], bias)), strict=True)
    return [
        Pages(Rotation.by(at, layer.frequencies)(keys).to(like), values.to(like), own, at[:, None], own_bias[:, None])
        for layer, (keys, values), own, at, own_bias in pieces
    ]


def _routes(memory: Memory, at: int, context: int, sequences: int) -> Routes:
    """A memory's routes where it stands, with each owner as layer × sequences + context × kv heads + head."""
    routes = memory.full_routes()
    heads, owners = routes.owners.shape[1], routes.owners.int()
    return replace(
        routes,
        owners=owners // heads * sequences + context * heads + owners % heads,
        places=routes.places + at,
        gates=torch.zeros_like(routes.places) if routes.gates is None else routes.gates,
    )


def _fill_pages(owners: Tensor, is_open: Tensor, count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The cell in each spot, (pages, size), whether the spot holds one, and each of `count` owners' number of pages."""
    order = owners.argsort(stable=True)
    order = order[is_open[order]]
    lengths = torch.bincount(owners[order], minlength=count)
    pages = (lengths + size - 1) // size
    shifts = size * (pages.cumsum(0) - pages) - (lengths.cumsum(0) - lengths)
    spots = torch.arange(len(order), device=order.device) + shifts.repeat_interleave(lengths)
    source = order.new_full((int(pages.sum()) * size,), -1).index_copy_(0, spots, order).view(-1, size)
    return source.clamp(min=0), source >= 0, pages
