"""Identifies a decoder by what it computes, whatever its name, device or dtype."""

import hashlib
import json

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..attention.transfers import fetch
from .lazy_weights import read_rows, stored_of
from .mirror import find_layers
from .snapshot import adapter_settings, plain_tensors

CHUNK_ELEMENTS = 1 << 18  # that stay in a processor's cache
ACCELERATOR_CHUNK_ELEMENTS = 1 << 25
FLOAT16_LIMIT = 2.0**15
SETTINGS = ("rope_parameters", "rms_norm_eps", "num_attention_heads", "num_key_value_heads", "hidden_act")


def _row_sums(rows: Tensor) -> Tensor:
    # Values too small for float16 to hold exactly count as zero.
    rows = torch.nn.functional.hardshrink(rows.bfloat16(), torch.finfo(torch.float16).tiny)
    return rows.view(torch.int16).sum(dim=1, dtype=torch.int32)


def _both_sums(rows: Tensor) -> Tensor:
    """(rows, 2): as they are, and by way of float16, which changes no bfloat16 that counts unless it overflows."""
    sums = _row_sums(rows)
    is_same = rows.is_cpu and rows.dtype is torch.bfloat16 and max(map(abs, rows.aminmax())) < FLOAT16_LIMIT
    return torch.stack([sums, sums if is_same else _row_sums(rows.half())], dim=1)


def _text_weights(model: PreTrainedModel, body: nn.Module) -> list[Tensor]:
    """Without a multimodal model's towers. Some kinds of quantisation keep their weights in buffers."""
    tensors = [*body.parameters(), *model.get_output_embeddings().parameters()]
    for module in body.modules():
        buffers = module.named_buffers(recurse=False)
        tensors += [buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set]
    return [
        plain for tensor in {id(x): x for x in tensors}.values() for plain in plain_tensors(tensor) if plain.numel()
    ]


def fingerprint(model: PreTrainedModel, tokenizer_identity: str) -> str:
    """Two digests of the weights rounded to bfloat16: directly, and by way of float16, which rounds twice."""
    body = model.get_submodule(find_layers(model)[0])
    fields = body.config.to_dict()
    settings = [[fields.get(name) for name in SETTINGS], adapter_settings(list(model.modules())), tokenizer_identity]
    sums = []  # of each row, rounded in both ways. They stay on their device until all are known
    for weight in _text_weights(model, body):
        matrix = weight if stored_of(weight) else weight.reshape(weight.shape[0] if weight.dim() else 1, -1)
        if not matrix.is_floating_point() and matrix.element_size() > 1:  # packed codes, which rounding would blur
            matrix = matrix.contiguous().view(torch.uint8)
        elements = CHUNK_ELEMENTS if matrix.is_cpu else ACCELERATOR_CHUNK_ELEMENTS
        count = max(1, elements // matrix.shape[1])
        # Made first: small results between the chunks would keep the allocator from using their room again.
        sums.append(torch.empty(len(matrix), 2, dtype=torch.int32, device=matrix.device))
        for target, rows in zip(sums[-1].split(count), read_rows(matrix, count), strict=True):
            target.copy_(_both_sums(rows))
    start = json.dumps(settings, sort_keys=True).encode()
    return "-".join(hashlib.sha256(start + column.tobytes()).hexdigest()[:24] for column in fetch(sums).numpy().T)
