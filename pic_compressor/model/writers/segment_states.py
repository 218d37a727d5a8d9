"""Takes the keys and values of a batch's segments out of the cache in which they were read."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..attention.cache import MemoryCache, TokenLayer
from ..attention.rotation import Rotation
from ..decoder.layers import Layer
from .batch import SegmentBatch


class SegmentStates:
    """Keys come free of position. Each layer is taken once, and then leaves the cache."""

    def __init__(self, cache: MemoryCache, batch: SegmentBatch, layers: Sequence[Layer], sink_width: int) -> None:
        self.cache, self.layers = cache, layers
        self.rows, self.columns = batch.segment_of_token, sink_width + batch.offsets
        clocks = cache.positions, cache.in_tokens(cache.positions)
        plain, sliding = (-positions[self.rows, self.columns] for positions in clocks)
        self._turn_back = functools.cache(
            lambda frequencies, slides: Rotation.by(sliding if slides else plain, frequencies)
        )

    def take(self, number: int, tokens: Tensor, heads: Tensor) -> Tensor:
        """(cells, 2, head size) in float32, for pairs of a token and a kv head of that layer."""
        layer, held = self.layers[number], self.cache.layers[number]
        self.cache.layers[number] = TokenLayer()
        rows, columns, heads, there = (
            x.to(layer.device) for x in (self.rows[tokens], self.columns[tokens], heads, tokens)
        )
        keys, values = (x.detach()[rows, heads, columns].float() for x in (held.keys, held.values))
        keys = self._turn_back(layer.frequencies, bool(layer.window)).at(there)(keys)
        return torch.stack([keys, values], dim=1).to(tokens.device)

    def take_all(self, number: int) -> Tensor:
        """(2, kv heads, tokens, head size)"""
        shape = self.layers[number].kv_heads, len(self.rows)
        cells = torch.arange(shape[0] * shape[1], device=self.rows.device)
        return self.take(number, cells % shape[1], cells // shape[1]).unflatten(0, shape).movedim(2, 0)
