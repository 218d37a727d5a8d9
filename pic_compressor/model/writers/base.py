"""What every way of writing a memory shares: a frozen pass over each segment, then one pass of its memory tokens."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..attention.cache import MemoryCache
from ..configuration_pic import PicCompressorConfig
from ..decoder.passes import Observer, Pass
from ..decoder.reader import Reader
from ..decoder.window import check_sizes
from ..inputs.salience import token_salience, word_means
from ..inputs.segments import BLOCK_CUTS, Segment, Tokens, cut
from ..inputs.vision import Picture
from ..memory.memory import Memory
from ..memory.shrinking import MAX_DIRECT_RATIO, Corrector, shrink
from .adapters import Adapters
from .batch import SegmentBatch
from .draft import Draft
from .schedule import Schedule
from .scorer import Scorer

SHALLOW_LAYERS = 6


class FrozenText(NamedTuple):
    """The row of a cache in which the decoder has read the sink and a text."""

    cache: MemoryCache
    row: int


def count_layers(config: PicCompressorConfig, source: Reader, default: int) -> int:
    """How many of the base's layers the memory tokens run through."""
    layers = source.architecture.depth
    if (config.compressor_layers or 0) > layers:
        raise ValueError(f"compressor_layers is {config.compressor_layers}, and the base has {layers} layers.")
    return config.compressor_layers or min(default, layers)


