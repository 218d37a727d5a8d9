"""Memories of input embeddings: corrections to chosen words, or the paper's plain form."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..configuration_pic import PicCompressorConfig
from ..decoder.reader import Reader
from .base import SHALLOW_LAYERS, Writer, count_layers
from .batch import SegmentBatch, unit_rms
from .draft import Written

CORRECTION_SCALE = 0.3


class AnchoredWriter(Writer):
    """A slot is the decoder's embedding of its block's most salient token, plus a correction."""

    def __init__(self, config: PicCompressorConfig, source: Reader, target: Reader) -> None:
        super().__init__(config, source, target, count_layers(config, source, SHALLOW_LAYERS))
        self.converter = Converter(source.architecture.embedding_size, target.architecture.embedding_size, True)

    def forward(self, batch: SegmentBatch) -> Written:
        states = self.read_memory_tokens(batch, self.read_segments(batch, self.depth))
        return Written(self.converter(states) + self._anchors(batch))

    def _anchors(self, batch: SegmentBatch) -> Tensor:
        source, target, ids = self.reader.layout, self.target.layout, batch.ids[batch.anchors]
        if source.identity != target.identity:
            words = [source.text([token]) for token in ids.tolist()]
            ids = self.target.tensor([(target.ids(word) or target.sink)[-1] for word in words])
        return self.target.embed(ids)


class PlainWriter(Writer):
    """Learned memory tokens follow the segment, and their converted last states are the whole slots."""

    def __init__(self, config: PicCompressorConfig, source: Reader, target: Reader) -> None:
        super().__init__(config, source, target, count_layers(config, source, source.architecture.depth))
        size, spread = source.architecture.embedding_size, getattr(source.config, "initializer_range", 0.02)
        self.converter = Converter(size, target.architecture.embedding_size, corrects=False)
        self.memory_token = nn.Parameter(torch.randn(config.segment_size, size) * spread)

    def forward(self, batch: SegmentBatch) -> Written:
        return Written(self.converter(self.read_memory_tokens(batch, self.read_segments(batch, self.depth))))

    def memory_tokens(self, batch: SegmentBatch) -> tuple[Tensor, Tensor]:
        return self.memory_token[batch.ranks], batch.segment_lengths + batch.ranks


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
