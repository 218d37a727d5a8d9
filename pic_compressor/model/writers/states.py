"""The `states` form of memory embeddings: a slot stands for the decoder's own states of one token, in its context.

An input as large as a middle layer's state outweighs what the first layers add to it. So it reaches the layers that
look facts up and copy them almost as it was written, and can carry what the token had read of the words around it.
A token's embedding is fifty times smaller, and only ever becomes that token alone.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..configuration_pic import PicCompressorConfig
from ..decoder.passes import Pass
from ..decoder.reader import Reader
from .base import SHALLOW_LAYERS, Writer, count_layers
from .batch import SegmentBatch, unit_rms
from .draft import Written
from .embeddings import Converter

MIDDLE, DEEPEST = 0.47, 0.8  # shares of the depth: where a slot starts from, and the last state that it is to match
READ_LAYERS = 13  # evenly spaced, from the embeddings to the deepest
ROUNDS, ROUND_STEP = 2, 0.6
WORD_SHARE = 0.3  # of the token's own embedding in a slot's start
NEIGHBOURS = (-2, -1, 1)
LEARNED_SCALE, CONVERTED_SCALE = 0.08, 0.5  # beside the size of the middle state
PRIOR_TOKENS, PRIOR_VARIANCE = 4, 0.5  # keep a short segment's statistics sane


class StateWriter(Writer):
    """With a its block's most salient token, h(a) that token's states, and m the memory token's last state:

        x = h_middle(a), then twice: x += mean over the upper layers of (h(a) − what the decoder makes of x there)
        slot = x + W · (mixes of all layers at a and over the block; embeddings of dropped neighbours) + convert(m)

    The first line has no weights. The second starts at zero. A segment with a slot for every token stays as it is.
    """

    def __init__(self, config: PicCompressorConfig, source: Reader, target: Reader) -> None:
        super().__init__(config, source, target, count_layers(config, source, SHALLOW_LAYERS))
        hidden, depth = source.config.hidden_size, source.architecture.depth
        deepest = min(round(DEEPEST * depth), depth - 1)
        self.read_layers = sorted({round(at * deepest / (READ_LAYERS - 1)) for at in range(READ_LAYERS)})
        self.middle = min(sum(at < MIDDLE * depth - 0.5 for at in self.read_layers), len(self.read_layers) - 1)
        is_upper = torch.arange(len(self.read_layers)) >= self.middle
        starts = torch.stack([~is_upper, is_upper, torch.ones_like(is_upper)]).float()
        self.mixes = nn.Parameter((starts / starts.sum(1, keepdim=True).clamp(min=1))[..., None].repeat(1, 1, hidden))
        self.direct = nn.Parameter(torch.zeros(hidden, (len(starts) + len(NEIGHBOURS) + 1) * hidden))
        self.gain, self.shift = (nn.Parameter(torch.zeros(hidden)) for _ in range(2))
        self.converter = Converter(hidden, hidden, corrects=True)

    def forward(self, batch: SegmentBatch) -> Written:
        read: list[Tensor] = []
        depth = max(self.read_layers[-1] + 1, self.depth)
        cache = self.read_segments(batch, depth, lambda _, hidden, __: read.append(hidden))
        anchors, states = batch.anchors, self._chosen(read)
        size = states[self.middle, anchors].square().mean(dim=-1, keepdim=True).sqrt()
        states = unit_rms(states)
        standard, spreads = _standardised(batch, states)
        wanted = states[self.middle :, anchors]
        start = self._settled(batch, size * (wanted[0] + WORD_SHARE * standard[0, anchors]), wanted)
        dtype = self.target.decoder.dtype
        learned = F.linear(self._features(batch, standard).to(dtype), self.direct.to(dtype)) + self.shift
        converted = self.converter(self.read_memory_tokens(batch, cache))
        slots = start * (1 + self.gain) + size * (LEARNED_SCALE * learned + CONVERTED_SCALE * converted)
        is_whole = batch.tokens.real.sum(dim=1) == batch.slots.real.sum(dim=1)
        slots = torch.where(is_whole[batch.segment_of_token[anchors], None], self.embed(batch)[anchors], slots)
        if not (self.training and torch.is_grad_enabled()):
            return Written(slots)
        return Written(slots, targets=torch.stack([wanted, spreads[self.middle :, batch.segment_of_token[anchors]]]))

    @property
    def target_layers(self) -> list[int]:
        return self.read_layers[self.middle :]

    def _chosen(self, states: list[Tensor]) -> Tensor:
        return torch.stack([states[at] for at in self.read_layers]).float()

    @torch.no_grad()
    def _settled(self, batch: SegmentBatch, slots: Tensor, wanted: Tensor) -> Tensor:
        """Slots from which the decoder comes nearer to the `wanted` states: what its layers add is taken off."""
        reader, read = self.reader, list[Tensor]()
        for _ in range(ROUNDS):
            read.clear()
            cache = reader.prefill([[reader.layout.sink]] * len(batch.segments))
            forward = Pass(cache, batch.slots, self.sink_width + batch.ranks, wanted=batch.ids[:0])
            forward.depth, forward.observe = self.read_layers[-1] + 1, lambda _, hidden, __: read.append(hidden)
            reader.run(forward, slots)
            made = self._chosen(read)[self.middle :]
            slots = slots + ROUND_STEP * (wanted * made.square().mean(dim=-1, keepdim=True).sqrt() - made).mean(dim=0)
        return slots

    def _features(self, batch: SegmentBatch, standard: Tensor) -> Tensor:
        """(slots, a row of `direct`), from the standardised states, (layers, tokens, hidden)."""
        anchors, words, mixes = batch.anchors, standard[0], self.mixes.float()[:, :, None]
        is_dropped = torch.ones_like(words[:, :1]).index_fill_(0, anchors, 0)
        weights = batch.block_softmax(batch.salience / 2)[:, None]
        pooled = batch.block_sum((weights * standard).transpose(0, 1)).transpose(0, 1)
        features = [
            (mix * states).sum(dim=0) for mix, states in zip(mixes, (*[standard[:, anchors]] * 2, pooled), strict=True)
        ]
        features[-1] = features[-1] * batch.block_sum(weights.square()).rsqrt()
        dropped, reach = words * is_dropped, max(map(abs, NEIGHBOURS))
        rows = F.pad(batch.tokens.pad(dropped), (0, 0, reach, reach))
        features += [rows[batch.segment_of_token[anchors], batch.offsets[anchors] + reach + at] for at in NEIGHBOURS]
        return torch.cat([*features, batch.block_sum(dropped) * batch.block_sum(is_dropped).clamp(min=1).rsqrt()], 1)


def _standardised(batch: SegmentBatch, states: Tensor) -> tuple[Tensor, Tensor]:
    """(layers, tokens, hidden), centred and scaled in each segment, and the spreads as (layers, segments, hidden)."""
    rows, counts = batch.segment_of_token, batch.tokens.real.sum(dim=1, keepdim=True)
    blank = states.new_zeros(len(states), len(counts), states.shape[2])
    centred = states - (blank.index_add(1, rows, states) / counts)[:, rows]
    squares = blank.index_add(1, rows, centred.square()) + PRIOR_TOKENS * PRIOR_VARIANCE
    spreads = (squares / (counts + PRIOR_TOKENS)).sqrt()
    return centred / spreads[:, rows], spreads
