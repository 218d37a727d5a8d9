"""Lays the cells of kv memories out for reading: in pages, each of which belongs to one head of one context."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from .decoder import Layer, Stack
from .levels import from_codes
from .memory import Memory, Routes, WindowedMemory
from .rotation import Rotation

HIDDEN = -1e30  # as a logit's bias. It is finite, so that a query which sees nothing of a page gives no NaN
PAGE_SIZES = (256, 128, 64, 32, 16)
PAGES_EACH = 8  # that a head fills on average, of which the last is half empty

Placed = Sequence[tuple[int, Memory]]  # one context's memories, each after the position at which it starts


@dataclass(frozen=True)
class PageLevels:
    """What the codes of quantised pages stand for: mean + spread × step × code."""

    bits: int
    steps: Tensor  # (pages, cells, key or value)
    frames: Tensor  # (pages, mean or spread, key or value, head size)


@dataclass(frozen=True)
class Pages:
    """One layer's cells. `...` is (pages,), or (rows, kv heads) where each head's cells are one page."""

    keys: Tensor  # (..., cells, head size), turned to where they stand
    values: Tensor
    owners: Tensor  # (...): context × kv heads + head
    positions: Tensor  # (..., 1, cells)
    bias: Tensor  # (..., 1, cells): hides padding, and holds the gates of training
    levels: PageLevels | None = None  # with them, keys and values are codes, and keys are not yet turned

    def widened(self, frequencies: Tensor, dtype: torch.dtype) -> "Pages":
        """With keys and values as numbers, for as long as one layer reads them."""
        if (levels := self.levels) is None:
            return self
        means, spreads = levels.frames[:, None].unbind(2)
        cells = from_codes(torch.stack([self.keys, self.values], dim=2), levels.steps[..., None], levels.bits)
        keys, values = torch.addcmul(means, cells, spreads).unbind(2)
        keys = Rotation.by(self.positions[:, 0], frequencies)(keys)
        return replace(self, keys=keys.to(dtype), values=values.to(dtype), levels=None)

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
    levels = [memory.levels for _, _, memory in entries if memory.levels]
    if len(levels) == len(entries) and len({own.bits for own in levels}) == 1:
        groups = [context for context, _, _ in entries]  # each memory has levels, and therefore pages, of its own
        entries = [(number, at, memory) for number, (_, at, memory) in enumerate(entries)]
        pools = [memory.slots for _, _, memory in entries]
    else:
        groups, levels = list(range(len(contexts))), []
        pools = [memory.dequantize().slots for _, _, memory in entries]
    pool = pools[0] if len(pools) == 1 else torch.cat([own if levels else own.to(like) for own in pools], dim=-2)
    depth, _, heads, width, head_size = pool.shape
    sequences = len(groups) * heads  # in a layer
    routes = Routes.join([_routes(memory, at, group, sequences) for group, at, memory in entries])
    owners, positions, _, gates = (x.flatten() for x in routes.tensors)

    mean_length = width // len(groups)
    size = next((size for size in PAGE_SIZES if size * PAGES_EACH <= mean_length), PAGE_SIZES[-1])
    source, is_real, page_counts = _fill_pages(owners, gates > -torch.inf, depth * sequences, size)
    sequence = torch.repeat_interleave(page_counts)
    page_owners = sequence.new_tensor(groups)[sequence % sequences // heads] * heads + sequence % heads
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
    pieces = zip(*(x.split(counts) for x in (page_owners, positions[source][:, None], bias[:, None])), strict=True)
    if levels:
        steps = torch.cat([own.steps for own in levels], dim=-2).flatten()[wanted.permute(1, 2, 0)]
        frames = torch.stack([own.frames.unflatten(0, (depth, heads)) for own in levels], dim=1).flatten(0, 2)[sequence]
        scales = zip(steps.split(counts), frames.split(counts), strict=True)
        return [
            Pages(keys, values, *rest, PageLevels(levels[0].bits, *own))
            for (keys, values), rest, own in zip(states, pieces, scales, strict=True)
        ]
    return [
        Pages(Rotation.by(at[:, 0], layer.frequencies)(keys).to(like), values.to(like), own, at, own_bias)
        for layer, (keys, values), (own, at, own_bias) in zip(layers, states, pieces, strict=True)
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
