"""Records a function's CUDA kernels once for each size of its inputs, and then launches them all with one call."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

MOST_GRAPHS = 48

_lock = threading.Lock()  # a process records one graph at a time, and a device's graphs share cuBLAS's workspace
_last_streams: dict[torch.device, torch.cuda.Stream] = {}


@contextmanager
def in_turn(device: torch.device) -> Iterator[None]:
    """Work within runs on `device`, after all earlier such work, whichever thread and stream that came from.

    Threads take turns only to launch it, so several devices still work at once.
    """
    with _lock, torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        if _last_streams.get(device, stream) != stream:
            stream.wait_stream(_last_streams[device])
        _last_streams[device] = stream
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graph:
    """`function` may run twice on the same inputs. Its working memory is that of `sibling`, so they must take turns."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], sibling: "Graph | None") -> None:
        self.function, self.inputs = function, [tensor.clone() for tensor in inputs]  # it holds the tensors it uses
        self._record(sibling)

    def _record(self, sibling: "Graph | None") -> None:
        self.graph, pool = torch.cuda.CUDAGraph(), sibling.graph.pool() if sibling else None
        current, side = torch.cuda.current_stream(), _side_stream(self.inputs[0].device)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                self.function(*self.inputs)  # compiling, and what libraries set up on a stream, must not be recorded
                with torch.cuda.graph(self.graph, pool, side, capture_error_mode="thread_local"):
                    self.output = self.function(*self.inputs)
        finally:
            current.wait_stream(side)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for recorded, tensor in zip(self.inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self.graph.replay()
        return self.output.clone()


class Graphs:
    """The graphs that were used last. Call it `in_turn`."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}  # the least recently used first

    def run(self, name: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`function(*inputs)`. Functions of one `name` must do the same, as only the first is recorded."""
        key = name, *(tensor.shape for tensor in inputs)
        graph = self.graphs.pop(key, None) or Graph(function, inputs, next(iter(self.graphs.values()), None))
        self.graphs[key] = graph
        if len(self.graphs) > MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        return graph(inputs)
