"""A decoding step whose shapes and addresses never change, so that a GPU can replay it as one graph."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..model.attention.architecture import AttentionLayer
from ..model.attention.cache import MemoryCache
from ..model.attention.pages import HIDDEN, Pages
from ..model.attention.reference import PageQueries, attend
from ..model.decoder.backend import UnsuitedBackend
from ..model.decoder.cached_attention import readers_of
from ..model.decoder.modules import Decoder
from ..model.decoder.passes import Pass
from .cuda_graphs import Graph, can_record
from .plain_decoders import check_plain

MOST_ROOM = 1024  # columns. Every step reads the empty ones too, so a longer reply is recorded again
PLAIN_STEPS = 4  # before a step is recorded: a short answer would not repay it
ALIGNMENT = 16  # of columns, for matrix products in 16 bits


class CudaSteps:
    """The backend. It takes the passes of at most one token a row, in a cache for which `generate` has planned many."""

    def __init__(self, decoder: Decoder, weight_bits: int | None) -> None:
        devices = {decoder.device, *(layer.device for layer in decoder.architecture.cached)}
        if weight_bits or len(devices) > 1 or not can_record(decoder.device):
            raise UnsuitedBackend("replayed steps take exact weights on one CUDA device")
        check_plain(decoder)  # experts and quantised projections may wait for the host
        if (getattr(decoder.config, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
            raise UnsuitedBackend("dynamic rotary scaling waits for the device")
        self.decoder = decoder
        self.steps: WeakKeyDictionary[MemoryCache, FixedStep] = WeakKeyDictionary()

    def run(self, forward: Pass, embeddings: Tensor) -> Tensor | None:
        cache, step = forward.cache, self.steps.get(forward.cache)
        if cache.planned <= (0 if step else PLAIN_STEPS + 1) or not _is_step(forward):
            return None
        if step is None or not step.fits(cache):
            step = self.steps[cache] = FixedStep(cache, self.decoder, min(cache.planned, MOST_ROOM))
        cache.planned -= 1
        return step(forward, embeddings)

    def logits(self, states: Tensor) -> None:
        return None


def _is_step(forward: Pass) -> bool:
    """At most a token for each row, after all that the row holds, and nothing asked of it but its last states."""
    extras = forward.wanted, forward.depth, forward.observe, forward.queries, forward.adapter, forward.visible
    if forward.packing.shape[1] > 1 or not forward.is_normed or any(extra is not None for extra in extras):
        return False
    cache = forward.cache
    return cache.layers[0].get_seq_length() > 0 and not any(map(forward.is_amid, range(len(cache.shared))))


class FixedStep:
    """The `Attention` of a token in every row. It reads all of the rows' buffers, of which `bias` hides the empty part.

    It writes to the cache's own buffers, so any other pass may come between two steps.
    """

    def __init__(self, cache: MemoryCache, decoder: Decoder, room: int) -> None:
        like, self.decoder, self.adapter = cache.layers[0].keys, decoder, cache.adapter
        rows, heads, columns, _ = like.shape
        self.capacity, ones = -(-(columns + room) // ALIGNMENT) * ALIGNMENT, [1] * rows
        self.buffers = [
            layer.move_into([like.new_zeros(rows, heads, self.capacity, like.shape[3]) for _ in "kv"])
            for layer in cache.layers
        ]
        self.embeddings = like.new_zeros(rows, decoder.architecture.embedding_size)
        self.position_ids, self.column = like.new_zeros(rows, dtype=torch.long), like.new_zeros(1, dtype=torch.long)
        self.bias = cache.positions.new_zeros(rows, 1, 1, self.capacity)

        readers = readers_of(ones, range(rows), rows, heads, like.device).unflatten(0, (rows, heads))
        token_pages = (Pages(keys, values, readers[..., 0], self.bias, self.bias) for keys, values in self.buffers)
        self.tokens = [PageQueries(pages, readers, self.bias) for pages in token_pages]
        self.shared: list[list[PageQueries]] = [[] for _ in cache.layers]
        for number, shared in enumerate(cache.shared):
            table = readers_of(ones, [row.contexts[number] for row in cache.rows], len(shared.ends), heads, like.device)
            for of_layer, pages in zip(self.shared, shared.layers, strict=True):
                if pages.owners.numel():
                    of_layer.append(PageQueries(pages, table[pages.owners], pages.bias, pages.lengths))
        self.taken = 0
        self.graph: Graph | None = None

    def fits(self, cache: MemoryCache) -> bool:
        is_held = all(layer.is_in(buffers) for layer, buffers in zip(cache.layers, self.buffers, strict=True))
        return is_held and cache.adapter is self.adapter and cache.positions.shape[1] <= self.capacity

    def __call__(self, forward: Pass, embeddings: Tensor) -> Tensor:
        """A row without a token reads zeros, into a column that is padding."""
        cache, columns = forward.cache, forward.cache.positions.shape[1]
        self.embeddings.copy_(forward.packing.pad(embeddings)[:, 0])
        self.position_ids.copy_(forward.packing.pad(forward.positions)[:, 0])
        self.column.fill_(columns - 1)
        self.bias.fill_(HIDDEN)[:, 0, 0, :columns].masked_fill_(cache.positions < torch.inf, 0)

        def compute() -> Tensor:  # nothing in it asks the device for a number
            return self.decoder.run(forward, self.embeddings, self)

        if self.taken == PLAIN_STEPS:
            self.graph = Graph(compute, embeddings.device)
        self.taken += 1
        states = (self.graph or compute)()
        for layer, (keys, _) in zip(cache.layers, self.buffers, strict=True):
            layer.extend(keys, (*keys.shape[:2], 1, keys.shape[3]), 0)
        return forward.packing.pack(states[:, None])

    def store(self, layer: AttentionLayer, keys: Tensor, values: Tensor) -> None:
        for buffer, states in zip(self.buffers[layer.cache_index], (keys, values), strict=True):
            buffer.index_copy_(2, self.column, states[:, :, None])

    def read(self, layer: AttentionLayer, queries: Tensor) -> Tensor:
        shared = [
            replace(x, pages=x.pages.widened(layer.rotary, queries.dtype)) for x in self.shared[layer.cache_index]
        ]
        return attend(queries, layer, self.tokens[layer.cache_index], shared)
