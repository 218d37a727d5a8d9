"""Lays the cells of kv memories out in pages, and turns their keys to where they stand."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..memory.memory import Memory, Routes
from .architecture import Architecture, AttentionLayer
from .cache import Shared
from .flash import has_kernel
from .packing import batches
from .pages import HIDDEN, PageLevels, Pages
from .rotation import Rotary
from .transfers import HOST, send, sort_into_runs

PAGE_SIZES = (256, 128, 64, 32, 16)
PAGES_EACH = 8  # that a head fills on average, of which the last is half empty
POOL_SLOTS = 8192  # that a device places at a time, so that it never holds the cells of all contexts twice
TURNED_NUMBERS = 1 << 17

Placed = Sequence[tuple[int, Memory]]  # one context's memories, each after the position at which it starts


def place(contexts: Sequence[Placed], architecture: Architecture) -> Shared:
    """Each layer's pages lie on its device. They are laid out on that of the decoder's embeddings."""
    pages: dict[AttentionLayer, Pages] = {}
    for layers, memories in (architecture.compressed, contexts), (architecture.sliding, list(map(_recent, contexts))):
        if layers:
            pages.update(zip(layers, _place(memories, layers, architecture), strict=True))
    ends = [placed[-1][0] + len(placed[-1][1]) if placed else 0 for placed in contexts]
    return Shared([pages[layer] for layer in architecture.cached], ends)


def _recent(placed: Placed) -> Placed:
    """What sliding layers read of each memory, where it stands when positions count the text's tokens."""
    recent, skipped = [], 0
    for at, memory in placed:
        skipped += memory.text_positions - len(memory)
        if memory.recent is not None:
            count = memory.recent.shape[-2]
            tokens = Memory(memory.recent, torch.zeros(count), [(0, 0)] * count, count, "", "")
            recent.append((at + len(memory) + skipped - count, tokens))
    return recent


@dataclass(frozen=True)
class _Group:
    """Memories of one context that share pages."""

    context: int
    memories: Placed

    @property
    def width(self) -> int:
        return sum(memory.slots.shape[-2] for _, memory in self.memories)


def _place(contexts: Sequence[Placed], layers: Sequence[AttentionLayer], architecture: Architecture) -> list[Pages]:
    bits = {memory.levels.bits if memory.levels else None for placed in contexts for _, memory in placed}
    as_codes = len(bits) == 1 and None not in bits
    if as_codes:  # each memory has levels, and therefore pages, of its own
        groups = [_Group(context, [entry]) for context, placed in enumerate(contexts) for entry in placed]
    else:
        groups = [_Group(context, placed) for context, placed in enumerate(contexts)]
    mean_width = sum(group.width for group in groups) // len(groups)
    page_size = next((size for size in PAGE_SIZES if size * PAGES_EACH <= mean_width), PAGE_SIZES[-1])
    groups = [group for group in groups if group.memories]
    runs = [slice(None)] if architecture.device == HOST else batches([group.width for group in groups], POOL_SLOTS)
    parts = [_Pool(groups[run], as_codes, architecture).pages(page_size, layers) for run in runs]
    return parts[0] if len(parts) == 1 else [_joined([part.pop(0) for part in parts]) for _ in layers]


def _joined(parts: Sequence[Any]) -> Any:
    """`Pages`, or any of their fields, end to end."""
    if any(part is None for part in parts):
        return None
    if is_dataclass(first := parts[0]):
        return replace(parts[0], **{name: _joined([getattr(part, name) for part in parts]) for name in vars(first)})
    return torch.cat(list(parts)) if isinstance(first, Tensor) else first


