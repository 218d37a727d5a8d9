"""Moves small tensors between the host and a device, making the host wait as seldom as it can."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

HOST = torch.device("cpu")


def send(numbers: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`. A plain copy would first wait for all the work that is queued there."""
    if device == HOST:
        return numbers
    if device.type == "cuda":
        numbers = numbers.pin_memory()
    return numbers.to(device, non_blocking=device.type != "mps")  # MPS may read the source after it is freed


def fetch(tensors: Iterable[Tensor]) -> Tensor:
    """The tensors end to end on the host, with one wait for each run of them that shares a device."""
    return torch.cat([torch.cat(list(run)).to(HOST) for _, run in groupby(tensors, attrgetter("device"))])


def sort_into_runs(numbers: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The stable order of `numbers` and, on the host, where in it each of 0 to `count` starts. It waits once."""
    ranked, order = numbers.sort(stable=True)
    bounds = torch.arange(count + 1, dtype=numbers.dtype, device=numbers.device)
    return order, torch.searchsorted(ranked, bounds).to(HOST)
