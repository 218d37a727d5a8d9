"""Sparse rows of tokens, and how they are stored."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .backend import kernels_for

NO_ROW = -1


def search(ordered: Tensor, low: Tensor, high: Tensor, values: Tensor) -> Tensor:
    """The first index whose number is at least each value. It is known to lie from `low` to `high`."""
    if kernels := kernels_for(values):
        return kernels.search(ordered, low, high, values)
    return torch.searchsorted(ordered, values.contiguous())


def spread(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Every index in the ranges [starts, ends), and the number of the range that it came from."""
    lengths = ends - starts
    owner = torch.repeat_interleave(lengths)
    return torch.arange(len(owner), device=owner.device) + (ends - lengths.cumsum(0))[owner], owner


class Links(NamedTuple):
    """A sparse matrix of V columns in compressed rows. `keys` are source * V + target, sorted, then a sentinel."""

    keys: Tensor
    starts: Tensor
    targets: Tensor
    size: int

    @classmethod
    def from_keys(cls, keys: Tensor, size: int, sources: int | None = None) -> "Links":
        sources, keys = sources or size, keys.long()
        keys = nn.functional.pad(keys, (0, 1), value=sources * size)
        scratch = (keys // size).add_(1)
        starts = torch.bincount(scratch[:-1], minlength=sources + 1).cumsum_(0)
        return cls(keys, starts, torch.remainder(keys, size, out=scratch), size)

    def find(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Each pair's index, or -1, which is the sentinel's."""
        wanted = sources * self.size + targets
        index = search(self.keys, self.starts[sources], self.starts[sources + 1], wanted)
        return torch.where(self.keys[index] == wanted, index, NO_ROW)


def pack(keys: Tensor, counts: Tensor, size: int) -> Tensor:
    """Bytes: each key's step in source and in target, and its count, as four planes of bytes each, deflated."""
    keys = keys.cpu().long()
    source_steps, target_steps = (part.diff(prepend=part.new_zeros(1)) for part in (keys // size, keys % size))
    columns = torch.stack([source_steps, torch.where(source_steps > 0, keys % size, target_steps), counts.cpu()])
    planes = columns.numpy().astype("<u4").view(np.uint8).reshape(3, -1, 4).transpose(0, 2, 1)
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    return torch.frombuffer(bytearray(deflater.compress(planes.tobytes()) + deflater.flush()), dtype=torch.uint8)


def unpack(packed: Tensor, length: int, size: int) -> tuple[Tensor, Tensor]:
    """The `length` keys and counts that `pack` was given."""
    try:
        planes = np.frombuffer(zlib.decompressobj().decompress(packed.cpu().numpy().data, 12 * length + 1), np.uint8)
        planes = planes.reshape(3, 4, length)
    except (zlib.error, ValueError) as error:
        raise ValueError("The checkpoint is damaged: its table of phrases cannot be read.") from error
    # Millions of entries are unpacked at each load, so the arithmetic is in place.
    columns = np.zeros((3, length), "<i4")
    for column, byte in np.argwhere(planes.any(axis=2)):
        columns[column].view(np.uint8)[byte::4] = planes[column, byte]
    source_steps, target_steps, counts = torch.from_numpy(columns)
    # Sources jump by whole rows, and the first target of a row is not a step, so the row before is taken back.
    keys, firsts = target_steps.long().cumsum_(0), source_steps.nonzero()[:, 0]
    before = keys[firsts] - target_steps[firsts]
    keys.copy_(target_steps)[firsts] += source_steps[firsts].long() * size - before.diff(prepend=before.new_zeros(1))
    return keys.cumsum_(0).to(packed.device), counts.to(packed.device)
