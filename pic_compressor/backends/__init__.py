"""Faster ways to run the decoders that they know: Numba kernels on a CPU, and replayed steps on a GPU."""

from ..model.decoder.backend import BACKENDS
from .cpu import cpu_kernels
from .cuda_steps import CudaSteps

BACKENDS += [cpu_kernels, CudaSteps]
