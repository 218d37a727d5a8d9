"""Takes the keys and values of a batch's segments out of the cache in which they were read."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .batch import SegmentBatch
from .cache import MemoryCache, TokenLayer
from .decoder import Layer
from .rotation import Rotation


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
        keys, values = (
            x.detach()[self.rows[tokens], heads, self.columns[tokens]].float() for x in (held.keys, held.values)
        )
        return torch.stack([self._turn_back(layer.frequencies, bool(layer.window)).at(tokens)(keys), values], dim=1)

    def take_all(self, number: int) -> Tensor:
        """(2, kv heads, tokens, head size)"""
        shape = self.layers[number].kv_heads, len(self.rows)
        heads, tokens = torch.ones(shape, device=self.rows.device).nonzero().unbind(1)
        return self.take(number, tokens, heads).unflatten(0, shape).movedim(2, 0)