def _turned(keys: Tensor, positions: Tensor, rotary: Rotary, dtype: torch.dtype) -> Tensor:
    """On the host, in place and a few pages at a time, which stay in the processor's cache."""
    if keys.device != HOST or keys.requires_grad or keys.dtype is not dtype:
        return rotary.by(positions)(keys.float()).to(dtype)
    count = max(TURNED_NUMBERS // keys.shape[1:].numel(), 1)
    for some_keys, their_positions in zip(keys.split(count), positions.split(count), strict=True):
        some_keys.copy_(rotary.by(their_positions)(some_keys.float()))
    return keys


@dataclass(frozen=True)
class _PageMap:
    """Which cells of a pool fill each page. Pages come layer by layer, and `counts` gives each layer's number."""

    counts: list[int]
    sequences: Tensor  # (pages,): whose cells they are, as (layer × groups + group) × kv heads + head
    owners: Tensor  # (pages,), as in `Pages`
    lengths: Tensor  # (pages,)
    cells: Tensor  # (pages, page size): indices into the pool's flat routes; 0 for padding
    is_real: Tensor  # (pages, page size)
    runs: Tensor  # (layers, sequences of a layer, 2), as in `Pages`


class _Pool:
    """The slots of some groups, end to end, and their routes. A sequence is one head's cells in one group."""

    def __init__(self, groups: Sequence[_Group], as_codes: bool, architecture: Architecture) -> None:
        self.groups, self.device, self.dtype = groups, architecture.device, architecture.dtype
        entries = [(number, at, m.to(self.device)) for number, group in enumerate(groups) for at, m in group.memories]
        memories = [memory if as_codes else memory.dequantize() for _, _, memory in entries]
        self.levels = [memory.levels for memory in memories if memory.levels]
        slots = [memory.slots for memory in memories]
        if self.device == HOST and all(x.dtype is torch.float16 and not x.requires_grad for x in slots):
            self.dtype = torch.float16 if self.dtype is torch.float32 else self.dtype  # as the CPU's kernels read them
        self.slots = (
            slots[0] if len(slots) == 1 else torch.cat([x if as_codes else x.to(self.dtype) for x in slots], -2)
        )
        self.depth, _, self.heads, self.width, _ = self.slots.shape
        self.has_gates = any(memory.routes and memory.routes.gates is not None for memory in memories)
        routes = Routes.join([self._routes(memory, at, group) for group, at, memory in entries])
        self.sequences, self.positions, _, self.gates = (tensor.flatten() for tensor in routes.tensors)

    def _routes(self, memory: Memory, at: int, group: int) -> Routes:
        """A memory's routes where it stands, with sequences for owners."""
        routes = memory.full_routes()
        layers, heads = routes.owners.int() // self.heads, routes.owners.int() % self.heads
        return replace(
            routes,
            owners=(layers * len(self.groups) + group) * self.heads + heads,
            places=routes.places + at,
            gates=torch.zeros_like(routes.places) if routes.gates is None else routes.gates,
        )

    def _map(self, page_size: int) -> _PageMap:
        in_layer = len(self.groups) * self.heads
        total = self.depth * in_layer
        order, starts = sort_into_runs(self.sequences.where(self.gates > -torch.inf, total), total)
        page_counts = (starts.diff() + page_size - 1) // page_size  # of each sequence
        sequences = torch.repeat_interleave(page_counts)
        ranks = torch.arange(len(sequences)) - (page_counts.cumsum(0) - page_counts)[sequences]
        firsts = starts[sequences] + page_size * ranks
        lengths = (starts[sequences + 1] - firsts).clamp(max=page_size)
        owners = torch.tensor([group.context * self.heads + h for group in self.groups for h in range(self.heads)])
        runs = torch.stack([owners.repeat(self.depth), starts.diff()], dim=1)
        owners = runs[sequences, 0]
        counts = torch.bincount(sequences // in_layer, minlength=self.depth).tolist()
        sequences, firsts, lengths, owners = send(torch.stack([sequences, firsts, lengths, owners]), self.device)
        spots = torch.arange(page_size, device=self.device)
        is_real = spots < lengths[:, None]
        cells = order[(firsts[:, None] + spots) * is_real] * is_real
        return _PageMap(counts, sequences, owners, lengths, cells, is_real, runs.view(self.depth, in_layer, 2))

    def pages(self, page_size: int, layers: Sequence[AttentionLayer]) -> list[Pages]:
        page_map = self._map(page_size)
        counts, layer_cells = page_map.counts, self.heads * self.width
        key_rows = page_map.cells + page_map.cells // layer_cells * layer_cells  # a layer's values follow its keys
        rows = torch.stack([key_rows, key_rows + layer_cells])
        owners, lengths = page_map.owners.split(counts), page_map.lengths.int().split(counts)
        positions = self.positions[page_map.cells][:, None].split(counts)
        biases = torch.where(page_map.is_real, self.gates[page_map.cells], HIDDEN)[:, None].split(counts)
        levels = self._page_levels(page_map, rows, layers)
        placed = []
        for at, (layer, (keys, values)) in enumerate(zip(layers, self._states(rows, counts), strict=True)):
            device = layer.device
            pages = Pages(
                keys.to(device),
                values.to(device),
                owners[at].to(device),
                positions[at].to(device),
                biases[at].to(device),
                levels[at],
                runs=None if self.has_gates else page_map.runs[at],
            )
            if pages.levels is None:
                keys = _turned(pages.keys, pages.positions[:, 0], layer.rotary, self.dtype)
                pages = replace(pages, keys=keys, values=pages.values.to(self.dtype))
            if not (self.has_gates or layer.cap) and has_kernel(layer.device, self.dtype, layer.head_size):
                pages = replace(pages, lengths=lengths[at].to(layer.device))
            placed.append(pages)
        return placed

    def _states(self, rows: Tensor, counts: list[int]) -> Iterable[Iterable[Tensor]]:
        """Each layer's keys and values, from their (2, pages, page size) rows of the slots."""
        table = self.slots.reshape(-1, self.slots.shape[-1])
        if table.requires_grad:  # each selection's gradient is as large as the pool, so there is only one
            return F.embedding(rows, table).split(counts, dim=1)
        # A layer at a time, which stays in the processor's cache.
        return ([F.embedding(half, table) for half in layer_rows] for layer_rows in rows.split(counts, dim=1))

    def _page_levels(
        self, page_map: _PageMap, rows: Tensor, layers: Sequence[AttentionLayer]
    ) -> Sequence[PageLevels | None]:
        if not self.levels:
            return [None] * len(layers)
        steps = torch.cat([levels.steps for levels in self.levels], dim=-2).flatten()[rows].permute(1, 2, 0)
        frames = torch.stack([levels.frames.unflatten(0, (self.depth, self.heads)) for levels in self.levels], dim=1)
        frames = frames.flatten(0, 2)[page_map.sequences]
        by_layer = zip(layers, steps.contiguous().split(page_map.counts), frames.split(page_map.counts), strict=True)
        return [PageLevels(self.levels[0].bits, s.to(layer.device), f.to(layer.device)) for layer, s, f in by_layer]
