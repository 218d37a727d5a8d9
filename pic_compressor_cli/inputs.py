"""What several commands read: a checkpoint, and a user's files."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import pic_compressor
from pic_compressor import Memory, PicCompressorModel
from pic_compressor.files import decode

from .options import AskOptions, CompressOptions, ModelOptions

SHIPPED = {"kv": pic_compressor.DEFAULT_CHECKPOINT, "embeddings": pic_compressor.EMBEDDINGS_CHECKPOINT}
HEADER_BYTES = 10


def load_checkpoint(name: str, **options: Any) -> PicCompressorModel:
    return PicCompressorModel.from_pretrained(SHIPPED.get(name, name), **options)


def load_model(options: ModelOptions) -> PicCompressorModel:
    try:
        device = torch.empty(0, device=options.device or torch.accelerator.current_accelerator(True) or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {options.device} cannot be used: {error}") from error
    return load_checkpoint(options.model, dtype=options.dtype, device_map=device)


def is_safetensors(header: bytes) -> bool:
    """Such a file starts with a small 64-bit length, then a JSON object. No text does."""
    return header[4:HEADER_BYTES] == b'\0\0\0\0{"'


def read_inputs(options: AskOptions | CompressOptions) -> list[str | Memory]:
    """Texts and memories, told apart by their contents. Read before the model, so that a bad file fails quickly."""
    inputs = [_read_standard_input() if name == "-" else _read_file(name) for name in options.files]
    if (options.ratio, options.slots) != (None, None) and not any(isinstance(item, str) for item in inputs):
        raise ValueError("A saved memory keeps its size. Compress its text to get another ratio.")
    return inputs


def _read_file(name: str) -> str | Memory:
    with open(name, "rb") as file:
        return Memory.load(name) if is_safetensors(file.peek()) or name.endswith(".memory") else decode(file, name)


def _read_standard_input() -> str | Memory:
    stream: Any = sys.stdin.buffer
    if not is_safetensors(stream.peek()):
        return decode(stream, "Standard input")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "standard-input")
        path.write_bytes(stream.read())
        return Memory.load(path)
