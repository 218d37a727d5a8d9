"""Says which segments are written together, and what each sees of the text before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..attention.packing import batches
from ..configuration_pic import PicCompressorConfig
from ..decoder.reader import Reader
from ..inputs.vision import Picture
from .batch import Preceding
from .draft import Draft

CPU_BATCH_TOKENS = 1024
ACCELERATOR_BATCH_TOKENS = 8192
IN_ORDER_ON = ("cpu",)  # where one segment keeps the device busy, so that an overlap would only add work
OVERLAPPED_SIZE = 1024
OVERLAP_SHARE = 1 / 8

Job = tuple[Draft, int]  # a text, and the number of one of its segments


@dataclass(frozen=True)
class Schedule:
    """A segment that sees `context_slots` of the memory before it must wait for that memory.

    An accelerator would idle meanwhile. There segments are longer, and each sees an `overlap` of tokens instead, so
    that all are written at once. Recurrent states and absolute positions keep segments in order on any device.
    """

    segment_size: int
    batch_tokens: int
    context_slots: int = 0
    overlap: int = 0
    is_in_order: bool = False

    @classmethod
    def of(cls, config: PicCompressorConfig, reader: Reader, is_exact: bool) -> "Schedule":
        device, size = reader.decoder.device.type, config.segment_size
        tokens = CPU_BATCH_TOKENS if device == "cpu" else ACCELERATOR_BATCH_TOKENS
        slots = min(config.context_slots, reader.window - len(reader.layout.sink) - size)
        is_chained = config.carrier == "kv" and bool(reader.architecture.recurrent or not reader.can_move)
        if not slots or is_chained or is_exact or device in IN_ORDER_ON:  # the oracle takes one segment at a time
            return cls(size, tokens, context_slots=slots, is_in_order=is_chained or slots > 0)
        size = max(size, min(OVERLAPPED_SIZE, reader.window // 4))
        return cls(size, tokens, overlap=min(slots, int(OVERLAP_SHARE * size)))

    def batches(self, drafts: Sequence[Draft]) -> list[list[Job]]:
        """A segment that depends on the one before it waits for that, beside other texts' segments."""
        pictures = [[(draft, 0)] for draft in drafts if isinstance(draft.tokens, Picture)]
        texts = [draft for draft in drafts if not isinstance(draft.tokens, Picture)]
        rounds = [[(draft, at) for draft in texts for at in range(len(draft.segments))]]
        if self.is_in_order:
            longest = max((len(draft.segments) for draft in texts), default=0)
            rounds = [[(draft, at) for draft in texts if at < len(draft.segments)] for at in range(longest)]
        planned = []
        for jobs in rounds:
            sizes = [len(draft.segments[at].ids) for draft, at in jobs]
            planned += [jobs[group] for group in batches(sizes, self.batch_tokens)]
        return planned + pictures

    def preceding(self, draft: Draft, at: int) -> Preceding:
        if self.overlap and at:
            return Preceding(overlap=draft.segments[at - 1].ids[-self.overlap :].tolist())
        return draft.preceding(self.context_slots)