class Writer(nn.Module):
    """All that is trained to write memories. `reader` runs the frozen base over the text, and `target` reads them.

    A subclass's `forward` turns a `SegmentBatch` into what is `Written` for it.
    """

    rarity: Tensor

    def __init__(
        self, config: PicCompressorConfig, source: Reader, target: Reader, depth: int, adapted: int | None = None
    ) -> None:
        super().__init__()
        self.config, self.reader, self.target, self.depth = config, source, target, depth
        self.sink_width, sizes = len(source.layout.sink), source.config
        if config.segment_size + self.sink_width > (window := source.window):
            raise ValueError(
                f"segment_size {config.segment_size:,} and the sink do not fit the base's window of {window:,}."
            )
        adapted = depth if adapted is None else adapted
        self.model = Adapters(source.decoder, adapted, config.lora_rank, config.lora_targets)
        self.memory_token = nn.Parameter(torch.zeros(source.architecture.embedding_size))
        self.scorer = Scorer(len(self.memory_token)) if config.salience == "learned" else None
        self.register_buffer("rarity", torch.zeros(sizes.vocab_size))

    @torch.no_grad()
    def compress(
        self, sources: Sequence[str | Tokens | Memory], slots: Sequence[int], even: bool = False, is_exact: bool = False
    ) -> list[Memory]:
        """Each source in its number of slots: written at up to the highest trained ratio, then shrunk."""
        if even and any(isinstance(source, Memory) and not source.is_even for source in sources):
            raise ValueError(
                "This memory's heads differ in length, and the cells that it dropped cannot be brought back. "
                "Compress its text again with even=True."
            )
        jobs = {i: self.reader.layout.tokenize(s) for i, s in enumerate(sources) if not isinstance(s, Memory)}
        direct = [min(max(slots[i], len(t.ids) // MAX_DIRECT_RATIO), len(t.ids)) for i, t in jobs.items()]
        written = iter(self.write(list(jobs.values()), direct, even, is_exact))
        memories = (source if isinstance(source, Memory) else next(written) for source in sources)
        return [
            shrink(memory, count, self.corrector(memory), even) if count < len(memory) else memory
            for memory, count in zip(memories, slots, strict=True)
        ]

    def place(self) -> None:
        """Put the adapters beside their layers, and the other weights beside the decoder's embeddings."""
        self.to(self.target.decoder.device)
        for adapters, layer in zip(self.model.layers, self.reader.decoder.layers, strict=False):
            adapters.to(next(layer.parameters()).device)

    def corrector(self, memory: Memory) -> Corrector | None:
        """What adjusts the cells of a memory that shrinks."""
        return None

    @property
    def target_layers(self) -> list[int]:
        """Those of the decoder for which a memory that is written in training holds `targets`."""
        return []

    def width(self, segment: Segment) -> int:
        """How many slots `forward` writes for the segment."""
        return segment.slots

    def write(
        self,
        texts: Sequence[Tokens],
        slots: Sequence[int],
        even: bool = False,
        is_exact: bool = False,
        frozen: dict[int, FrozenText] | None = None,
    ) -> list[Memory]:
        """One level of compression, with gradients. `even` and `is_exact` are as in a `SegmentBatch`.

        In training, `frozen` takes the texts that the decoder read whole, by their index, for a teacher to go on from.
        """
        if not texts:
            return []
        with self.reader.refreshed(), self.target.refreshed():
            schedule = Schedule.of(self.config, self.reader, is_exact)
            drafts = [
                Draft(tokens, self.segments(tokens, count, schedule.segment_size), self.width, self.target)
                for tokens, count in zip(texts, slots, strict=True)
            ]
            plan = schedule.batches(drafts)
            for jobs in tqdm(plan, desc="Compressing", delay=3, leave=False, disable=self.training or None):
                segments = [draft.segments[at] for draft, at in jobs]
                preceding = [schedule.preceding(draft, at) for draft, at in jobs]
                batch = SegmentBatch(segments, self.reader.decoder.device, preceding, even, is_exact)
                pieces = self(batch).by_segment(batch, self.width)
                for row, ((draft, _), piece) in enumerate(zip(jobs, pieces, strict=True)):
                    draft.add(piece)
                    if frozen is not None and batch.frozen is not None and len(draft.segments) == 1:
                        frozen[drafts.index(draft)] = FrozenText(batch.frozen, row)
            return [draft.finish() for draft in drafts]

    @property
    def is_anchored(self) -> bool:
        """Whether each segment must be read at the positions that it has in its text, as its keys cannot be moved."""
        return self.config.carrier == "kv" and not self.reader.can_move

    def segments(self, tokens: Tokens, slots: int, size: int | None = None) -> list[Segment]:
        """The text cut into segments, by default of the config's size, and those into blocks."""
        if isinstance(tokens, Picture):
            self.reader.check([[self.reader.layout.sink]], [len(tokens.ids)])
            return [tokens.segment(slots)]
        if self.is_anchored:
            check_sizes(self.reader.window, [], self.sink_width + len(tokens.ids))
        segments = self.counted_segments(tokens, slots, size)
        if self.scorer is None:
            return segments
        scores = word_means(tokens, self.scorer.salience(segments, self.reader.embed))
        learned = np.split(scores, np.cumsum([len(segment.ids) for segment in segments[:-1]], dtype=int))
        return [
            replace(segment, salience=salience, edges=BLOCK_CUTS[self.config.blocks](salience, segment.slots))
            for segment, salience in zip(segments, learned, strict=True)
        ]

    def counted_segments(self, tokens: Tokens, slots: int, size: int | None = None) -> list[Segment]:
        if not tokens.ids or not tokens.text.strip():
            raise ValueError("The text is empty: there is nothing to compress.")
        rarity = self.rarity[self.reader.tensor(tokens.ids)].float().cpu().numpy()
        config = copy.copy(self.config)
        config.segment_size = size or config.segment_size
        return cut(tokens, token_salience(tokens, rarity), slots, config)

    @torch.no_grad()
    def read_segments(
        self, batch: SegmentBatch, depth: int | None = None, observe: Observer | None = None
    ) -> MemoryCache:
        """The frozen base's keys and values in its first `depth` layers: a row for each segment, after the sink."""
        sink = self.reader.layout.sink
        cache = self.reader.prefill([(sink, before.memory or before.overlap) for before in batch.preceding])
        for number, (row, before) in enumerate(zip(cache.rows, batch.preceding, strict=True)):
            skips = ((row.position, len(sink) + before.tokens - row.position),) if self.is_anchored else row.skips
            cache.rows[number] = replace(row, skips=skips, state=before.state or row.state)
        first_column = cache.positions.shape[1]
        positions = self.starts(cache)[batch.segment_of_token] + batch.offsets
        forward = Pass(cache, batch.tokens, positions, wanted=batch.ids[:0], observe=observe)
        forward.depth = depth or self.reader.architecture.cached_depth
        self.reader.run(forward, self.embed(batch))
        if first_column > len(sink):  # the overlaps have served
            columns = self.reader.tensor([*range(len(sink)), *range(first_column, cache.positions.shape[1])])
            cache = cache.with_tokens(lambda states: states.index_select(2, columns.to(states.device)))
            cache.positions = cache.positions[:, columns]
        if self.training and self.reader is self.target and forward.depth == self.reader.architecture.cached_depth:
            batch.frozen, rows = cache.with_tokens(Tensor.detach), zip(cache.rows, batch.tokens.lengths, strict=True)
            batch.frozen.rows = [replace(row, position=row.position + length) for row, length in rows]
        return cache

    def embed(self, batch: SegmentBatch) -> Tensor:
        return self.reader.embed(batch.ids) if batch.picture is None else batch.picture

    def starts(self, cache: MemoryCache) -> Tensor:
        """The position of each segment's first token."""
        return self.reader.tensor([row.position for row in cache.rows])

    def memory_tokens(self, batch: SegmentBatch) -> tuple[Tensor, Tensor]:
        """Their embeddings, and their positions in the segment: each is its block's mean, at the block's centre."""
        means = batch.block_sum(batch.block_softmax(batch.salience)[:, None] * self.embed(batch))
        return means + self.memory_token, batch.centres

    def read_memory_tokens(
        self, batch: SegmentBatch, cache: MemoryCache, observe: Observer | None = None, to_the_end: bool = True
    ) -> Tensor:
        """Their last states, (slots, hidden), through the adapters and under the mask."""
        tokens, positions = self.memory_tokens(batch)
        starts = batch.slots.pack(self.starts(cache)[:, None].expand(batch.slots.shape))
        forward = Pass(
            cache,
            batch.slots,
            starts + positions,
            wanted=None if to_the_end else batch.ids[:0],
            depth=self.depth,
            observe=observe,
            adapter=self.model.adapter(),
            visible=self.visible(batch, self.sink_width),
        )
        return self.reader.run(forward, tokens)

    def visible(self, batch: SegmentBatch, sink_width: int) -> Tensor:
        """What memory tokens see, (segments, slots, sink + tokens + slots): the sink, their block, earlier memory."""
        segments, slots = batch.slots.shape
        everything = batch.in_block.new_ones(segments, slots, sink_width + slots)
        context = batch.in_block if self.config.mask == "block" else batch.tokens.real[:, None].expand(-1, slots, -1)
        return torch.cat([everything[..., :sink_width], context, everything[..., sink_width:].tril()], dim=-1)
