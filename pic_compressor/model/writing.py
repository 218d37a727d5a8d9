"""The half of the model that turns text into memories."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .carriers import SegmentBatch
from .fingerprint import same_decoder
from .hierarchy import MAX_DIRECT_RATIO, shrink
from .memory import Memory, Routes
from .pretrained import PicPreTrainedModel
from .salience import token_salience, word_means
from .segments import BLOCK_CUTS, Segment, Tokens, block_spans, count_slots, cut
from .selection import Selector, candidate_slots

CPU_BATCH_TOKENS = 1024
ACCELERATOR_BATCH_TOKENS = 8192


class PicWritingModel(PicPreTrainedModel):
    @overload
    def compress(self, text: str | Memory, ratio: float | None = ..., slots: int | None = ...) -> Memory: ...
    @overload
    def compress(self, text: list[Any], ratio: float | None = ..., slots: int | None = ...) -> list[Memory]: ...
    def compress(
        self, text: str | Memory | list[Any], ratio: float | None = None, slots: int | None = None
    ) -> Memory | list[Memory]:
        """A memory of ⌈tokens / ratio⌉ slots, or of `slots` (one for each token at most). A list gives a list.

        A memory is compressed again; `ratio` still counts the tokens of its text, and it never grows.
        """
        if ratio is not None and slots is not None:
            raise ValueError("Give a ratio or a number of slots, not both.")
        items = list(text) if isinstance(text, list | tuple) else [text]
        sources = [item if isinstance(item, Memory) else self.source_layout.tokenize(item) for item in items]
        sizes = [source.num_tokens if isinstance(source, Memory) else len(source.ids) for source in sources]
        counts = [count_slots(size, self.config.ratio if ratio is None else ratio, slots) for size in sizes]
        memories = self.compress_each(sources, counts)
        return memories if isinstance(text, list | tuple) else memories[0]

    @torch.no_grad()
    def compress_each(self, sources: Sequence[str | Tokens | Memory], slots: Sequence[int]) -> list[Memory]:
        """`compress` with a number of slots for each source."""
        jobs = {i: self.source_layout.tokenize(s) for i, s in enumerate(sources) if not isinstance(s, Memory)}
        direct = [min(max(slots[i], len(t.ids) // MAX_DIRECT_RATIO), len(t.ids)) for i, t in jobs.items()]
        written = iter(self.write(list(jobs.values()), direct))
        memories = (source if isinstance(source, Memory) else next(written) for source in sources)
        return [
            shrink(memory, count, self._selector_for(memory)) if count < len(memory) else memory
            for memory, count in zip(memories, slots, strict=True)
        ]

    def _selector_for(self, memory: Memory) -> Selector | None:
        """Corrections belong to one decoder's heads, so another decoder's memory shrinks without them."""
        is_own = self.config.form == "selected" and same_decoder(memory.fingerprint, self.fingerprint)
        return self.compressor.selector if is_own else None

    def write(self, texts: Sequence[Tokens], slots: Sequence[int]) -> list[Memory]:
        """One level of compression for tokenised texts, with gradients."""
        if not texts:
            return []
        cuts = [self.segments(tokens, count) for tokens, count in zip(texts, slots, strict=True)]
        soft = self.config.form == "selected" and self.training and torch.is_grad_enabled()
        widths = [sum(candidate_slots(len(s.ids), s.slots) if soft else s.slots for s in segments) for segments in cuts]
        pool, salience, routes = self._run([segment for segments in cuts for segment in segments], sum(widths), soft)
        # Copies, so that one memory does not keep its whole batch alive.
        pools = [pool] if len(texts) == 1 else [own.clone() for own in pool.split(widths, dim=-2)]
        own_routes = [None] * len(texts) if routes is None else routes.split(widths)
        identity = self.decoder_name, self.fingerprint
        return [
            Memory(own, weights, block_spans(tokens, own_cut), len(tokens.ids), *identity, route)
            for own, weights, tokens, own_cut, route in zip(
                pools, salience.split(list(slots)), texts, cuts, own_routes, strict=True
            )
        ]

    def _run(self, segments: list[Segment], width: int, soft: bool) -> tuple[Tensor, Tensor, Routes | None]:
        """Every segment's slots, salience and routes, a batch at a time."""
        limit = CPU_BATCH_TOKENS if self.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
        pool: Any = None
        salience, routes, done = [], [], 0
        groups = batches([len(segment.ids) for segment in segments], limit)
        for group in tqdm(groups, desc="Compressing", delay=3, leave=False, disable=self.training or None):
            batch = SegmentBatch(segments[group], self.device)
            written, route = self.compressor(batch, soft)
            if self.config.carrier == "embeddings" and self.config.form == "corrected":
                written = written + self._anchors(batch)
            if pool is None:
                pool = written.new_empty(*written.shape[:-2], width, written.shape[-1], dtype=self.decoder.dtype)
            pool[..., done : done + written.shape[-2], :] = written
            done += written.shape[-2]
            salience.append(batch.block_max(batch.salience).cpu())
            routes += [] if route is None else [route]
        return pool, torch.cat(salience), Routes.join(routes) if routes else None

    def segments(self, tokens: Tokens, slots: int) -> list[Segment]:
        """The text cut into segments, and those into blocks."""
        segments = self.counted_segments(tokens, slots)
        if self.compressor.scorer is None:
            return segments
        scores = word_means(tokens, self.compressor.scorer.salience(segments, self.compressor.reader.embed))
        learned = zip(
            segments, np.split(scores, np.cumsum([len(s.ids) for s in segments[:-1]], dtype=int)), strict=True
        )
        return [replace(s, salience=own, edges=BLOCK_CUTS[self.config.blocks](own, s.slots)) for s, own in learned]

    def counted_segments(self, tokens: Tokens, slots: int) -> list[Segment]:
        if not tokens.ids or not tokens.text.strip():
            raise ValueError("The text is empty: there is nothing to compress.")
        rarity = self.compressor.rarity[tokens.ids].float().cpu().numpy()
        return cut(tokens, token_salience(tokens, rarity), slots, self.config)

    def _anchors(self, batch: SegmentBatch) -> Tensor:
        """The decoder's embedding of each block's most salient token; the last of them, where several tie."""
        is_best = batch.salience == batch.block_max(batch.salience)[batch.slot_of_token]
        ids = batch.ids[batch.block_max(torch.arange(len(is_best), device=self.device) * is_best)]
        if self.source_layout.identity != self.layout.identity:
            words = [self.source_layout.text([token]) for token in ids.tolist()]
            ids = self.reader.tensor([(self.layout.ids(word) or self.layout.sink)[-1] for word in words])
        return self.reader.embed(ids)


def batches(sizes: Sequence[int], limit: int) -> list[slice]:
    """Consecutive runs whose sizes add up to at most `limit`; an item larger than that stands alone."""
    runs: list[slice] = []
    total = 0
    for index, size in enumerate(sizes):
        if not runs or total + size > limit:
            runs.append(slice(index, index))
            total = 0
        runs[-1] = slice(runs[-1].start, index + 1)
        total += size
    return runs
