"""Keeps the keys and values of the task prompt that last followed a memory, so that its next question skips them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from ..attention.cache import MemoryCache
from ..memory.memory import Memory
from .lines import is_kv
from .reader import Reader

MOST_COLUMNS = 256  # of the sink, the stem and any text among the memories


@dataclass(frozen=True)
class _Origin:
    """All on which the columns depend."""

    pages: list[ref]  # these are placed anew when a memory, its position or the decoder changes
    ids: list[list[int]]
    numbers: Tensor  # the stem's embeddings, and the first row of each of the adapter's matrices

    @classmethod
    def of(cls, cache: MemoryCache) -> "_Origin":
        parts = [part for _, part in cache.rows[0].insertions]
        numbers = [part.flatten() for part in parts if isinstance(part, Tensor)]
        numbers += [matrix[0].to(numbers[0].device) for pair in (cache.adapter or {}).values() for matrix in pair]
        pages = [ref(shared.layers[0]) for shared in cache.shared]
        return cls(pages, [part if isinstance(part, list) else [] for part in parts], torch.cat(numbers))

    def matches(self, other: "_Origin") -> bool:
        has_same_pages = [id(pages()) for pages in self.pages] == [id(pages()) for pages in other.pages]
        return has_same_pages and self.ids == other.ids and torch.equal(self.numbers, other.numbers)


@dataclass(frozen=True)
class _Columns:
    origin: _Origin
    positions: Tensor
    layers: list[tuple[Tensor, Tensor]]


_last: WeakKeyDictionary[Memory, _Columns] = WeakKeyDictionary()  # one entry, which goes when its memory does


@contextmanager
def reusing_stem(reader: Reader, cache: MemoryCache) -> Iterator[None]:
    """Around the decoding of a cache from `open_trees`. It acts on one row that reads kv memories and little else."""
    row, parts = cache.rows[0], [part for _, part in cache.rows[0].insertions]
    memories = [part for part in parts if isinstance(part, Memory)]
    count = sum(len(part) for part in parts if not is_kv(part))
    is_autocast = torch.is_autocast_enabled(reader.decoder.device.type)
    is_repeatable = not (reader.decoder.has_hooks or reader.architecture.recurrent or is_autocast)
    is_suited = len(cache.rows) == 1 and memories and all(map(is_kv, memories)) and count <= MOST_COLUMNS
    if not (is_repeatable and is_suited):
        yield
        return
    origin, kept = _Origin.of(cache), _last.get(memories[0])
    if kept and origin.matches(kept.origin):
        cache.positions, cache.rows = kept.positions, [row.advance([])[1]]
        for layer, (keys, values) in zip(cache.layers, kept.layers, strict=True):
            layer.hold(keys, values)
        yield
        return
    yield
    layers = [(layer.keys[:1, :, :count].clone(), layer.values[:1, :, :count].clone()) for layer in cache.layers]
    _last.clear()
    _last[memories[0]] = _Columns(origin, cache.positions[:1, :count].clone(), layers)
