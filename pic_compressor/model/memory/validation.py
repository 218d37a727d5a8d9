"""Checks a stored memory before anything computes with it. A checksum shows only that its tensors arrived whole."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int16, torch.int32, torch.int64)
LARGEST = 1e12  # so that squares and products still fit float32
MAX_TOKENS = 10**8
STATE_PREFIX = "state."


class InvalidMemory(ValueError):
    """The tensors are not those of any memory."""


def check_tensors(tensors: Mapping[str, Tensor], num_tokens: int) -> None:
    """Raise `InvalidMemory` unless the tensors agree with each other in shape, dtype and range."""
    is_quantised = "peaks" in tensors
    slots = _check(tensors, "slots", None, (torch.int8,) if is_quantised else FLOATS)
    is_kv = slots.dim() == 5 and slots.shape[1] == 2
    if not (is_kv or slots.dim() == 2):
        raise InvalidMemory(f"its slots have the shape {tuple(slots.shape)}, which is that of neither carrier")
    count = slots.shape[-2]
    if not count <= num_tokens <= MAX_TOKENS:
        raise InvalidMemory(f"its {count:,} slots cannot stand for {num_tokens:,} tokens")
    _check(tensors, "salience", (count,))
    _check(tensors, "spans", (count, 2), INTEGERS, 0)
    if is_quantised:
        _check_levels(tensors, is_kv)
    if any(name in tensors for name in ("owners", "places", "scores")):
        if not is_kv:
            raise InvalidMemory("it has routes, and no keys or values")
        layers, _, heads = slots.shape[:3]
        _check(tensors, "owners", (layers, heads, count), INTEGERS, 0, layers * heads - 1)
        _check(tensors, "places", (layers, heads, count), FLOATS, -1, count)
        _check(tensors, "scores", (layers, heads, count))
    if "recent" in tensors or "window" in tensors:
        window, recent = _check(tensors, "window", (), INTEGERS, 1), _check(tensors, "recent", None)
        if recent.dim() != 5 or recent.shape[1] != 2 or recent.shape[3] > window:
            raise InvalidMemory(f"its recent tokens have the shape {tuple(recent.shape)}, for a window of {window}")
    if "position" in tensors:
        _check(tensors, "position", (), INTEGERS, 0)
    for name in tensors:
        if name.startswith(STATE_PREFIX):
            _check(tensors, name, None)


def _check_levels(tensors: Mapping[str, Tensor], is_kv: bool) -> None:
    bits = int(_check(tensors, "bits", (), INTEGERS)) if "bits" in tensors else 8
    if bits not in (4, 8):
        raise InvalidMemory(f"it is quantised to {bits} bits")
    *vectors, width = tensors["slots"].shape
    _check(tensors, "peaks", (*vectors, 1), (torch.float16,), 0)
    size = width * 8 // bits
    frame = (vectors[0] * vectors[2], 2, size) if is_kv else (size,)
    if is_kv or "means" in tensors or "spreads" in tensors:
        _check(tensors, "means", frame, (torch.float16,))
    if "spreads" in tensors or ("means" in tensors and (bits == 4 or not is_kv)):
        _check(tensors, "spreads", frame, (torch.float16,), 0)


def _check(
    tensors: Mapping[str, Tensor],
    name: str,
    shape: Sequence[int] | None,
    dtypes: Collection[torch.dtype] = FLOATS,
    least: float = -LARGEST,
    most: float = LARGEST,
) -> Tensor:
    """The tensor of that name. With no `shape`, any will do that is not empty."""
    if (tensor := tensors.get(name)) is None:
        raise InvalidMemory(f"it has no {name}")
    if tensor.dtype not in dtypes:
        raise InvalidMemory(f"its {name} are {tensor.dtype}")
    if not tensor.numel() or (shape is not None and tensor.shape != tuple(shape)):
        raise InvalidMemory(f"its {name} have the shape {tuple(tensor.shape)}" + (f", not {shape}" if shape else ""))
    low, high = (number.item() for number in tensor.aminmax())
    if not least <= low <= high <= most:  # NaN fails too
        raise InvalidMemory(f"its {name} run from {low:g} to {high:g}, outside {least:g} to {most:g}")
    return tensor
