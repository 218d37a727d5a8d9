"""Cuts memories down to some places of their text, and says which characters those stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from .inputs.layout import Content
from .memory.memory import Memory, Routes

SLACK_TOKENS = 32


class Place(NamedTuple):
    """The tokens `start` to `end` of some memories' texts, which lie end to end, and how well they suit a question."""

    start: int
    end: int
    score: float = 0.0


class Span(NamedTuple):
    """The characters `start` to `end` of a memory's text. `memory` counts the context's memories, from 0."""

    memory: int
    start: int
    end: int


@dataclass(frozen=True)
class Focus:
    """What is read for one question: the `context`, with its long memories cut down, and their `spans`."""

    context: list[Content]
    spans: list[Span]


def memories_in(context: Sequence[Content]) -> list[Memory]:
    return [part for part in context if isinstance(part, Memory)]


def count_tokens(context: Sequence[Content]) -> int:
    """Of the texts that its memories stand for."""
    return sum(memory.num_tokens for memory in memories_in(context))


def slot_runs(memories: Sequence[Memory], places: Sequence[Place]) -> list[list[slice]]:
    """For each memory, the runs of its slots that lie in `places`, in the text's order."""
    each = []
    for memory, first in zip(memories, accumulate((m.num_tokens for m in memories), initial=0), strict=False):
        ratio = memory.num_tokens / len(memory)
        runs = [slice(math.floor((p.start - first) / ratio), math.ceil((p.end - first) / ratio)) for p in places]
        each.append(_merged(runs, len(memory)))
    return each


def cut_context(context: Sequence[Content], places: Sequence[Place]) -> Focus:
    """`context` with its memories cut down to `places`. Texts among them stay as they are."""
    memories = memories_in(context)
    chosen = slot_runs(memories, places)
    pieces = (excerpt(memory, runs) for memory, runs in zip(memories, chosen, strict=True))
    parts = [next(pieces) if isinstance(part, Memory) else part for part in context]
    spans = [Span(at, *span) for at, runs in enumerate(chosen) for span in _characters(memories[at], runs)]
    return Focus([part for part in parts if part is not None], spans)


def excerpt(memory: Memory, runs: Sequence[slice]) -> Memory | None:
    """Those runs of slots as a memory of their own. Sliding and recurrent layers read what they do of the whole."""
    if runs == [slice(0, len(memory))]:
        return memory
    if not runs:
        return None
    cells = Memory.join([_cut(replace(memory, recent=None, position=None), run) for run in runs])
    tokens = cells.num_tokens if memory.position is None else memory.num_tokens  # absolute positions leave their gaps
    return replace(cells, recent=memory.recent, position=memory.position, num_tokens=tokens)


def _cut(memory: Memory, run: slice) -> Memory:
    """Cells lie in the text's order, but unevenly: those of n slots may have more than n places, and are drawn in."""
    spans, routes, levels = memory.spans[run], memory.routes, memory.levels
    if routes is not None:
        places = routes.places[..., run]
        low, high = places.aminmax()
        scale = ((len(spans) - 0.5) / (high - low)).clamp(max=1)
        places = (places - (low + high) / 2) * scale + (len(spans) - 1) / 2
        routes = Routes(routes.owners[..., run], places, routes.scores[..., run])
    return replace(
        memory,
        slots=memory.slots[..., run, :],
        salience=memory.salience[run],
        spans=[(start - spans[0][0], end - spans[0][0]) for start, end in spans],
        num_tokens=math.ceil(len(spans) * memory.num_tokens / len(memory)),
        routes=routes,
        levels=levels and replace(levels, peaks=levels.peaks[..., run, :]),
    )


def _characters(memory: Memory, runs: Sequence[slice]) -> list[tuple[int, int]]:
    """Those that the runs' cells stand for. A place tells its token only roughly, so they reach a little further."""
    if memory.routes is not None:
        slack = SLACK_TOKENS * len(memory) / memory.num_tokens
        places = (memory.routes.places[..., run].aminmax() for run in runs)
        runs = [
            slice(min(run.start, round(float(low) - slack)), max(run.stop, round(float(high) + slack) + 1))
            for run, (low, high) in zip(runs, places, strict=True)
        ]
    return [(memory.spans[run.start][0], memory.spans[run.stop - 1][1]) for run in _merged(runs, len(memory))]


def _merged(runs: Sequence[slice], length: int) -> list[slice]:
    """What lies within `length` of each run, in order, with those that touch as one."""
    merged: list[slice] = []
    for start, stop in sorted((max(run.start, 0), min(run.stop, length)) for run in runs):
        if start >= stop:
            continue
        if merged and start <= merged[-1].stop:
            merged[-1] = slice(merged[-1].start, max(stop, merged[-1].stop))
        else:
            merged.append(slice(start, stop))
    return merged
