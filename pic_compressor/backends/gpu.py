"""Decides which decoders the GPU backend can run. It needs no Triton until one is found."""

from ..model.decoder.backend import Backend, UnsuitedBackend
from ..model.decoder.modules import Decoder
from .cuda.compiling import can_compile, falling_back
from .plain_decoders import check_plain

HEAD_SIZES = range(8, 257, 8)


def gpu_kernels(decoder: Decoder, weight_bits: int | None) -> Backend:
    layers = decoder.architecture.cached
    if weight_bits or any(layer.device != decoder.device for layer in layers) or not can_compile(decoder.device):
        raise UnsuitedBackend("the GPU's kernels take exact weights on one NVIDIA GPU, Ampere or newer, and Triton")
    check_plain(decoder)
    if not decoder.architecture.is_movable or layers[0].head_size not in HEAD_SIZES:
        raise UnsuitedBackend("they take rotary embeddings, and heads of up to 256 numbers, in multiples of 8")
    with falling_back():
        from .cuda.backend import CudaBackend

        return CudaBackend(decoder)
    raise UnsuitedBackend("they could not be loaded")
