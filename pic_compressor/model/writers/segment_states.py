"""Takes the keys and values of a batch's segments out of the cache in which they were read."""

import torch
from torch import Tensor

from ..attention.architecture import AttentionLayer
from ..attention.cache import MemoryCache
from ..attention.rotation import Rotary, Rotation
from ..attention.token_layer import TokenLayer
from .batch import SegmentBatch


class SegmentStates:
    """Keys come free of position. Each layer is taken once, and then leaves the cache."""

    def __init__(self, cache: MemoryCache, batch: SegmentBatch, sink_width: int) -> None:
        self.cache, self.rows, self.columns = cache, batch.segment_of_token, sink_width + batch.offsets
        self.recurrent = [row.state for row in cache.rows]  # at each segment's end
        self._positions = cache.positions[self.rows, self.columns]
        self._sliding_positions = cache.in_tokens(cache.positions)[self.rows, self.columns]
        self._rotations: dict[tuple[Rotary, bool], Rotation] = {}

    def take(self, layer: AttentionLayer, tokens: Tensor, heads: Tensor) -> Tensor:
        """(cells, 2, head size) in float32, for pairs of a token and a kv head of that layer."""
        held, self.cache.layers[layer.cache_index] = self.cache.layers[layer.cache_index], TokenLayer()
        index = tuple(numbers.to(layer.device) for numbers in (self.rows[tokens], heads, self.columns[tokens]))
        keys, values = held.keys.detach()[index].float(), held.values.detach()[index].float()
        keys = self._turn_back(layer).at(tokens.to(layer.device))(keys)
        return torch.stack([keys, values], dim=1).to(tokens.device)

    def take_all(self, layer: AttentionLayer) -> Tensor:
        """(2, kv heads, tokens, head size)"""
        shape = layer.kv_heads, len(self.rows)
        cells = torch.arange(shape[0] * shape[1], device=self.rows.device)
        return self.take(layer, cells % shape[1], cells // shape[1]).unflatten(0, shape).movedim(2, 0)

    def _turn_back(self, layer: AttentionLayer) -> Rotation:
        if (kind := (layer.rotary, bool(layer.window))) not in self._rotations:
            self._rotations[kind] = layer.rotary.by(-(self._sliding_positions if layer.window else self._positions))
        return self._rotations[kind]
