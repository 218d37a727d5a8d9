"""Turns the segments that were found into what the decoder reads."""

from ..model.memory.memory import Memory
from .documents import Segment
from .outline import table_reading
from .shelf import Shelf

READS = ("memory", "mixed", "text")


def lay_out(
    shelf: Shelf, segments: list[Segment], question: str, read: str | None, in_runs: bool
) -> list[str | Memory]:
    """`segments` come best first. The best stands nearest to the question; `in_runs`, neighbours keep their order."""
    default = "memory" if shelf.model.config.form == "selected" else "mixed"
    as_text = {"memory": 0, "mixed": 1, "text": len(segments)}[read or default]
    parts: dict[int, list[str | Memory]] = {}
    for rank, segment in enumerate(segments):
        if read is None and (rows := table_reading(segment.document_id, segment.header, segment.text, question)):
            parts[segment.id] = [rows]
        elif rank < as_text:
            parts[segment.id] = [f"{segment.header}\n{segment.text.strip()}".strip()]
    compressed = [segment for segment in segments if segment.id not in parts]
    for segment, memory in zip(compressed, shelf.fetch(compressed), strict=True):
        parts[segment.id] = [segment.header + "\n", memory] if segment.header and read != "memory" else [memory]
    runs = _runs(segments) if in_runs else [[segment] for segment in segments]
    return [part for run in reversed(runs) for segment in run for part in parts[segment.id]]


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
