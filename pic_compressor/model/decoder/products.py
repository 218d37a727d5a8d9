"""`F.linear` for frozen float32 weights on a CPU, by whichever of PyTorch's kernels is quickest for the size."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

# PyTorch gives matrix products to MKL, which uses AVX-512 only on Intel's processors, and convolutions to oneDNN,
# which uses it on all. From AMD's Zen 5 on, a 1 × 1 convolution is therefore twice as fast as the same product.
# Zen 4 runs AVX-512 at half width, and there it is slower. Only AMD's have SSE4a, and of those Zen 5 brought AVX-VNNI.
CONVOLVES = torch.backends.mkldnn.is_available() and all(
    map(torch.cpu.get_capabilities().get, ("avx512_f", "sse4a", "avx_vnni"))
)
FEW_TOKENS = 8
MANY_TOKENS = 256


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(tokens, inner) and (outer, inner) give (tokens, outer)."""
    tokens, needs_gradient = inputs.shape[0], inputs.requires_grad
    if not (tokens and inputs.is_cpu and weight.dtype is torch.float32) or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight, bias)
    if CONVOLVES and tokens >= (MANY_TOKENS // 4 if needs_gradient else MANY_TOKENS):
        outputs = convolve(inputs, weight)
    elif needs_gradient or tokens > MANY_TOKENS:
        return F.linear(inputs, weight, bias)
    elif CONVOLVES and tokens >= FEW_TOKENS:  # oneDNN copies its filter first, so the smaller matrix plays that part
        outputs = convolve(weight, inputs).T.contiguous()
    else:
        outputs = _split(inputs, weight)
    return outputs if bias is None else outputs + bias


def convolve(image: Tensor, filters: Tensor) -> Tensor:
    """`image @ filters.T`. Dilation changes nothing, but keeps PyTorch from turning back to MKL on one thread."""
    channels_last = image[None, :, None].permute(0, 3, 1, 2)
    return F.conv2d(channels_last, filters[:, :, None, None], dilation=2)[0, :, :, 0].T


def _split(inputs: Tensor, weight: Tensor) -> Tensor:
    """One product for each thread over its own rows of `weight`, since one small product leaves most threads idle."""
    (outer, inner), tokens = weight.shape, inputs.shape[0]
    if (parts := math.gcd(torch.get_num_threads(), outer)) == 1:
        return F.linear(inputs, weight)
    outputs = torch.bmm(inputs.expand(parts, tokens, inner), weight.view(parts, -1, inner).mT)
    return (outputs if tokens == 1 else outputs.transpose(0, 1)).reshape(tokens, outer)
