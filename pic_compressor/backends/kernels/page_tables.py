"""Tells the kernels where a cache's shared cells lie."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...model.attention.cache import MemoryCache
from ...model.attention.pages import Pages
from .packed import address
from .records import PageTable


class PageTables:
    """Each table is made once, and kept as long as its cache or pages are."""

    def __init__(self, head_size: int) -> None:
        self.head_size = head_size
        self._of_caches: WeakKeyDictionary[MemoryCache, np.ndarray] = WeakKeyDictionary()
        self._of_pages = WeakIdKeyDictionary()

    def of(self, cache: MemoryCache) -> np.ndarray:
        """`Job.shared`"""
        if (tables := self._of_caches.get(cache)) is None:
            all_pages = [pages for shared in cache.shared for pages in shared.layers]
            tables = self._of_caches[cache] = np.array(list(map(self._of_layer, all_pages)), np.int64)
        return tables

    def _of_layer(self, pages: Pages) -> PageTable:
        if (entry := self._of_pages.get(pages)) is None:
            entry = self._of_pages.setdefault(pages, _describe(pages, self.head_size))
        return entry[0]


def _describe(pages: Pages, size: int) -> tuple[PageTable, dict[str, Tensor]]:
    """The table, and the tensors to which it points."""
    (*shape, cells, width), levels = pages.keys.shape, pages.levels
    if width != (size * levels.bits // 8 if levels else size):
        raise ValueError(f"This memory's keys do not have the {size} numbers of the decoder's heads.")
    keys, values = pages.keys.flatten(0, -3), pages.values.flatten(0, -3)
    if not (levels or keys.dtype is values.dtype is torch.float16):
        keys, values = keys.float(), values.float()
    if not keys.stride() == values.stride() == (keys.stride(0), width, 1):
        keys, values = keys.contiguous(), values.contiguous()
    positions, bias = (x.expand(*shape, 1, cells).float().contiguous() for x in (pages.positions, pages.bias))
    tensors = {"keys": keys, "values": values, "owners": pages.owners.long().contiguous()}
    tensors |= {"positions": positions, "bias": bias}
    if levels:
        tensors |= {"steps": levels.steps.float().contiguous(), "frames": levels.frames.float().contiguous()}
    table = PageTable(
        pages=len(keys),
        cells=cells,
        step=keys.stride(0) * keys.element_size() // 4,
        bits=levels.bits if levels else 8 * keys.element_size(),
        **{"steps": 0, "frames": 0} | {name: address(tensor) for name, tensor in tensors.items()},
    )
    return table, tensors
