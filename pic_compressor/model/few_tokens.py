"""Projections of a few tokens on a CPU, where one matrix product leaves most threads idle."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FEW_TOKENS = 256


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, as one product for each thread over its own rows of `weight`. No weight is copied."""
    outer, inner = weight.shape
    parts, tokens = math.gcd(torch.get_num_threads(), outer), inputs.numel() // inner
    is_split = parts > 1 and 0 < tokens <= FEW_TOKENS and outer and inputs.is_cpu and inputs.dtype is torch.float32
    if not is_split or torch.is_grad_enabled():
        return F.linear(inputs, weight, bias)
    rows = inputs if inputs.dim() == 3 and len(inputs) == 1 else inputs.reshape(tokens, inner)
    outputs = torch.bmm(rows.expand(parts, tokens, inner), weight.view(parts, -1, inner).mT)
    outputs = (outputs if tokens == 1 else outputs.transpose(0, 1)).reshape(*inputs.shape[:-1], outer)
    return outputs if bias is None else outputs.add_(bias)


def weigh(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values` for a few rows of weights and many of values, of which each thread takes a run."""
    parts = math.gcd(torch.get_num_threads(), len(values)) if values.is_cpu and len(values) else 1
    if parts == 1:
        return weights @ values
    return torch.bmm(weights.unflatten(1, (parts, -1)).transpose(0, 1), values.unflatten(0, (parts, -1))).sum(dim=0)


class SplitLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return project(input, self.weight, self.bias)


def split(module: nn.Module) -> nn.Module:
    """Makes a plain linear layer use `project`. One that an adapter has replaced stays as it is."""
    if type(module) is nn.Linear:
        module.__class__ = SplitLinear
    return module
