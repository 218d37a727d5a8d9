"""Lists a cache's pages for the kernels. It is done on the host, and serves until the cache changes its shape."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...model.attention.architecture import Architecture
from ...model.attention.cache import MemoryCache
from ...model.attention.pages import Pages
from ...model.attention.transfers import send
from ...model.decoder.passes import Pass
from .kernels import PAGE_FIELDS

PAGE_CELLS = 256  # a page's length is a multiple of this
MOST_QUERY_ROWS = 48_000  # in a layer's pages together, beyond which pages grow: each row's result is stored
FEWEST_ROWS, PROMPT_ROWS = 16, 64  # of queries, that one program takes in a step and in a longer pass
TILED_HEAD_BYTES = 256  # more rows of a larger head would not fit every GPU's shared memory
FEWEST_PAGES = 128
TOKEN_STEP = 32
ROOM = 64  # empty columns that a table lists, so that it serves as many steps
NO_CELL = -(1 << 62)

RUN = np.dtype([(name, np.int64) for name in (*PAGE_FIELDS, "layer", "context", "cell_bytes")])


class Addresses(NamedTuple):
    """The table on the device. Its sizes are rounded up, so that many caches have the same."""

    pages: Tensor  # (layers, pages, fields). Those that a token's head reads lie together
    ranges: Tensor  # (layers, tokens, kv heads, 2): the first of those pages, and their end
    buffers: Tensor  # (layers, 2): of the rows' own keys and values
    cells: Tensor  # (tokens, kv heads): where in those buffers the new ones go


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def can_list(cache: MemoryCache, architecture: Architecture) -> bool:
    """Whether the kernels can read the shared cells: they have no gates, one kind of codes, and plain strides."""
    for shared in cache.shared:
        for layer, pages in zip(architecture.cached, shared.layers, strict=True):
            if (pages.keys.dim() == 3 and pages.runs is None) or pages.positions.dtype is not torch.float32:
                return False
            if any(x.stride()[-2:] != (x.shape[-1], 1) for x in (pages.keys, pages.values)):
                return False
            turns_whole_heads = 2 * len(layer.rotary.frequencies) in (0, layer.head_size)
            if not (turns_whole_heads if pages.levels else pages.keys.dtype is architecture.dtype):
                return False
    return len(_code_widths(cache)) <= 1


def _code_widths(cache: MemoryCache) -> set[int]:
    return {levels.bits for shared in cache.shared if (levels := shared.layers[0].levels)}


class PageTable:
    """For passes of one width. Rows are padded to it, and a row's own tokens are pages like any other.

    It moves those tokens into buffers with room, which holds zeros, so that it can be read under a mask.
    """

    def __init__(self, forward: Pass, architecture: Architecture, earlier: "PageTable | None") -> None:
        cache, layer = forward.cache, architecture.cached[0]
        rows, self.width = forward.packing.shape
        self.shared, self.contexts = list(cache.shared), [row.contexts for row in cache.rows]  # keeps the cells alive
        self.bits = max(_code_widths(cache), default=0)
        is_tiled = self.width > 1 and layer.head_size * architecture.dtype.itemsize <= TILED_HEAD_BYTES
        self.query_rows = max(power_of_two(layer.group), PROMPT_ROWS if is_tiled else FEWEST_ROWS)
        self.tokens = min(power_of_two(rows * self.width), -(-rows * self.width // TOKEN_STEP) * TOKEN_STEP)
        columns = cache.positions.shape[1] + ROOM
        self.positions = cache.positions.new_empty(rows, columns)
        self.buffers: list[list[Tensor]]
        if earlier and earlier.has_buffers_of(cache) and earlier.buffers[0][0].shape[2] >= columns:
            self.buffers = earlier.buffers
        else:
            shape = 2, rows, layer.kv_heads, columns + forward.ahead + max(ROOM, columns // 8), layer.head_size
            like = self.positions.new_empty(0, dtype=architecture.dtype)
            self.buffers = [tokens.move_into(list(like.new_zeros(shape))) for tokens in cache.layers]
        tables = (*self._list_pages(layer.kv_heads, self.query_rows // layer.group), *self._list_buffers())
        self._addresses = Addresses(*(send(torch.from_numpy(table), layer.device) for table in tables))

    def has_buffers_of(self, cache: MemoryCache) -> bool:
        return all(layer.is_in(buffers) for layer, buffers in zip(cache.layers, self.buffers, strict=True))

    def fits(self, forward: Pass) -> bool:
        cache = forward.cache
        has_room = forward.packing.shape[1] == self.width and cache.positions.shape[1] <= self.positions.shape[1]
        has_cells = list(map(id, cache.shared)) == list(map(id, self.shared))
        has_rows = [row.contexts for row in cache.rows] == self.contexts
        return has_room and has_cells and has_rows and self.has_buffers_of(cache)

    def addresses(self, cache: MemoryCache) -> Addresses:
        """For the pass whose tokens are the cache's last columns."""
        columns = cache.positions.shape[1]
        self.positions.copy_(F.pad(cache.positions, (0, self.positions.shape[1] - columns), value=torch.inf))
        return self._addresses._replace(cells=self._addresses.cells + (columns - self.width))

    def _list_buffers(self) -> tuple[np.ndarray, np.ndarray]:
        rows, heads, capacity, _ = self.buffers[0][0].shape
        cells = np.full((self.tokens, heads), NO_CELL)
        starts = capacity * np.arange(rows * heads).reshape(rows, 1, heads)
        cells[: rows * self.width] = (starts + np.arange(self.width)[:, None]).reshape(-1, heads)
        return np.array([[buffer.data_ptr() for buffer in pair] for pair in self.buffers]), cells

    def _list_pages(self, heads: int, tile_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """`Addresses.pages` and `Addresses.ranges`."""
        layers, pages = len(self.buffers), _cut(self._readings(heads, tile_tokens), MOST_QUERY_ROWS // self.query_rows)
        shape = layers, self.tokens, heads
        readers = np.ravel_multi_index((pages["layer"], pages["first_token"], pages["head"]), shape)  # (pages,)
        order = np.argsort(readers, kind="stable")
        pages, readers = pages[order], readers[order]
        counts = np.bincount(pages["layer"], minlength=layers)
        table = np.zeros((layers, max(power_of_two(int(counts.max())), FEWEST_PAGES), len(PAGE_FIELDS)), np.int64)
        table[pages["layer"], _ranks(counts)] = pages.view(np.int64).reshape(len(pages), -1)[:, : len(PAGE_FIELDS)]

        tokens = np.arange(self.tokens)
        first_tokens = tokens - tokens % self.width % tile_tokens  # of each token's tile
        tiles = np.arange(np.prod(shape)).reshape(shape)[:, first_tokens]  # numbered as the readers are
        ranges = np.searchsorted(readers, np.stack([tiles, tiles + 1], axis=-1))
        ranges -= (counts.cumsum() - counts)[:, None, None, None]  # from the start of each layer's pages
        ranges[:, len(self.contexts) * self.width :] = 0  # what follows the last row reads nothing
        return table, np.ascontiguousarray(ranges)

    def _readings(self, heads: int, tile_tokens: int) -> np.ndarray:
        """Each run of cells, once for each tile that reads it. A tile is the tokens of a row that one program takes."""
        tile_starts = np.arange(0, self.width, tile_tokens)
        rows, starts = np.arange(len(self.contexts)).repeat(len(tile_starts)), np.tile(tile_starts, len(self.contexts))
        sources = [[_runs_of_rows(keys, values, self.positions) for keys, values in self.buffers]]
        sources += [[_runs(pages, heads) for pages in shared.layers] for shared in self.shared]
        contexts = np.array([[row, *numbers] for row, numbers in enumerate(self.contexts)])  # (rows, sources)
        readings = []
        for by_layer, row_contexts in zip(sources, contexts.T, strict=True):
            runs = np.concatenate(by_layer)
            runs["layer"] = np.arange(len(by_layer)).repeat(list(map(len, by_layer)))
            tiles, chosen = np.nonzero(row_contexts[rows, None] == runs["context"])
            runs = runs[chosen]
            runs["first_token"] = (rows * self.width + starts)[tiles]
            runs["tokens"] = np.minimum(self.width - starts, tile_tokens)[tiles]
            readings.append(runs)
        return np.concatenate(readings)


def _runs(pages: Pages, heads: int) -> np.ndarray:
    if pages.runs is None:  # what a fork's rows had read
        return _runs_of_rows(pages.keys, pages.values, pages.positions[:, 0, 0])
    owners, lengths = pages.runs.numpy().T
    runs, counts = np.zeros(len(owners), RUN), -(-lengths // pages.keys.shape[1])
    runs["context"], runs["head"], runs["length"] = owners // heads, owners % heads, lengths
    runs["cell_bytes"] = pages.keys.shape[2] * pages.keys.element_size()
    tensors = {"keys": pages.keys, "values": pages.values, "positions": pages.positions}
    if pages.levels:
        tensors |= {"steps": pages.levels.steps, "frames": pages.levels.frames}
    for name, tensor in tensors.items():
        runs[name] = _address(tensor, counts.cumsum() - counts)
    return runs


def _runs_of_rows(keys: Tensor, values: Tensor, positions: Tensor) -> np.ndarray:
    """From (rows, kv heads, columns, head size), and the positions of the (rows, columns) that are to be read."""
    runs = np.zeros(keys.shape[0] * keys.shape[1], RUN)
    runs["context"], runs["head"] = rows, heads = np.divmod(np.arange(len(runs)), keys.shape[1])
    runs["length"], runs["cell_bytes"] = positions.shape[1], keys.shape[3] * keys.element_size()
    runs["keys"], runs["values"] = _address(keys, rows, heads), _address(values, rows, heads)
    runs["positions"] = _address(positions, rows)
    return runs


def _address(tensor: Tensor, *indices: np.ndarray) -> np.ndarray:
    offsets = np.sum([index * stride for index, stride in zip(indices, tensor.stride(), strict=False)], axis=0)
    return tensor.data_ptr() + offsets * tensor.element_size()


def _cut(runs: np.ndarray, most_pages: int) -> np.ndarray:
    """The runs in pages, of one length in each layer, so that its programs take equally long."""
    cells = np.bincount(runs["layer"], runs["length"]).astype(np.int64)
    sizes = (PAGE_CELLS * -(-cells // (PAGE_CELLS * most_pages)))[runs["layer"]]
    counts = -(-runs["length"] // sizes)
    pages, sizes = runs.repeat(counts), sizes.repeat(counts)
    skipped = _ranks(counts) * sizes
    pages["length"] = np.minimum(pages["length"] - skipped, sizes)
    pages["keys"] += skipped * pages["cell_bytes"]
    pages["values"] += skipped * pages["cell_bytes"]
    pages["positions"] += skipped * 4  # in float32, as are a cell's two steps
    pages["steps"] += skipped * 8 * (pages["steps"] != 0)
    return pages


def _ranks(counts: np.ndarray) -> np.ndarray:
    """For groups of those sizes, end to end, each member's place in its group."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
