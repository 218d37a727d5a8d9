"""Fits the values of an even memory to the attention that its dropped cells drew, in closed form.

The decoder repeats each segment, which gives queries that look all over it. For each head, let Y be its outputs on
those queries after the text, Y' those after the kept cells alone, and X the attention that the kept cells then draw.
The values move by the ridge regression

    ΔV = (XᵀX + λI)⁻¹ Xᵀ (Y − Y')

Keys stay as they are, and no cell gets a bias, so a stock engine can read the result.
"""

import copy
from itertools import accumulate

import torch
from torch import Tensor

from ..attention.architecture import AttentionLayer
from ..attention.cache import MemoryCache
from ..attention.packing import Packing
from ..decoder.passes import Pass
from ..decoder.reader import Reader
from .batch import SegmentBatch
from .oracle import attention_weights, repeat_request

RIDGE = 0.3  # λ, beside attention weights that sum to 1 for each query


class ValueFit:
    """Has the decoder repeat each segment of a batch, which it has just read into `cache`. That is left as it was."""

    @torch.no_grad()
    def __init__(self, reader: Reader, batch: SegmentBatch, cache: MemoryCache) -> None:
        self.reader, self.batch, self.cache = reader, batch, copy.deepcopy(cache)
        self.starts = [row.position for row in cache.rows]
        self.first_column = cache.positions.shape[1]  # of the repeats
        ids: list[int] = []
        positions: list[int] = []
        self.lengths = []
        for segment, row in zip(batch.segments, cache.rows, strict=True):
            end = row.position + len(segment.ids)
            skipped = 0 if reader.can_move else sum(count for _, count in row.skips)  # by absolute positions
            repeat = [*repeat_request(reader), *segment.ids.tolist()][: reader.window - end - skipped]
            ids += repeat
            positions += range(end, end + len(repeat))
            self.lengths.append(len(repeat))
        self.queries: dict[int, Tensor] = {}
        if ids:
            packing = Packing(self.lengths, reader.decoder.device)
            forward = Pass(self.cache, packing, reader.tensor(positions), queries=self.queries)
            reader.run(forward, reader.embed(reader.tensor(ids)))

    @torch.no_grad()
    def changes(self, cells: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        """What to add to `cells`, (cells, 2, head size) in the text's order. `places` count from each segment."""
        layers, changes = self.reader.architecture.compressed, torch.zeros_like(cells)
        heads = layers[0].kv_heads
        sizes = [slots * len(layers) * heads for slots in self.batch.slots.lengths]
        for row, (first, segment_owners) in enumerate(zip(accumulate([0, *sizes]), owners.split(sizes), strict=False)):
            if not self.lengths[row]:  # the segment ends where the window does
                continue
            by_head = first + segment_owners.argsort(stable=True).view(len(layers), heads, -1)
            for layer, kept in zip(layers, by_head, strict=True):
                change = self._solve(layer, row, cells[kept].to(layer.device), places[kept].to(layer.device))
                changes[kept, 1] = change.to(changes)
        return changes

    def _solve(self, layer: AttentionLayer, row: int, cells: Tensor, places: Tensor) -> Tensor:
        """ΔV, (kv heads, slots, head size), for one layer's `cells` of one segment."""
        tokens, slots, sink_width = self.batch.tokens.lengths[row], cells.shape[1], len(self.reader.layout.sink)
        held, first_query = self.cache.layers[layer.cache_index], sum(self.lengths[:row])
        queries = self.queries[layer.index][first_query : first_query + self.lengths[row]]
        states = torch.stack([held.keys[row], held.values[row]]).float()  # (2, kv heads, columns, head size)
        sink, text = states[:, :, :sink_width], states[:, :, sink_width : sink_width + tokens]
        repeat = states[:, :, self.first_column : self.first_column + len(queries)]

        def attend(context: list[Tensor]) -> tuple[Tensor, Tensor]:
            keys, values = torch.cat([*context, repeat], dim=2)
            weights = attention_weights(layer, queries, keys).flatten(1, 2)
            return weights, weights @ values

        # A memory is shorter than its text, so it and the sink move up to the queries, which stay where they are.
        gap = places.new_tensor(tokens - slots)
        moved_sink = torch.stack([layer.rotary.by(gap)(sink[0]), sink[1]])
        kept = torch.stack([layer.rotary.by(self.starts[row] + gap + places)(cells[:, :, 0]), cells[:, :, 1]])
        (_, wanted), (weights, given) = attend([sink, text]), attend([moved_sink, kept])
        drawn = weights[..., sink_width : sink_width + slots]
        ridge = RIDGE * torch.eye(slots, device=drawn.device)
        return torch.linalg.solve(drawn.mT @ drawn + ridge, drawn.mT @ (wanted - given))
