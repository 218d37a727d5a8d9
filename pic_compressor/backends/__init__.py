"""Faster ways to run the decoders that they know: Numba's kernels on a CPU, and Triton's on a GPU."""

from ..model.decoder.backend import BACKENDS, COPIES_WEIGHTS
from .cpu import cpu_kernels, is_likely_suited
from .gpu import gpu_kernels

BACKENDS += [cpu_kernels, gpu_kernels]
COPIES_WEIGHTS += [is_likely_suited]
