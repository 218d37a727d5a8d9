"""Vectors in 8 or 4 bits a number: whole codes, and for each vector the largest size among its numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor

HIGHEST = {8: 127.0, 4: 7.5}  # the level of a vector's peak. In 4 bits, levels lie halfway between whole numbers


def to_codes(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """int8 codes, two to a byte in 4 bits, and each vector's peak as (..., 1)."""
    limits = torch.finfo(torch.half)
    peaks = vectors.abs().amax(dim=-1, keepdim=True).clamp(limits.tiny, limits.max).half()
    levels = (vectors / peaks * HIGHEST[bits]).clamp(-HIGHEST[bits], HIGHEST[bits])
    if bits == 8:
        return levels.round().to(torch.int8), peaks
    codes = levels.floor().to(torch.int8)
    return codes[..., 1::2] << 4 | codes[..., ::2] & 15, peaks


def from_codes(codes: Tensor, steps: Tensor, bits: int) -> Tensor:
    """The float32 vectors. `steps` is the size of one level."""
    if bits == 4:
        return (torch.stack([codes << 4 >> 4, codes >> 4], dim=-1).flatten(-2) + 0.5).float() * steps
    return codes * steps


def _spreads(squares: Tensor) -> Tensor:
    return squares.sqrt().half().clamp(min=torch.finfo(torch.half).tiny)


@dataclass(frozen=True, eq=False)
class Levels:
    """What a memory's codes stand for.

    Keys share large offsets, such as Qwen2's biases, and a few of their numbers vary far more than the rest. Either
    would take up most of the levels, so each head's cells are first centred and, in 4 bits, scaled.

    Attributes:
        peaks: laid out as the slots are, with 1 for their last dimension.
        means, spreads: (layers × kv heads, 2, head size). Embeddings have them in 4 bits alone, as (hidden,).
    """

    bits: int
    peaks: Tensor
    means: Tensor | None = None
    spreads: Tensor | None = None

    @classmethod
    def encode(cls, slots: Tensor, owners: Tensor | None, bits: int) -> tuple[Tensor, "Levels"]:
        """`owners` is (layers, kv heads, slots), for a kv memory."""
        if bits not in HIGHEST:
            raise ValueError(f"A memory is quantised to 8 or 4 bits, not {bits}.")
        if owners is None and bits == 8:
            codes, peaks = to_codes(slots.float(), bits)
            return codes, cls(bits, peaks)
        if owners is None:  # inner states, too, have a few numbers that are far larger than the rest
            centred = slots.float() - (mean := slots.float().mean(dim=0).half())
            spread = _spreads(centred.square().mean(dim=0))
            codes, peaks = to_codes(centred / spread, bits)
            return codes, cls(bits, peaks, mean, spread)
        cells, heads = slots.float().movedim(1, 3), owners.long()
        counts = torch.bincount(heads.flatten(), minlength=heads.shape[0] * heads.shape[1]).clamp(min=1)[:, None, None]

        def head_means(numbers: Tensor) -> Tensor:
            sums = numbers.new_zeros(len(counts), *numbers.shape[3:])
            return sums.index_add_(0, heads.flatten(), numbers.flatten(0, 2)) / counts

        means, spreads = head_means(cells).half(), None
        cells = cells - means[heads]
        if bits == 4:
            spreads = _spreads(head_means(cells.square()))
            cells = cells / spreads[heads]
        codes, peaks = (x.movedim(3, 1).contiguous() for x in to_codes(cells, bits))
        return codes, cls(bits, peaks, means, spreads)

    def decode(self, codes: Tensor, owners: Tensor | None) -> Tensor:
        slots = from_codes(codes, self.steps, self.bits)
        if owners is None:
            return slots if self.means is None or self.spreads is None else slots * self.spreads + self.means
        means, spreads = (frame[owners.long()].movedim(3, 1) for frame in self.frames.unbind(1))
        return torch.addcmul(means, slots, spreads).contiguous()

    @property
    def steps(self) -> Tensor:
        return self.peaks.float() / HIGHEST[self.bits]

    @property
    def frames(self) -> Tensor:
        """(layers × kv heads, mean or spread, 2, head size)"""
        assert self.means is not None
        return torch.stack(
            [self.means, torch.ones_like(self.means) if self.spreads is None else self.spreads], 1
        ).float()

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if isinstance(tensor, Tensor)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Levels | None":
        if "peaks" not in tensors:
            return None
        return cls(int(tensors.get("bits", 8)), tensors["peaks"], tensors.get("means"), tensors.get("spreads"))

    def to(self, device: torch.device) -> "Levels":
        return Levels(self.bits, **{name: tensor.to(device) for name, tensor in self.tensors.items()})
