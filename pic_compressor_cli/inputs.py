"""What several commands read: a checkpoint, and a user's files."""

import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

import pic_compressor
from pic_compressor import Memory, PicCompressorConfig, PicCompressorModel
from pic_compressor.files import load_stream, noted_text, shown
from pic_compressor.model.saving import draft_folder

from .makers import made_with
from .options import ModelOptions

SHIPPED = {"kv": pic_compressor.DEFAULT_CHECKPOINT, "embeddings": pic_compressor.EMBEDDINGS_CHECKPOINT}
SHIPPED |= pic_compressor.CHECKPOINTS
HEADER_BYTES = 10


def checkpoint_path(name: str) -> str:
    return SHIPPED.get(name, name)


def load_checkpoint(name: str, **options: Any) -> PicCompressorModel:
    """A checkpoint, or a calibrated compressor over a plain decoder."""
    path = checkpoint_path(name)
    is_decoder = PreTrainedConfig.get_config_dict(path)[0].get("model_type") not in (
        None,
        PicCompressorConfig.model_type,
    )
    return (PicCompressorModel.from_decoder if is_decoder else PicCompressorModel.from_pretrained)(path, **options)


def load_model(options: ModelOptions) -> PicCompressorModel:
    try:
        device = torch.empty(0, device=options.device or torch.accelerator.current_accelerator(True) or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {options.device} cannot be used: {error}") from error
    name = made_with(options) if options.model == "auto" else options.model
    return load_checkpoint(name, dtype=options.dtype, device_map=device, weight_bits=options.weight_bits)


def is_safetensors(header: bytes) -> bool:
    """Such a file starts with a small 64-bit length, then a JSON object. No text does."""
    return header[4:HEADER_BYTES] == b'\0\0\0\0{"'


def read_inputs(names: list[str]) -> list[str | Memory]:
    """Texts and memories, told apart by their contents. Read before the model, so that a bad file fails quickly."""
    return [_read_standard_input() if name == "-" else _read_file(name) for name in names]


def read_source(name: str, reason: str) -> str:
    """A text, for a command that cannot work from its memory for that `reason`."""
    (text,) = read_inputs([name])
    if not isinstance(text, str):
        raise ValueError(f"{name} is a saved memory. {reason}, so give that.")
    return text


def compress_inputs(
    model: PicCompressorModel, inputs: list[str | Memory], ratio: float | None, slots: int | None = None
) -> list[Memory]:
    """A saved memory stays as it is, unless a size is given."""
    is_sized = (ratio, slots) != (None, None)
    return [model.compress(item, ratio, slots) if is_sized or isinstance(item, str) else item for item in inputs]


def _read_file(name: str) -> str | Memory:
    with open(name, "rb") as file:
        if is_safetensors(file.peek()) or name.endswith(".memory"):
            return Memory.load(name)
        return noted_text(load_stream(file, shown(name), Path(name).suffix.lower()), name)


def _read_standard_input() -> str | Memory:
    stream: Any = sys.stdin.buffer
    if not is_safetensors(stream.peek()):
        return noted_text(load_stream(stream, "Standard input"), "Standard input")
    with draft_folder(Path(tempfile.gettempdir()), uuid.uuid4().hex) as folder:
        path = Path(folder, "standard-input")
        path.write_bytes(stream.read())
        return Memory.load(path)
