"""A frozen model's linear layers through oneDNN, which on AMD's processors is far quicker than PyTorch's default, MKL.

PIC chooses its kernels too, so a peer that is timed without this would lose by its kernels and not by its method.
"""

from typing import Any

import torch
from torch import Tensor, nn


def product(inputs: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), packed, bias, "none", [], "")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: "PackedLinear") -> Tensor:
        context.layer = layer
        return product(inputs, layer.packed, layer.bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return product(gradients[0], context.layer.transposed), None


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.packed, self.transposed = (
            torch.ops.mkldnn._reorder_linear_weight(own.detach().contiguous()) for own in (self.weight, self.weight.T)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return Product.apply(inputs, self)


def pack(model: nn.Module) -> None:
    """Only float32 layers on a CPU change."""
    for parent in list(model.modules()) if torch.backends.mkldnn.is_available() else ():
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and layer.weight.is_cpu and layer.weight.dtype is torch.float32:
                setattr(parent, name, PackedLinear(layer))
