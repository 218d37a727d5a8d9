"""Reads rows of a checkpoint's matrices from its safetensors files. Mapping the files would keep them resident."""

import json
import math
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

CAN_READ = hasattr(os, "preadv")  # Windows cannot
SAMPLE = 1024  # bytes
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class WeightFile:
    """It stays open, so it can still be read after it has been deleted or replaced."""

    def __init__(self, path: str) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        self._version, self._start = self._version_now(), 8 + length
        self._entries = json.loads(os.pread(self._descriptor, min(length, self._version[0]), 8))
        self._entries.pop("__metadata__", None)
        self._sample = self._sample_now()

    def _version_now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _sample_now(self) -> list[bytes]:
        """The header, and the start of every tensor."""
        starts = (self._start + entry["data_offsets"][0] for entry in self._entries.values())
        return [os.pread(self._descriptor, self._start, 0), *(os.pread(self._descriptor, SAMPLE, at) for at in starts)]

    def _is_unchanged(self) -> bool:
        """A file that was only touched, or had the same weights copied over it, still serves."""
        version = self._version_now()
        if version != self._version and version[0] == self._version[0] and self._sample_now() == self._sample:
            self._version = version
        return version == self._version

    def tensors(self) -> dict[str, "StoredTensor"]:
        return {
            name: StoredTensor(self, self._start + entry["data_offsets"][0], entry["shape"], DTYPES.get(entry["dtype"]))
            for name, entry in self._entries.items()
        }

    def read(self, offsets: Sequence[int], size: int) -> Tensor:
        """`size` bytes from each offset, as (offsets, size)."""
        pieces = torch.empty(len(offsets), size, dtype=torch.uint8, device="cpu")
        counts = [os.preadv(self._descriptor, [row], at) for row, at in zip(pieces.numpy(), offsets, strict=True)]
        if not self._is_unchanged() or sum(counts) != pieces.numel():
            raise OSError(f"{self.path} has been written to since the decoder was loaded from it. Load it again.")
        return pieces


@dataclass(frozen=True)
class StoredTensor:
    file: WeightFile
    offset: int
    shape: list[int]
    dtype: Any  # None unless it is one of `DTYPES`

    def rows(self, firsts: Sequence[int], count: int = 1) -> Tensor:
        """`count` rows from each of `firsts` on, end to end."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        pieces = self.file.read([self.offset + first * size for first in firsts], count * size)
        return pieces.view(self.dtype).view(-1, *self.shape[1:])


def stored_tensors(repository: str, **where: Any) -> dict[str, StoredTensor]:
    """By name. If the model has no such files, or they are damaged, there are none, and transformers will say why."""
    try:
        try:
            files = [cached_file(repository, SAFE_WEIGHTS_NAME, **where)]
        except OSError:
            index = json.loads(Path(cached_file(repository, SAFE_WEIGHTS_INDEX_NAME, **where)).read_bytes())
            files = [cached_file(repository, name, **where) for name in sorted(set(index["weight_map"].values()))]
        return {name: tensor for file in files for name, tensor in WeightFile(file).tensors().items()}
    except (OSError, ValueError, KeyError):
        return {}
