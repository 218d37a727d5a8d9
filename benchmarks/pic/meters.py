"""Time on any device. It imports nothing of ours, as the kvpress environment uses it too."""

import time
from collections.abc import Callable
from typing import Any

import torch


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(function: Callable[[], Any]) -> float:
    start = now()
    function()
    return now() - start


def cache_bytes(cache: Any) -> int:
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
