"""Shares out a llama-server's slots, and remembers what each of them holds."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Slot:
    """`holds` is the name of the prefix that it has loaded, or else the topic of the last request."""

    number: int
    tenant: str | None = None
    holds: str | None = None


class Slots:
    """Where the slots share one cache, `capacity` is its positions. A server that runs out fails all its requests."""

    def __init__(self, count: int = 0) -> None:
        self.all = [Slot(number) for number in range(count)]
        self.idle = list(self.all)  # the one that was used longest ago comes first
        self.capacity, self._taken = math.inf, 0
        self._changed = threading.Condition()

    @contextmanager
    def lease(self, wanted: str | None, positions: int, timeout: float) -> Iterator[Slot]:
        """An idle slot: one that holds what is `wanted`, or an empty one, or the oldest. Raises `TimeoutError`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.idle and self._taken + positions <= self.capacity, timeout):
                raise TimeoutError
            slot = min(self.idle, key=lambda slot: (slot.holds != wanted, slot.holds is not None))
            self.idle.remove(slot)
            self._taken += positions
        try:
            yield slot
        finally:
            with self._changed:
                self.idle.append(slot)
                self._taken -= positions
                self._changed.notify_all()

    def forget(self, but: Slot | None = None) -> None:
        for slot in self.all:
            if slot is not but:
                slot.holds = None
