"""Chooses between the compiled kernels and plain PyTorch."""

import os
from functools import cache
from types import ModuleType

import torch


@cache
def _installed_kernels() -> ModuleType | None:
    # An absolute import, so that the kernels do not travel to the Hub: code from there runs plain PyTorch.
    try:
        import modeling_brillm_cs.kernels.entry_points as kernels
    except ImportError:
        return None
    return kernels


def kernels_for(tensor: torch.Tensor) -> ModuleType | None:
    """The Numba kernels, if they are installed, switched on, and able to read `tensor`."""
    readable = tensor.is_cpu and tensor.dtype in (torch.float32, torch.int64)
    return _installed_kernels() if readable and os.environ.get("BRILLM_CS_KERNELS") != "0" else None
