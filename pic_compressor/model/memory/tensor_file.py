"""Versioned, checksummed safetensors files, in which memories and chats are kept."""

import json
import os
import re
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..hub.saving import check_replaceable, replacing

Contents = tuple[dict[str, Tensor], dict[str, str]]

HEADER_BYTES = 1 << 16


def write_tensors(
    path: str | os.PathLike[str], kind: str, version: int, contents: Contents, check: Callable[[], None] | None = None
) -> None:
    """Only a file of this `kind` is replaced, and only once the new one is whole.

    `check` may raise to keep the old file. No other writer comes between it and the replacement.
    """
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in contents[0].items()}
    metadata = {"format": f"pic-{kind}", "version": str(version), **contents[1]}
    with replacing(path, f"a PIC {kind}", partial(_is_kind, kind)) as draft:
        if check:
            check()
        save_file(tensors, draft, {**metadata, "checksum": _checksum(tensors, metadata)})


def check_destination(path: str | os.PathLike[str], kind: str) -> None:
    """Raise now if `write_tensors` would refuse `path`."""
    check_replaceable(path, f"a PIC {kind}", partial(_is_kind, kind))


def _is_kind(kind: str, path: Path) -> bool:
    """By the header's first entry alone, so that a file which was cut short can be made again."""
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)[8:]
    return bool(re.match(rb'\{"__metadata__":\{.*?"format":"pic-%b"' % kind.encode(), start))


def read_tensors(path: str | os.PathLike[str], kind: str, newest_version: int) -> Contents:
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            if metadata.get("format") != f"pic-{kind}":
                raise ValueError(f"{path} is a safetensors file, but not a PIC {kind}.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a PIC {kind}: {error}") from error
    if metadata.get("version") not in {str(version) for version in range(1, newest_version + 1)}:
        raise ValueError(
            f"{path} has {kind} format {metadata.get('version')}, and this release reads up to {newest_version}. "
            "Upgrade brillm-pic."
        )
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    return tensors, metadata


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
