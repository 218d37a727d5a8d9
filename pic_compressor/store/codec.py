"""A memory as the safetensors bytes that a store keeps, in 8 or 16 bits."""

from dataclasses import replace

import torch
from safetensors.torch import load, save
from torch import Tensor

from ..model.memory import Memory

LEVELS = 127


def encode(memory: Memory, bits: int) -> bytes:
    """In 8 bits, each vector has a scale of its own, and a kv head's vectors are first centred on their mean.

    Keys share large offsets, such as Qwen2's biases, which would otherwise take up most of the levels.
    """
    memory = memory.to("cpu")
    tensors, slots = memory.tensors(), memory.slots.float()
    if bits == 16:
        tensors["slots"] = slots.to(torch.bfloat16 if memory.slots.dtype == torch.bfloat16 else torch.float16)
    else:
        if memory.carrier == "kv":
            owners = memory.full_routes().owners.flatten().long()
            cells = slots.movedim(1, 3).flatten(0, 2)
            sums = cells.new_zeros(slots.shape[0] * slots.shape[2], *cells.shape[1:]).index_add_(0, owners, cells)
            tensors["means"] = (sums / torch.bincount(owners, minlength=len(sums)).clamp(min=1)[:, None, None]).half()
            slots = slots - _means(memory, tensors["means"])
        tensors["peaks"] = slots.abs().amax(dim=-1, keepdim=True).half().clamp(min=torch.finfo(torch.half).tiny)
        tensors["slots"] = (slots / tensors["peaks"] * LEVELS).round().clamp(-LEVELS, LEVELS).to(torch.int8)
    tensors["num_tokens"] = torch.tensor(memory.num_tokens)
    return save({name: tensor.contiguous() for name, tensor in tensors.items()})


def decode(data: bytes, decoder_name: str, fingerprint: str) -> Memory:
    tensors = load(data)
    memory = Memory.from_tensors(tensors, int(tensors["num_tokens"]), decoder_name, fingerprint)
    if "peaks" not in tensors:
        return memory
    slots = memory.slots * (tensors["peaks"].float() / LEVELS)
    return replace(memory, slots=slots.add_(_means(memory, tensors["means"])) if "means" in tensors else slots)


def _means(memory: Memory, means: Tensor) -> Tensor:
    """Each cell's own row of `means` (heads of all layers, 2, head size), laid out as the slots are."""
    return means.float()[memory.full_routes().owners.long()].movedim(3, 1)
