"""The file in which llama-server saves a slot, which is one sequence's cache. Numbers are little-endian.

It holds a magic number, a version and the tokens; then for each stream of the cache a count of cells; and for the one
stream that has any, each cell's position, each layer's keys and each layer's values.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import torch
from torch import Tensor

from .cells import Cells

MAGIC = b"qsgg"
VERSIONS = (2, 4)  # 4 adds the sizes of two rotations, which only a quantised cache has
DTYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}  # by ggml's numbers
KEY_TOLERANCE = 0.5  # relative. Rounded weights differ by a tenth, and a wrong order by more than 1


class UnknownSlot(ValueError):
    """Its message goes on from "The engine"."""


@dataclass(frozen=True)
class SlotFormat:
    """How one server lays its slots out, which depends on its version, its flags and its model.

    Attributes:
        transposes_values: as it does without flash attention.
        interleaves_keys: its keys have the two numbers that turn together side by side, where ours have two halves.
    """

    version: int
    streams: int
    transposes_values: bool
    key_type: int
    value_type: int
    interleaves_keys: bool = False

    def write(self, file: BinaryIO, ids: Sequence[int], cells: Cells) -> None:
        count = len(ids)
        file.write(MAGIC + struct.pack(f"<2I{count}i2I", self.version, count, *ids, self.streams, count))
        file.write(b"".join(struct.pack("<iIi", position, 1, 0) for position in range(count)))  # each in one sequence
        file.write(struct.pack("<2I", self.transposes_values, len(cells.keys)) + bytes(8 * (self.version >= 4)))
        for keys in cells.keys:
            _write_rows(file, self._key_rows(keys), self.key_type, is_transposed=False)
        for values in cells.values:
            _write_rows(file, values.transpose(0, 1).flatten(1), self.value_type, self.transposes_values)
        file.write(bytes(4 * (self.streams - 1)))  # the other streams have no cells

    def matching(self, saved_keys: Sequence[Tensor], cells: Cells) -> "SlotFormat | None":
        """With the order of keys in which `cells` are those that the server saved. None if they are in neither."""
        for candidate in (replace(self, interleaves_keys=False), replace(self, interleaves_keys=True)):
            ours = [candidate._key_rows(keys).float() for keys in cells.keys]
            if [rows.shape for rows in ours] != [rows.shape for rows in saved_keys]:
                return None
            # The errors are relative to how the keys vary, since some decoders add a large bias to them.
            pairs = zip(saved_keys, ours, strict=True)
            errors = [(saved - rows).norm() / (rows - rows.mean(dim=0)).norm() for saved, rows in pairs]
            if torch.stack(errors).median() <= KEY_TOLERANCE:
                return candidate
        return None

    def _key_rows(self, keys: Tensor) -> Tensor:
        """(positions, kv heads × head size)"""
        if self.interleaves_keys:
            keys = keys.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
        return keys.transpose(0, 1).flatten(1)


def read_slot(file: BinaryIO) -> tuple[SlotFormat, list[Tensor]]:
    """The format of a slot that the server saved, and each layer's keys as (positions, kv heads × head size)."""
    version, tokens = read_header(file)
    try:
        file.read(4 * tokens)
        (streams,) = _unpack(file, "I")
        count = next(count for _ in range(streams) if (count := _unpack(file, "I")[0]))
        if any(_unpack(file, "iIi")[1] != 1 for _ in range(count)):
            raise UnknownSlot("saves more than a position for each cell, as it does for vision models")
        is_transposed, depth = _unpack(file, "2I")
        file.read(8 * (version >= 4))
        keys = []
        for _ in range(depth):
            key_type, row_bytes = _unpack(file, "iQ")
            rows = torch.frombuffer(bytearray(file.read(count * row_bytes)), dtype=_dtype(key_type))
            keys.append(rows.view(count, -1).float())
        (value_type,) = _unpack(file, "i")
    except (struct.error, StopIteration) as error:
        raise UnknownSlot("saves slots in a layout that this release does not know") from error
    _dtype(value_type)
    return SlotFormat(version, streams, bool(is_transposed), key_type, value_type), keys


def read_header(file: BinaryIO) -> tuple[int, int]:
    """The version, and the number of tokens."""
    header = file.read(12)
    if len(header) < 12 or not header.startswith(MAGIC):
        raise UnknownSlot("saves slots in a layout that this release does not know")
    version, tokens = struct.unpack("<2I", header[4:])
    if version not in VERSIONS:
        known = " and ".join(map(str, VERSIONS))
        raise UnknownSlot(f"saves slots of version {version}, and this release writes only {known}")
    return version, tokens


def _unpack(file: BinaryIO, fields: str) -> tuple[int, ...]:
    return struct.unpack(f"<{fields}", file.read(struct.calcsize(f"<{fields}")))


def _dtype(ggml_type: int) -> torch.dtype:
    if ggml_type not in DTYPES:
        raise UnknownSlot("quantises its cache. Start it without --cache-type-k and --cache-type-v")
    return DTYPES[ggml_type]


def _write_rows(file: BinaryIO, rows: Tensor, ggml_type: int, is_transposed: bool) -> None:
    rows = rows.to(DTYPES[ggml_type])
    if is_transposed:
        file.write(struct.pack("<iII", ggml_type, rows.element_size(), rows.shape[1]))
    else:
        file.write(struct.pack("<iQ", ggml_type, rows.element_size() * rows.shape[1]))
    file.write((rows.T if is_transposed else rows).contiguous().view(torch.uint8).numpy().data)
