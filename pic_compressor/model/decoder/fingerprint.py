"""Identifies a decoder by what it computes, whatever its name, device or dtype."""

import hashlib
import json
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from ..attention.transfers import fetch

CHUNK_ELEMENTS = 1 << 20  # that stay in a processor's cache
ACCELERATOR_CHUNK_ELEMENTS = 1 << 25
SETTINGS = ("rope_parameters", "rms_norm_eps", "num_attention_heads", "num_key_value_heads", "hidden_act")


def adapter_settings(model: PreTrainedModel) -> list[Any]:
    return [
        [
            (name, getattr(layer, "scaling", {}).get(name))
            for name in layer.active_adapters
            if not layer.disable_adapters
        ]
        for layer in model.modules()
        if isinstance(layer, BaseTunerLayer)
    ]


def weights_state(model: PreTrainedModel) -> tuple[Any, ...]:
    """A quick, process-local value that changes when the weights move or change.

    PEFT merges through `.data`, which no version counter sees, so a few values of each tensor are read too.
    """
    parameters = list(model.parameters())
    with torch.no_grad():
        probe = fetch([p.flatten()[:4] for p in parameters]).tolist()
    versions = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in parameters]
    return probe, versions, adapter_settings(model)


def _row_sums(rows: Tensor) -> Tensor:
    # Values too small for float16 to hold exactly count as zero.
    rows = torch.nn.functional.hardshrink(rows.bfloat16(), torch.finfo(torch.float16).tiny)
    return rows.view(torch.int16).sum(dim=1, dtype=torch.int32)


def fingerprint(model: PreTrainedModel, tokenizer_identity: str) -> str:
    """Two digests of the weights rounded to bfloat16: directly, and by way of float16, which rounds twice."""
    settings = [[getattr(model.config, name, None) for name in SETTINGS], adapter_settings(model), tokenizer_identity]
    sums = []  # of each row, rounded in both ways. They stay on their device until all are known
    for parameter in model.parameters():
        matrix = parameter.detach().reshape(len(parameter), -1)
        elements = CHUNK_ELEMENTS if matrix.is_cpu else ACCELERATOR_CHUNK_ELEMENTS
        for rows in matrix.split(max(1, elements // matrix.shape[1])):
            sums.append(torch.stack([_row_sums(rows), _row_sums(rows.half())], dim=1))
    start = json.dumps(settings, sort_keys=True).encode()
    return "-".join(hashlib.sha256(start + own.tobytes()).hexdigest()[:24] for own in fetch(sums).numpy().T)


def same_decoder(first: str, second: str) -> bool:
    return not set(first.split("-")).isdisjoint(second.split("-"))
