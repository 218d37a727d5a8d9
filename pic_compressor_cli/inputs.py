"""What several commands read: a checkpoint, and a user's files."""

import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from _brillm_pic.progress import working
from pic_compressor import Memory, PicCompressorConfig, PicCompressorModel
from pic_compressor.files import Document, load_stream, noted_text, shown
from pic_compressor.formats.images import is_image_file, load_image
from pic_compressor.model.hub.saving import draft_folder
from pic_compressor.model.inputs.pixels import is_image

from .makers import SHIPPED, made_with
from .options import ModelOptions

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


def load_model(options: ModelOptions, inputs: Sequence[Any] = ()) -> PicCompressorModel:
    try:
        device = torch.empty(0, device=options.device or torch.accelerator.current_accelerator(True) or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {options.device} cannot be used: {error}") from error
    name = options.model
    if name == "auto":
        name = made_with(options, "smolvlm-256m" if any(map(is_image, inputs)) else "kv")
    with working("Loading the model"):
        return load_checkpoint(name, dtype=options.dtype, device_map=device, weight_bits=options.weight_bits)


def is_safetensors(header: bytes) -> bool:
    """Such a file starts with a small 64-bit length, then a JSON object. No text does."""
    return header[4:HEADER_BYTES] == b'\0\0\0\0{"'


def read_documents(names: list[str]) -> list[Any]:
    """Documents, images and memories, told apart by their contents. Read first, so that a bad file fails quickly."""
    return [_read_standard_input() if name == "-" else _read_file(name) for name in names]


def read_inputs(names: list[str]) -> list[Any]:
    """As `read_documents`, with each document as its text."""
    return texts_of(read_documents(names))


def texts_of(items: list[Any]) -> list[Any]:
    return [item.text if isinstance(item, Document) else item for item in items]


def read_source(name: str, reason: str) -> Any:
    """A text or image, for a command that cannot work from its memory for that `reason`."""
    (source,) = read_inputs([name])
    if isinstance(source, Memory):
        raise ValueError(f"{name} is a saved memory. {reason}, so give that.")
    return source


def compress_inputs(
    model: PicCompressorModel, inputs: list[Any], ratio: float | None, slots: int | None = None, even: bool = False
) -> list[Memory]:
    """A saved memory stays as it is, unless a size is given."""
    is_sized = (ratio, slots) != (None, None)
    sizes = [(None, len(item)) if isinstance(item, Memory) and not is_sized else (ratio, slots) for item in inputs]
    return [model.compress(item, *size, even=even) for item, size in zip(inputs, sizes, strict=True)]


def _read_stream(stream: Any, name: str, suffix: str = "") -> Any:
    if is_image_file(stream.peek(), suffix):
        return load_image(stream, name)
    document = load_stream(stream, name, suffix)
    noted_text(document, name)
    return document


def _read_file(name: str) -> Any:
    with open(name, "rb") as file:
        if is_safetensors(file.peek()) or name.endswith(".memory"):
            return Memory.load(name)
        return _read_stream(file, shown(name), Path(name).suffix.lower())


def _read_standard_input() -> Any:
    stream: Any = sys.stdin.buffer
    if not is_safetensors(stream.peek()):
        return _read_stream(stream, "Standard input")
    with draft_folder(Path(tempfile.gettempdir()), uuid.uuid4().hex) as folder:
        path = Path(folder, "standard-input")
        path.write_bytes(stream.read())
        return Memory.load(path)
