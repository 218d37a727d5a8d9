"""What the decoder keeps of a block, and how cached text becomes a shorter memory without being read again."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from ..model.inputs.segments import Tokens
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..model.writers.batch import SegmentBatch
from ..model.writers.selected import SelectedWriter
from .rows import can_crop, crop, without_end


@dataclass(frozen=True, eq=False)
class Span:
    """A block's `content`, with its memory.

    Attributes:
        is_text: the memory holds every key and value, as the decoder computed them.
        is_faithful: nothing up to its end was compressed or rounded for want of room, so any request may read it.
        has_end: it holds what sliding and recurrent layers had at its end, so that reading can go on from there.
        codes: of text, (layers, tokens, kv heads): the part of each cell's score that comes from its layer's input.
    """

    content: Sequence[Hashable]
    memory: Memory
    is_text: bool = False
    is_faithful: bool = True
    has_end: bool = True
    codes: Tensor | None = None

    def first(self, count: int) -> "Span":
        """The first tokens of a text."""
        codes = None if self.codes is None else self.codes[:, :count].clone()
        return replace(self, content=self.content[:count], memory=crop(self.memory, count), codes=codes)

    def passed(self) -> "Span":
        """For a span that is only ever read with those after it. A recurrent state may outweigh all its cells."""
        return self if can_crop(self.memory) else replace(self, memory=without_end(self.memory), has_end=False)

    def rounded(self) -> "Span":
        return replace(self, memory=self.memory.quantize(8), is_faithful=False)


def selects_cells(model: PicCompressorModel) -> bool:
    """Whether the model's memories are a choice among the decoder's own keys and values, which a cache has."""
    return isinstance(model.compressor, SelectedWriter) and model.compressor.reader is model.reader


class CodeRecorder:
    """Gives `observe` to `Reader.read`, and then has the `codes` of all the tokens that were read."""

    def __init__(self, model: PicCompressorModel) -> None:
        self._selector = cast(SelectedWriter, model.compressor).selector
        self._codes: list[Tensor] = []
        self.observe = self._selector.token_encoder(model.reader.architecture.compressed, self._codes)

    @property
    def codes(self) -> Tensor:
        depth, heads = self._selector.head_score.shape
        passes = [torch.stack(self._codes[at : at + depth]) for at in range(0, len(self._codes), depth)]
        return torch.cat([codes[..., :heads] for codes in passes], dim=1).half()


def shrunk(model: PicCompressorModel, span: Span, tokens: Tokens, slots: int) -> Span:
    """`span` in fewer slots. Text gets its cells' scores first, by which any memory shrinks."""
    memory = span.memory
    if span.is_text:
        writer, routes = cast(SelectedWriter, model.compressor), memory.full_routes()
        layers, heads, count = routes.owners.shape
        batch = SegmentBatch(writer.segments(tokens, slots), model.device)
        # A reply has no codes, as watching every step would slow it. Its tokens compete by their salience.
        codes = torch.zeros(layers, count, heads, device=model.device) if span.codes is None else span.codes
        scores = writer.selector.scores(batch, codes).T.unflatten(0, (layers, heads))
        memory = replace(memory, routes=replace(routes, scores=scores.half()))
    return Span(span.content, model.compress(memory, slots=slots), is_faithful=False, has_end=span.has_end)
