"""A compressed text, and its file."""

import json
import os
import tempfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .fingerprint import same_decoder

FORMAT = "pic-memory"
MEMORY_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Memory:
    """Slots that one decoder reads in place of a text. They hold no sink and no position, so memories join freely.

    Attributes:
        slots: (layers, 2, kv heads, slots, head size) for `kv`; (slots, hidden) for `embeddings`.
        salience: (slots,), the salience of each slot's most salient token.
        spans: each slot's (start, end) in the text's characters. Joined memories count as if their texts were joined.
        num_tokens: the length of the text, in tokens.
        decoder_name, fingerprint: the decoder that reads it.
    """

    slots: Tensor
    salience: Tensor
    spans: list[tuple[int, int]]
    num_tokens: int
    decoder_name: str
    fingerprint: str

    @property
    def carrier(self) -> str:
        return "embeddings" if self.slots.dim() == 2 else "kv"

    @property
    def embeddings(self) -> Tensor:
        """(slots, hidden)"""
        return self._slots_of("embeddings")

    @property
    def keys(self) -> Tensor:
        """(layers, kv heads, slots, head size), before the rotary embedding"""
        return self._slots_of("kv")[:, 0]

    @property
    def values(self) -> Tensor:
        """(layers, kv heads, slots, head size)"""
        return self._slots_of("kv")[:, 1]

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes

    def _slots_of(self, carrier: str) -> Tensor:
        if self.carrier != carrier:
            raise AttributeError(f"Only a memory of the {carrier} carrier has that; this one is {self.carrier}.")
        return self.slots

    def __len__(self) -> int:
        return self.slots.shape[-2]

    def __repr__(self) -> str:
        return f"Memory({self.carrier}, {len(self)} slots for {self.num_tokens} tokens, {self.decoder_name})"

    def __add__(self, other: "Memory") -> "Memory":
        if not isinstance(other, Memory):
            return NotImplemented
        other.check_decoder(self.decoder_name, self.fingerprint)
        if other.carrier != self.carrier:
            raise ValueError("A kv and an embeddings memory cannot be joined. Pass them to ask() in a list.")
        shift = self.spans[-1][1]
        return replace(
            self,
            slots=torch.cat([self.slots, other.slots.to(self.slots.device)], dim=-2),
            salience=torch.cat([self.salience, other.salience]),
            spans=[*self.spans, *((start + shift, end + shift) for start, end in other.spans)],
            num_tokens=self.num_tokens + other.num_tokens,
        )

    def to(self, *args: Any, **kwargs: Any) -> "Memory":
        """The memory on another device or in another dtype, as `Tensor.to` takes them."""
        return replace(self, slots=self.slots.to(*args, **kwargs))

    def check_decoder(self, name: str, fingerprint: str) -> None:
        if not same_decoder(self.fingerprint, fingerprint):
            raise ValueError(
                f"This memory was made for the decoder {self.decoder_name} ({self.fingerprint[:8]}), and "
                f"{name} ({fingerprint[:8]}) differs in weights, adapters, tokenizer or rotary settings. "
                "Compress the text again."
            )

    def _contents(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        tensors = {"slots": self.slots, "salience": self.salience, "spans": torch.tensor(self.spans)}
        metadata = {
            "format": FORMAT,
            "version": str(MEMORY_VERSION),
            "num_tokens": str(self.num_tokens),
            "decoder": self.decoder_name,
            "fingerprint": self.fingerprint,
        }
        return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, metadata

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. A file already at `path` is replaced only once the new one is whole."""
        tensors, metadata = self._contents()
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "memory")
            try:
                save_file(tensors, draft, {**metadata, "checksum": _checksum(tensors, metadata)})
            except SafetensorError as error:
                raise OSError(f"Could not write {path}: {error}") from error
            draft.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Memory":
        try:
            with safe_open(path, "pt") as file:
                metadata = dict(file.metadata() or {})
                if metadata.get("format") != FORMAT:
                    raise ValueError(f"{path} is a safetensors file, but not a PIC memory.")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged, or is not a PIC memory: {error}") from error
        if metadata.get("version") != str(MEMORY_VERSION):
            raise ValueError(
                f"{path} has memory format {metadata.get('version')}, and this release reads {MEMORY_VERSION}. "
                "Upgrade brillm-pic."
            )
        if metadata.pop("checksum", None) != _checksum(tensors, metadata):
            raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
        spans = [(start, end) for start, end in tensors["spans"].tolist()]
        facts = int(metadata["num_tokens"]), metadata["decoder"], metadata["fingerprint"]
        return cls(tensors["slots"], tensors["salience"], spans, *facts)


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
