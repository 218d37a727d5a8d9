"""Keeps the cells that were placed last, so that the next question about the same memories need not wait for them."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..decoder.layers import Stack
from .cache import Shared
from .pages import Placed, place

_last: list[tuple[Any, Shared]] = []  # at most one, and only while its memories live


def shared_cells(contexts: Sequence[Placed], stack: Stack, like: Tensor) -> Shared:
    slots = [memory.slots for placed in contexts for _, memory in placed]
    is_lasting = not torch.is_inference_mode_enabled() and not any(x.requires_grad or x.is_inference() for x in slots)
    if is_lasting:
        memories = [[(at, weakref.ref(memory, _forget)) for at, memory in placed] for placed in contexts]
        key = weakref.ref(stack, _forget), memories, [x._version for x in slots]
        for known, shared in _last[:]:
            if known == key:
                return shared
    _last.clear()
    ends = [placed[-1][0] + len(placed[-1][1]) if placed else 0 for placed in contexts]
    shared = Shared(place(contexts, stack, like), ends)
    if is_lasting:
        _last[:] = [(key, shared)]
    return shared


def _forget(_: object) -> None:
    _last.clear()
