"""The trained heads that turn the compressor's states into slots, one for each carrier."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import Packing
from .segments import Segment

CORRECTION_SCALE = 0.3
RMS_EPSILON = 1e-6


class SegmentBatch:
    """Segments as tensors. `ids`, `salience` and `offsets` are packed by token; `centres` and `ranks` by slot."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        def packed(arrays: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(device)

        self.segments = segments
        self.first_slots = torch.tensor([s.first_slot for s in segments], device=device)
        self.tokens = Packing([len(s.ids) for s in segments], device)
        self.slots = Packing([s.slots for s in segments], device)
        self.ids = packed([s.ids for s in segments])
        self.salience = packed([s.salience for s in segments])
        self.offsets = packed([np.arange(len(s.ids)) for s in segments])
        self.ranks = packed([np.arange(s.slots) for s in segments])
        starts, ends = packed([s.edges[:-1] for s in segments]), packed([s.edges[1:] for s in segments])
        self.centres = (starts + ends - 1) / 2
        self.segment_lengths = packed([np.full(s.slots, len(s.ids)) for s in segments])
        self.slot_of_token = torch.repeat_interleave(ends - starts)
        own_block = self.tokens.pad(self.ranks[self.slot_of_token], -1)
        # (segments, slots, tokens)
        self.in_block = own_block[:, None, :] == torch.arange(self.slots.shape[1], device=device)[:, None]

    def block_max(self, scores: Tensor) -> Tensor:
        """The maximum of `scores` (tokens, ...) over each block."""
        index = self.slot_of_token.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
        blank = scores.new_zeros(len(self.ranks), *scores.shape[1:])
        return blank.scatter_reduce(0, index, scores, "amax", include_self=False)

    def block_sum(self, states: Tensor) -> Tensor:
        return states.new_zeros(len(self.ranks), *states.shape[1:]).index_add_(0, self.slot_of_token, states)

    def block_softmax(self, scores: Tensor) -> Tensor:
        weights = (scores - self.block_max(scores.detach())[self.slot_of_token]).exp()
        return weights / self.block_sum(weights)[self.slot_of_token]


def unit_rms(states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], eps=RMS_EPSILON)


class KvWriter(nn.Module):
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


class Converter(nn.Module):
    """A memory token's last state as an input embedding of the decoder, or as a correction to one."""

    def __init__(self, hidden: int, decoder_hidden: int, corrects: bool) -> None:
        super().__init__()
        self.inner = nn.Linear(hidden, decoder_hidden)
        self.outer = nn.Linear(decoder_hidden, decoder_hidden)
        if corrects:
            nn.init.zeros_(self.outer.weight)
            nn.init.zeros_(self.outer.bias)

    def forward(self, states: Tensor) -> Tensor:
        return CORRECTION_SCALE * self.outer(F.gelu(self.inner(unit_rms(states.to(next(self.parameters()).dtype)))))
