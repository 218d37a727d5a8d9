"""The rotary embedding. Moving keys between positions is what lets a stored memory stand anywhere."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rotary:
    """How a layer turns its queries and keys.

    Attributes:
        frequencies: the decoder's own, in float32, one for each pair of numbers. A layer without positions has none.
        start: the first of a head's numbers that is turned.
        is_interleaved: a pair is two neighbours, and not one number from each half.
    """

    frequencies: Tensor
    start: int = 0
    is_interleaved: bool = False

    def by(self, positions: Tensor) -> "Rotation":
        """Negative positions turn states back."""
        angles = positions[..., None].to(self.frequencies) * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        axis = -1 if self.is_interleaved else -2
        return Rotation(self, torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2))


@dataclass(frozen=True)
class Rotation:
    rotary: Rotary
    cos: Tensor  # (..., turned numbers of a head)
    sin: Tensor  # the same, negated for the first number of each pair

    def at(self, index: Tensor) -> "Rotation":
        """The rotation by `positions[index]`, without taking sines again."""
        return replace(self, cos=self.cos.index_select(0, index), sin=self.sin.index_select(0, index))

    def __call__(self, states: Tensor) -> Tensor:
        """Turn (..., head size), in float32. Some decoders turn only a part of a head, or none of it."""
        start, size = self.rotary.start, self.cos.shape[-1]
        if not size:
            return states
        if size < states.shape[-1]:
            before, turned, after = states.tensor_split([start, start + size], dim=-1)
            return torch.cat([before, self(turned), after], dim=-1)
        if self.rotary.is_interleaved:
            partners = states.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = torch.cat(states.chunk(2, dim=-1)[::-1], dim=-1)  # the gradient of `roll` does not compile
        return torch.addcmul(states * self.cos, partners, self.sin).to(states.dtype)
