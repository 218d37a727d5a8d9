"""A prompt's prefix as the keys and values that an engine loads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...model.decoder.reader import Reader
from ...model.export import check_exportable, stock_cache
from ...model.inputs.layout import Part


@dataclass(frozen=True)
class Cells:
    """For each layer, (kv heads, positions, head size) on the CPU. The keys are rotated."""

    keys: Sequence[Tensor]
    values: Sequence[Tensor]

    @classmethod
    def of(cls, reader: Reader, parts: Sequence[Part]) -> "Cells":
        layers = stock_cache(reader, parts).layers
        return cls([layer.keys[0].cpu() for layer in layers], [layer.values[0].cpu() for layer in layers])

    def __len__(self) -> int:
        return self.keys[0].shape[1]

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in (*self.keys, *self.values):
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def check_decoder(reader: Reader) -> None:
    """Engines load keys and values alone, and for every layer."""
    check_exportable(reader)
    architecture = reader.architecture
    if architecture.recurrent or len(architecture.cached) < architecture.depth:
        raise ValueError(
            f"Another engine cannot load memories for {reader.name}, as not all of its layers keep just their own keys "
            "and values. model.export_inputs and pic-compressor serve without --engine can."
        )
