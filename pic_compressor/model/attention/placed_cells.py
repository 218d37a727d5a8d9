"""Keeps the pages of memories that have been read, so that a memory's next use need not place it again."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from ..memory.memory import Memory
from .architecture import Architecture
from .cache import Shared
from .placement import Placed, place

LONG_SLOTS = 256  # such a memory gets pages of its own, which serve whatever is read beside it
MOST_APART = 4  # of those in one batch, as each costs every layer's attention some calls
KEPT_BYTES = 1 << 29  # of pages that the latest call did not read


@dataclass(frozen=True)
class _Entry:
    cells: Shared
    memories: list[weakref.ref]


class PlacedCells:
    """Pages go when their memory does. Those that several memories share are kept only until others are placed."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used first

    def open(self, rows: Sequence[Placed], architecture: Architecture) -> tuple[list[Shared], list[tuple[int, ...]]]:
        """A cache's `shared` for rows that read these memories, and each row's `contexts`."""
        apart = list(dict.fromkeys((at, memory) for row in rows for at, memory in row if len(memory) >= LONG_SLOTS))
        # In a sliding layer, where a memory stands depends on those before it.
        if len(apart) > MOST_APART or architecture.sliding:
            apart = []
        others = [tuple(placed for placed in row if placed not in apart) for row in rows]
        pooled = {context: number for number, context in enumerate(dict.fromkeys(others))}
        groups: list[list[Placed]] = [[(placed,)] for placed in apart]
        shared = self._cells([*groups, list(pooled)] if any(pooled) else groups, architecture)
        for number in range(len(apart)):  # a row that does not read the memory has an empty context to itself
            shared[number] = replace(shared[number], ends=[*shared[number].ends, *[0] * len(rows)])
        contexts = []
        for number, (row, context) in enumerate(zip(rows, others, strict=True), 1):
            of_apart = tuple(0 if placed in row else number for placed in apart)
            contexts.append((*of_apart, pooled[context]) if any(pooled) else of_apart)
        return shared, contexts

    def _cells(self, groups: list[list[Placed]], architecture: Architecture) -> list[Shared]:
        if not groups:
            return []
        if any(_is_learning(memory) for group in groups for memory in _memories(group)):
            return [place(group, architecture) for group in groups]
        keys = list(map(_key, groups))
        self._make_room(keys)  # old cells go before new ones come
        shared = []
        for key, group in zip(keys, groups, strict=True):
            if (entry := self._entries.pop(key, None)) is None:
                with torch.inference_mode(False), torch.no_grad():  # a later call may need gradients
                    cells = place(group, architecture)
                entry = _Entry(cells, [weakref.ref(memory, self._forget) for memory in _memories(group)])
            self._entries[key] = entry
            shared.append(entry.cells)
        return shared

    def _make_room(self, needed: list[Hashable]) -> None:
        kept = 0
        for key, entry in reversed(self._entries.copy().items()):
            if key in needed:
                continue
            if len(entry.memories) == 1 and kept + entry.cells.nbytes <= KEPT_BYTES:
                kept += entry.cells.nbytes
            else:
                self._entries.pop(key, None)

    def _forget(self, _: object) -> None:
        """The garbage collector calls it, in any thread and at any time. So entries are walked in a copy."""
        for key, entry in self._entries.copy().items():
            if any(memory() is None for memory in entry.memories):
                self._entries.pop(key, None)


def _memories(contexts: Sequence[Placed]) -> list[Memory]:
    return [memory for context in contexts for _, memory in context]


def _is_learning(memory: Memory) -> bool:
    return memory.slots.requires_grad or (memory.routes is not None and memory.routes.gates is not None)


def _key(contexts: Sequence[Placed]) -> Hashable:
    return tuple(tuple((at, id(memory), _version(memory)) for at, memory in context) for context in contexts)


def _version(memory: Memory) -> float:
    """Changes when the slots are edited. Tensors that were made in inference mode do not count their edits."""
    slots = memory.slots
    return float(slots.sum(dtype=torch.float32)) if slots.is_inference() else slots._version
