"""Time and peak memory on any device. It imports nothing of ours, as the kvpress environment uses it too."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

STORED_REPEATS = 3
DECODED_TOKENS = 12


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(function: Callable[[], Any]) -> float:
    start = now()
    function()
    return now() - start


class Peak:
    """`bytes` is the most that the block held above what was held before it: resident size every 5 ms on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.on_cpu, self.done, self.bytes = device.type == "cpu", threading.Event(), 0

    def __enter__(self) -> "Peak":
        gc.collect()
        if not self.on_cpu:
            torch.accelerator.reset_peak_memory_stats()
            self.before = torch.accelerator.memory_allocated()
            return self
        if psutil.LINUX:  # or memory that an earlier case freed would be reused unseen
            ctypes.CDLL(None).malloc_trim(0)
        self.before = psutil.Process().memory_info().rss
        self.watcher = threading.Thread(target=self._watch)
        self.watcher.start()
        return self

    def _watch(self) -> None:
        process = psutil.Process()
        while not self.done.wait(0.005):
            self.bytes = max(self.bytes, process.memory_info().rss - self.before)

    def __exit__(self, *error: object) -> None:
        self.done.set()
        if self.on_cpu:
            self.watcher.join()
        else:
            self.bytes = torch.accelerator.max_memory_allocated() - self.before


def cache_bytes(cache: Any) -> int:
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def reuse(step: Callable[..., torch.Tensor], tail: torch.Tensor, cache: Any, length: int) -> dict[str, Any]:
    """The first token from a cache that is reused in place, and the bare loop of decoding after it.

    `step(embeddings or ids, offset)` reads its input `offset` tokens after the context, and returns the next ids.
    """

    def rewind() -> None:
        cache.crop(length - int(cache.get_seq_length()))

    times = []
    for _ in range(STORED_REPEATS):
        rewind()
        times.append(seconds(lambda: step(tail, 0)))
    rewind()
    stored, ids, start = cache_bytes(cache), step(tail, 0), now()
    for offset in range(DECODED_TOKENS):
        ids = step(ids, tail.shape[1] + offset)
    return {"stored": times, "decode": len(ids) * DECODED_TOKENS / (now() - start), "bytes": stored}
