"""Chooses each pass's way on a GPU: a replayed graph for a short one, and compiled layers for the others."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...model.attention.cache import Factors, MemoryCache
from ...model.decoder.cached_attention import CachedAttention
from ...model.decoder.loaded import lasting_tensors
from ...model.decoder.modules import Decoder
from ...model.decoder.passes import Pass, may_compile
from .attention import NO_POSITION, PagedAttention, padded, run_trial, unpadded
from .compiling import can_compile, falling_back
from .graphs import Graphs, in_turn
from .layers import Layers
from .page_table import Addresses, PageTable, can_list

MOST_REPLAYED_TOKENS = 512  # with padding. In a longer pass the device, not the host, sets the pace


@dataclass(frozen=True)
class _Prepared:
    """What the passes into one cache have in common. `name` tells its adapter's weights from any others."""

    table: PageTable
    adapter: Factors | None
    name: Hashable


class CudaBackend:
    """It declines the memory tokens' passes, whose adapters are PEFT's modules."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.architecture = decoder, decoder.architecture
        self.layers, self.graphs = Layers(decoder), Graphs()
        self._prepared: WeakKeyDictionary[MemoryCache, _Prepared] = WeakKeyDictionary()
        self._tried: set[tuple[int, int]] = set()  # the variants of the kernels that have passed their trial

    def logits(self, states: Tensor) -> None:
        return None

    def run(self, forward: Pass, embeddings: Tensor) -> Tensor | None:
        if forward.adapter or not (may_compile.get() and can_compile(self.decoder.device)):
            return None
        if not (self._is_replayable(forward) and (prepared := self._prepare(forward))):
            return self._run_compiled(forward, embeddings)
        with falling_back(), in_turn(self.decoder.device), lasting_tensors(self.decoder.device):
            return self._replay(forward, embeddings, prepared)
        return None  # the cache's layers have not grown, so the general path can take the same pass

    def _run_compiled(self, forward: Pass, embeddings: Tensor) -> Tensor:
        def watch(index: int, hidden: Tensor, inputs: Tensor, queries: Tensor) -> None:
            if forward.observe:
                forward.observe(index, hidden, inputs)
            if forward.queries is not None:
                forward.queries[index] = queries

        layers = Layers(self.decoder, forward.cache.adapter) if forward.cache.adapter else self.layers
        attention = CachedAttention(forward, self.architecture)
        hidden = layers.run(embeddings, attention, forward.depth, forward.needs_states, watch)
        hidden = hidden if forward.wanted is None else hidden[forward.wanted]
        return layers.normed(hidden) if forward.is_normed else hidden

    def _is_replayable(self, forward: Pass) -> bool:
        """A short pass through every layer, with a causal mask, of which nothing is asked but its last states."""
        (rows, width), cache = forward.packing.shape, forward.cache
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self.decoder.device.type):
            return False
        if any(extra is not None for extra in (forward.observe, forward.queries, forward.visible, forward.branches)):
            return False
        is_whole = forward.depth in (None, self.architecture.depth) and forward.is_normed
        is_level = all(layer.get_seq_length() == cache.positions.shape[1] - width for layer in cache.layers)
        return is_whole and is_level and rows * width <= MOST_REPLAYED_TOKENS

    def _prepare(self, forward: Pass) -> _Prepared | None:
        cache, earlier = forward.cache, self._prepared.get(forward.cache)
        if earlier and earlier.adapter is cache.adapter and earlier.table.fits(forward):
            return earlier
        if not can_list(cache, self.architecture):
            return None
        with lasting_tensors(self.decoder.device):
            table = PageTable(forward, self.architecture, earlier.table if earlier else None)
        factors = [factor for pair in (cache.adapter or {}).values() for factor in pair]
        name = table.query_rows, table.bits, tuple((x.data_ptr(), x.shape, x.dtype) for x in factors)
        self._prepared[cache] = _Prepared(table, cache.adapter, name)
        return self._prepared[cache]

    def _replay(self, forward: Pass, embeddings: Tensor, prepared: _Prepared) -> Tensor:
        table, cache = prepared.table, forward.cache
        embeddings = padded(forward, embeddings.to(self.decoder.dtype), table.tokens)
        positions = padded(forward, forward.positions.float(), table.tokens, NO_POSITION)
        addresses, variant = table.addresses(cache), (table.query_rows, table.bits)
        if variant not in self._tried:
            run_trial(PagedAttention(positions, addresses, *variant), forward, self.architecture)
            self._tried.add(variant)
        function = partial(_run_paged, self.layers, prepared.adapter, variant)
        states = unpadded(forward, self.graphs.run(prepared.name, function, [embeddings, positions, *addresses]))
        states = states if forward.wanted is None else states[forward.wanted]
        for layer in cache.layers:
            layer.resize(cache.positions.shape[1])
        return states


def _run_paged(
    layers: Layers,
    adapter: Factors | None,
    variant: tuple[int, int],
    embeddings: Tensor,
    positions: Tensor,
    *table: Tensor,
) -> Tensor:
    """What a graph records."""
    layers = Layers(layers.decoder, adapter) if adapter else layers
    return layers.normed(layers.run(embeddings, PagedAttention(positions, Addresses(*table), *variant)))
