"""Says where memories stand among `input_ids`, and turns a padded batch into rows and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature

from ..attention.cache import MemoryCache
from ..inputs.layout import Layout, Part, Text
from ..memory.memory import Memory
from ..portable import Portable
from .reader import Insertions, Reader
from .window import check_sizes


@dataclass(frozen=True)
class Placement(Portable):
    """The memories and embedded images of one row, each after the number of the row's unpadded tokens before it."""

    memories: list[tuple[int, Any]]


Memories = Memory | Sequence[Memory | Placement | None] | None


def pad_left(rows: Sequence[Tensor], value: int = 0) -> tuple[Tensor, Tensor]:
    """Ids or embeddings as a batch, and its attention mask."""
    masks = [torch.ones(len(row), dtype=torch.long, device=row.device) for row in rows]
    return pad_sequence(list(rows), True, value, "left"), pad_sequence(masks, True, 0, "left")


def to_inputs(rows: Sequence[Sequence[Part]], pad_id: int, device: torch.device) -> BatchFeature:
    tokens: list[list[int]] = [[] for _ in rows]
    placements = [Placement([]) for _ in rows]
    for ids, placement, parts in zip(tokens, placements, rows, strict=True):
        for part in parts:
            if isinstance(part, list):
                ids.extend(part)
            else:
                placement.memories.append((len(ids), part))
    input_ids, attention_mask = pad_left([torch.tensor(ids, dtype=torch.long, device=device) for ids in tokens], pad_id)
    memory = {"memory": placements} if any(placement.memories for placement in placements) else {}
    return BatchFeature({"input_ids": input_ids, "attention_mask": attention_mask, **memory})


def cache_for(reader: Reader, memory: Memories, cache: Any, rows: list[Text], new_tokens: int = 0) -> MemoryCache:
    """`cache`, or a new one that holds `memory`, once it is known to have room for the rows' unread tokens."""
    insertions = _to_insertions(memory, rows, reader.layout)
    if cache is None:
        with reader.refreshed():
            reader.check([[part for _, part in row] for row in insertions], [len(row) + new_tokens for row in rows])
            return reader.open(insertions)
    if not isinstance(cache, MemoryCache):
        raise TypeError(f"cache takes what this model has returned, not a {type(cache).__name__}.")
    if cache.decoder not in (None, id(reader.model)):
        raise ValueError("This cache was filled by another decoder.")
    if len(cache.rows) != len(rows):
        raise ValueError(f"The cache has {len(cache.rows)} rows, and the input {len(rows)}.")
    if memory is not None and list(map(_memories, insertions)) != [_memories(row.insertions) for row in cache.rows]:
        raise ValueError("A cache keeps the memory that it began with, and cannot be given another.")
    reader.refresh()
    check_sizes(reader.window, [], count_positions(reader, cache, rows) + new_tokens)
    return cache


def count_positions(reader: Reader, cache: MemoryCache, rows: list[Text]) -> int:
    """The most of the window that a row takes, once it has read these tokens."""
    skipped = [0 if reader.can_move else sum(count for _, count in held.skips) for held in cache.rows]
    return max(held.end + skip + len(row) for held, skip, row in zip(cache.rows, skipped, rows, strict=True))


def _memories(insertions: Insertions) -> list[Memory]:
    return [part for _, part in insertions if isinstance(part, Memory)]


def for_each_row(memory: Any, rows: int) -> Sequence[Any]:
    each = memory if isinstance(memory, list | tuple) else [memory] * rows
    if len(each) != rows:
        raise ValueError(
            f"There are {len(each)} memories for {rows} rows. A list gives one memory to each row; "
            "join memories with +."
        )
    return each


def _to_insertions(memory: Any, rows: list[Text], layout: Layout) -> list[Insertions]:
    """What each row reads beside its tokens."""
    insertions: list[Insertions] = []
    for given, row in zip(for_each_row(memory, len(rows)), rows, strict=True):
        if isinstance(given, Placement):
            insertions.append(given.memories)
        elif isinstance(given, Memory):
            at, opening = layout.before_memory(row if isinstance(row, list) else [])
            insertions.append([(at, opening), (at, given)])
        elif given is None:
            insertions.append([])
        else:
            raise TypeError(f"memory takes a Memory or a list of them, not {type(given).__name__}.")
    return insertions


def unpad(inputs: Tensor, real: list[list[bool]]) -> list[Text]:
    """Each row's ids or embeddings, without its padding."""
    if inputs.is_floating_point():
        return [row if all(flags) else row[flags] for row, flags in zip(inputs, real, strict=True)]
    rows = zip(inputs.tolist(), real, strict=True)
    return [[token for token, is_real in zip(ids, flags, strict=True) if is_real] for ids, flags in rows]


def repad(states: Tensor, real: list[list[bool]], keep: int) -> Tensor:
    """The states of each row's last `keep` tokens, end to end, as the batch's last `keep` columns.

    Padding repeats the token before it, so the last column holds a row's last token on whichever side it is padded.
    """
    if all(all(flags[-keep:]) for flags in real):
        return states.unflatten(0, (len(real), keep))
    counts = torch.tensor(real).cumsum(dim=1)
    kept = counts[:, -1:].clamp(max=keep)
    index = kept.cumsum(dim=0) - 1 - (counts[:, -1:] - counts[:, -keep:])
    return states[index.clamp(min=0).to(states.device)]
