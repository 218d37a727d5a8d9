"""Records a function's CUDA kernels once, and then launches them all with one call."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor

_lock = threading.Lock()  # a process records one graph at a time, and a device's graphs share cuBLAS's workspace


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graph:
    """`function` takes its inputs from tensors that stay where they are, and running it twice must do no harm."""

    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        self.device, self.graph = device, torch.cuda.CUDAGraph()
        with _lock, torch.cuda.device(device):
            current, side = torch.cuda.current_stream(), _side_stream(device)
            side.wait_stream(current)
            with torch.cuda.stream(side):
                function()  # what libraries set up at their first call on a stream must not be recorded
            current.wait_stream(side)
            with torch.cuda.graph(self.graph, stream=side, capture_error_mode="thread_local"):
                self.output = function()

    def __call__(self) -> Tensor:
        with _lock, torch.cuda.device(self.device):
            self.graph.replay()
            return self.output.clone()
