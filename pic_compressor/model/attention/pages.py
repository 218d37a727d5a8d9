"""Lays the cells of kv memories out for reading: in pages, each of which belongs to one head of one context."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..decoder.layers import Layer, Stack
from ..memory.memory import Memory, Routes
from ..memory.quantization import from_codes
from .flash import has_kernel
from .packing import batches
from .rotation import Rotation
from .transfers import HOST, send, sort_into_runs

HIDDEN = -1e30  # as a logit's bias. It is finite, so that a query which sees nothing of a page gives no NaN
PAGE_SIZES = (256, 128, 64, 32, 16)
PAGES_EACH = 8  # that a head fills on average, of which the last is half empty
POOL_SLOTS = 8192  # that a device places at a time, so that it never holds the cells of all contexts twice

Placed = Sequence[tuple[int, Memory]]  # one context's memories, each after the position at which it starts
Group = tuple[int, Placed]  # a context's number, and those of its memories that share pages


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
    lengths: Tensor | None = None  # (pages,) int32: the cells before the padding, if flash attention can read them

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
    """Each layer's pages, on its device and in the dtype of `like`. They are laid out on the device of `like`."""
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
        if memory.recent is not None:
            count = memory.recent.shape[-2]
            tokens = Memory(memory.recent, torch.zeros(count), [(0, 0)] * count, count, "", "")
            recent.append((at + len(memory) + skipped - count, tokens))
    return recent


def _place(contexts: Sequence[Placed], layers: Sequence[Layer], like: Tensor) -> list[Pages]:
    bits = {memory.levels.bits if memory.levels else None for own in contexts for _, memory in own}
    as_codes = len(bits) == 1 and None not in bits
    groups: list[Group] = list(enumerate(contexts))
    if as_codes:  # each memory has levels, and therefore pages, of its own
        groups = [(context, [entry]) for context, own in groups for entry in own]
    mean_length = sum(map(_width, groups)) // len(groups)
    size = next((size for size in PAGE_SIZES if size * PAGES_EACH <= mean_length), PAGE_SIZES[-1])
    groups = [group for group in groups if group[1]]
    runs = [slice(None)] if like.device == HOST else batches(list(map(_width, groups)), POOL_SLOTS)
    parts = [_paged(groups[run], size, as_codes, layers, like) for run in runs]
    return parts[0] if len(parts) == 1 else [_joined([own.pop(0) for own in parts]) for _ in layers]


def _width(group: Group) -> int:
    return sum(memory.slots.shape[-2] for _, memory in group[1])


def _joined(parts: Sequence[Any]) -> Any:
    """`Pages`, or any of their fields, end to end."""
    if any(part is None for part in parts):
        return None
    if is_dataclass(first := parts[0]):
        return replace(parts[0], **{name: _joined([getattr(part, name) for part in parts]) for name in vars(first)})
    return torch.cat(list(parts)) if isinstance(first, Tensor) else first


def _paged(groups: Sequence[Group], size: int, as_codes: bool, layers: Sequence[Layer], like: Tensor) -> list[Pages]:
    device = like.device
    entries = [(number, at, memory.to(device)) for number, (_, own) in enumerate(groups) for at, memory in own]
    levels = [memory.levels for _, _, memory in entries if as_codes and memory.levels]
    pools = [(memory if levels else memory.dequantize()).slots for _, _, memory in entries]
    pool = pools[0] if len(pools) == 1 else torch.cat([own if levels else own.to(like) for own in pools], dim=-2)
    depth, _, heads, width, head_size = pool.shape
    sequences = len(groups) * heads  # in a layer
    routes = Routes.join([_routes(memory, at, group, sequences) for group, at, memory in entries])
    owners, positions, _, gates = (x.flatten() for x in routes.tensors)
    has_gates = any(memory.routes and memory.routes.gates is not None for _, _, memory in entries)

    order, starts = sort_into_runs(owners.where(gates > -torch.inf, depth * sequences), depth * sequences)
    sequence, firsts, lengths = _cut_pages(starts, size)
    counts = torch.bincount(sequence // sequences, minlength=depth).tolist()
    contexts = torch.tensor([context for context, _ in groups])
    page_owners = contexts[sequence % sequences // heads] * heads + sequence % heads
    sequence, firsts, lengths, page_owners = send(torch.stack([sequence, firsts, lengths, page_owners]), device)
    spots = torch.arange(size, device=device)
    is_real = spots < lengths[:, None]
    source = order[(firsts[:, None] + spots) * is_real] * is_real  # the cell in each spot, (pages, size)
    key_rows = source + source // (heads * width) * (heads * width)  # in `pool`, a layer's values follow its keys
    bias = torch.where(is_real, gates[source], HIDDEN)

    cells = pool.reshape(-1, head_size)
    wanted = torch.stack([key_rows, key_rows + heads * width])
    select = partial(F.embedding, weight=cells)
    states: Iterator[Iterable[Tensor]]
    if cells.requires_grad:  # each selection's gradient is as large as the pool, so there is only one
        states = iter(select(wanted).split(counts, dim=1))
    else:  # a layer at a time, which stays in the processor's cache
        states = (map(select, own) for own in wanted.split(counts, dim=1))
    tables = [page_owners, positions[source][:, None], bias[:, None], lengths.int()]
    if levels:
        tables.append(torch.cat([own.steps for own in levels], dim=-2).flatten()[wanted.permute(1, 2, 0)])
        frames = torch.stack([own.frames.unflatten(0, (depth, heads)) for own in levels], dim=1)
        tables.append(frames.flatten(0, 2)[sequence])
    placed = []
    for layer, held, *rest in zip(layers, states, *(x.split(counts) for x in tables), strict=True):
        keys, values, own, at, own_bias, filled, *scales = (x.to(layer.device) for x in (*held, *rest))
        if not levels:
            keys, values = Rotation.by(at[:, 0], layer.frequencies)(keys).to(like.dtype), values.to(like.dtype)
        is_flash = not (has_gates or layer.cap) and has_kernel(layer.device, like.dtype, layer.head_size)
        own_levels = PageLevels(levels[0].bits, *scales) if levels else None
        placed.append(Pages(keys, values, own, at, own_bias, own_levels, filled if is_flash else None))
    return placed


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


def _cut_pages(starts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each page's owner, first cell and length, from where each owner's cells start and the last one's end."""
    pages = (starts.diff() + size - 1) // size
    owners = torch.repeat_interleave(pages)
    firsts = starts[owners] + size * (torch.arange(len(owners)) - (pages.cumsum(0) - pages)[owners])
    return owners, firsts, (starts[owners + 1] - firsts).clamp(max=size)
