"""Versioned, checksummed safetensors files, in which memories and chats are kept."""

import json
import os
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

Contents = tuple[dict[str, Tensor], dict[str, str]]


def write_tensors(path: str | os.PathLike[str], kind: str, version: int, contents: Contents) -> None:
    """A file already at `path` is replaced only once the new one is whole."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in contents[0].items()}
    metadata, path = {"format": f"pic-{kind}", "version": str(version), **contents[1]}, Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, kind)
        try:
            save_file(tensors, draft, {**metadata, "checksum": _checksum(tensors, metadata)})
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error
        draft.replace(path)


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
