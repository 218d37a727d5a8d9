"""Turns the segments that were found into what the decoder reads."""

from collections.abc import Sequence

from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..tables import find_tables, look_up
from .documents import Segment
from .encoders import is_english
from .segment_memories import SegmentMemories

READS = ("memory", "mixed", "text")


def check_read(read: str | None) -> None:
    if read is not None and read not in READS:
        raise ValueError(f"read must be one of {', '.join(READS)}, not {read!r}.")


def default_read(model: PicCompressorModel, texts: Sequence[str]) -> str:
    """Forms other than `selected` lose more, and so do languages other than English, on which compressors learn.

    A decoder with absolute positions reads one memory at most.
    """
    if not (model.reader.can_move and is_english("", texts)):
        return "text"
    return "memory" if model.config.form == "selected" else "mixed"


def lay_out(
    segment_memories: SegmentMemories, segments: list[Segment], question: str, read: str | None, in_runs: bool
) -> list[str | Memory]:
    """`segments` come best first. The best stands nearest to the question; `in_runs`, neighbours keep their order."""
    chosen = read or default_read(segment_memories.model, [segment.text for segment in segments])
    as_text = {"memory": 0, "mixed": 1, "text": len(segments)}[chosen]
    parts: dict[int, list[str | Memory]] = {}
    rows_read: set[str] = set()
    for rank, segment in enumerate(segments):
        is_table = read is None and _holds_rows(segment)
        if is_table and (found := look_up(segment.document.text, question, segment.title)) and found.rows:
            parts[segment.id] = [] if found.reading in rows_read else [found.reading]
            rows_read.add(found.reading)
        elif is_table or rank < as_text:
            parts[segment.id] = [f"{segment.header}\n{segment.text.strip()}".strip()]
    compressed = [segment for segment in segments if segment.id not in parts]
    for segment, memory in zip(compressed, segment_memories.fetch(compressed), strict=True):
        parts[segment.id] = [segment.header + "\n", memory] if segment.header and read != "memory" else [memory]
    runs = _runs(segments) if in_runs else [[segment] for segment in segments]
    return [part for run in reversed(runs) for segment in run for part in parts[segment.id]]


def fit(model: PicCompressorModel, context: Sequence[str | Memory], room: int) -> list[str | Memory]:
    """`context`, compressed further if it takes more than `room` positions."""
    sizes = [len(model.layout.ids(part + "\n\n") if isinstance(part, str) else part) for part in context]
    if sum(sizes) <= room:
        return list(context)
    memories = [model.compress(part) if isinstance(part, str) else part for part in context]
    return [model.compress(Memory.join(memories), slots=room)]


def _holds_rows(segment: Segment) -> bool:
    return any(table.start < segment.end and segment.start < table.end for table in find_tables(segment.document.text))


def _runs(segments: list[Segment]) -> list[list[Segment]]:
    """Segments that touch, in the order of the best in each run."""
    runs: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda segment: (segment.document_id, segment.start)):
        if runs and (runs[-1][-1].document_id, runs[-1][-1].end) == (segment.document_id, segment.start):
            runs[-1].append(segment)
        else:
            runs.append([segment])
    ranks = {segment.id: rank for rank, segment in enumerate(segments)}
    return sorted(runs, key=lambda run: min(ranks[segment.id] for segment in run))
