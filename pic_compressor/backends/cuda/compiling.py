"""`torch.compile` where a GPU suits it, and the way back to the general path when anything fast fails there."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

MOST_VARIANTS = 32  # of a function: with and without gradients, an adapter or autocast, for one token and for more

has_failed = threading.Event()


def can_compile(device: torch.device) -> bool:
    return _suits(device) and os.environ.get("PIC_KERNELS") != "0" and not has_failed.is_set()


@functools.cache
def _suits(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def falling_back() -> Iterator[None]:
    """An error within turns the fast paths off for this process, with a warning. The caller goes on after the block."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if not has_failed.is_set():
            has_failed.set()
            cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
            warnings.warn(f"PIC's GPU kernels failed, so it takes its slower, general path. {cause}", stacklevel=3)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure `function`, compiled for any number of tokens if its first argument is on a device that allows it."""

    @functools.wraps(function)
    def call(first: Tensor, *others: Any) -> Any:
        if can_compile(first.device):
            with falling_back():
                from torch._functorch import config  # it has no public name, and may fail like anything else here

                # Otherwise a backward pass that cannot be compiled would fail when it runs, too late to fall back.
                with config.patch(force_non_lazy_backward_lowering=True):
                    return _compile(function)(first, *others)
        return function(first, *others)

    return call


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    if not _compile.cache_info().currsize:
        print("Compiling PIC's GPU kernels. PyTorch keeps them for later runs.", file=sys.stderr)
    return torch.compile(function, dynamic=True, recompile_limit=MOST_VARIANTS)  # type: ignore[call-overload]
