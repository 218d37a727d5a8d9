"""The `corrected` form of kv memory: every head gets one cell from each block, by pooling."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..configuration_pic import PicCompressorConfig
from ..decoder.reader import Reader
from .base import Writer
from .batch import SegmentBatch, unit_rms
from .draft import Written
from .segment_states import SegmentStates


class PooledWriter(Writer):
    """Slots are made from each layer's input, so memory tokens stop at the last layer's door."""

    def __init__(self, config: PicCompressorConfig, source: Reader, target: Reader) -> None:
        layers = source.architecture.compressed
        if len(layers) < source.architecture.depth or source.architecture.recurrent:
            raise ValueError(f"Not every layer of {source.name} has full attention, so it needs form='selected'.")
        super().__init__(config, source, target, depth=len(layers), adapted=len(layers) - 1)
        shape = source.config.hidden_size, layers[0].kv_heads, layers[0].head_size, config.correction_rank
        self.writers = nn.ModuleList(Pooler(*shape) for _ in layers)

    def forward(self, batch: SegmentBatch) -> Written:
        token_inputs: list[Tensor] = []
        memory_inputs: list[Tensor] = []
        cache = self.read_segments(batch, observe=lambda layer, hidden, inputs: token_inputs.append(inputs))
        states = SegmentStates(cache, batch, self.sink_width)
        self.read_memory_tokens(batch, cache, lambda layer, hidden, inputs: memory_inputs.append(inputs), False)
        slots = []
        for at, (layer, pool) in enumerate(zip(self.reader.architecture.compressed, self.writers, strict=True)):
            by_token = states.take_all(layer).permute(2, 1, 0, 3)
            slots.append(pool(batch, by_token, token_inputs[at], memory_inputs[at]).permute(2, 1, 0, 3))
        return Written(torch.stack(slots))


class Pooler(nn.Module):
    """One layer's slots: the block's keys and values pooled, then corrected by the memory token.

        weight = softmax over the block of  w·rms(x_token) + a·salience
        slot   = (1 + gain) · Σ weight · state  +  U D rms(x_memory) + bias

    Untrained, it is a salience-weighted mean, which the decoder can already read.
    """

    def __init__(self, hidden: int, heads: int, head_size: int, rank: int) -> None:
        super().__init__()
        self.score = nn.Parameter(torch.zeros(heads, hidden))
        self.salience_weight = nn.Parameter(torch.full((heads,), 0.7))
        self.gain = nn.Parameter(torch.zeros(heads, 2, head_size))  # keys, values
        self.down = nn.Linear(hidden, 2 * rank, bias=False)
        self.key_up = nn.Linear(rank, heads * head_size)
        self.value_up = nn.Linear(rank, heads * head_size)
        for parameter in (*self.key_up.parameters(), *self.value_up.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, batch: SegmentBatch, states: Tensor, token_inputs: Tensor, memory_inputs: Tensor) -> Tensor:
        """`states` (tokens, heads, 2, head size), keys free of position, give slots of the same layout."""
        dtype = self.score.dtype
        scores = F.linear(unit_rms(token_inputs.to(dtype)), self.score) + batch.salience[:, None] * self.salience_weight
        pooled = batch.block_sum(batch.block_softmax(scores.float())[..., None, None] * states)
        for_keys, for_values = self.down(unit_rms(memory_inputs.to(dtype))).chunk(2, dim=-1)
        corrections = [self.key_up(for_keys), self.value_up(for_values)]
        return (1 + self.gain) * pooled + torch.stack([c.view_as(pooled[:, :, 0]) for c in corrections], dim=2)
