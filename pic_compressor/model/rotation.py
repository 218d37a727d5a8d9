"""Moves keys between positions, which is what lets a stored memory stand anywhere."""

import copy

import torch
from torch import Tensor, nn


class Rotation:
    """Turns keys (..., length, head size) by their `positions` (..., length); negative positions turn them back."""

    def __init__(self, tree: nn.Module, positions: Tensor) -> None:
        angles = positions[..., None].float() * tree.get_buffer("rotary_emb.inv_freq").float()
        self.cos, self.sin = angles.cos(), angles.sin()

    def at(self, index: Tensor) -> "Rotation":
        """The rotation of `positions[index]`, without taking sines again."""
        chosen = copy.copy(self)
        chosen.cos, chosen.sin = self.cos.index_select(0, index), self.sin.index_select(0, index)
        return chosen

    def __call__(self, keys: Tensor) -> Tensor:
        first, second = keys.chunk(2, dim=-1)
        halves = (
            torch.addcmul(first * self.cos, second, self.sin, value=-1),
            torch.addcmul(second * self.cos, first, self.sin),
        )
        return torch.cat(halves, dim=-1).to(keys.dtype)


def rotary_frequencies(*trees: nn.Module) -> list[tuple[nn.Module, Tensor]]:
    """Each rotary module with its frequencies, which a cast to 16 bits would round."""
    modules = [module for tree in trees for module in tree.modules() if hasattr(module, "inv_freq")]
    return [(module, module.get_buffer("inv_freq")) for module in modules]
