"""A memory as the safetensors bytes that a store keeps, in 8 or 16 bits."""

import torch
from safetensors.torch import load, save

from ..model.memory.memory import Memory


def encode(memory: Memory, bits: int) -> bytes:
    memory = memory.to("cpu")
    halves = torch.bfloat16 if memory.slots.dtype == torch.bfloat16 else torch.float16
    tensors = (memory.to(halves) if bits == 16 else memory.quantize(bits)).tensors()
    tensors["num_tokens"] = torch.tensor(memory.num_tokens)
    return save({name: tensor.contiguous() for name, tensor in tensors.items()})


def decode(data: bytes, decoder_name: str, fingerprint: str) -> Memory:
    tensors = load(data)
    return Memory.from_tensors(tensors, int(tensors["num_tokens"]), decoder_name, fingerprint).dequantize()
