"""Faster ways to run the decoders that they know: Numba's kernels on a CPU, and Triton's on a GPU."""

from ..model.decoder.backend import BACKENDS
from .cpu import cpu_kernels
from .gpu import gpu_kernels

BACKENDS += [cpu_kernels, gpu_kernels]
