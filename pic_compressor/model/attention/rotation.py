"""The rotary embedding. Moving keys between positions is what lets a stored memory stand anywhere."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # (..., turned numbers of a head)
    sin: Tensor  # the same, negated in its first half

    @classmethod
    def by(cls, positions: Tensor, frequencies: Tensor, gain: float = 1) -> "Rotation":
        """Negative positions turn states back."""
        angles = positions[..., None].to(frequencies) * frequencies
        cos, sin = angles.cos(), angles.sin()
        if gain != 1:
            cos, sin = gain * cos, gain * sin
        return cls(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))

    def at(self, index: Tensor) -> "Rotation":
        """The rotation by `positions[index]`, without taking sines again."""
        return Rotation(self.cos.index_select(0, index), self.sin.index_select(0, index))

    def __call__(self, states: Tensor) -> Tensor:
        """Turn (..., head size), in float32. Some decoders turn only a head's first numbers, or none."""
        size = self.cos.shape[-1]
        if size < states.shape[-1]:
            return torch.cat([self(states[..., :size]), states[..., size:]], dim=-1) if size else states
        return torch.addcmul(states * self.cos, states.roll(size // 2, dims=-1), self.sin).to(states.dtype)
