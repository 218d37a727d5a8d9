"""Decides which decoders the CPU kernels can run. It needs no Numba until one is found."""

import os
from importlib.util import find_spec
from weakref import WeakValueDictionary

import torch
from torch.nn import functional as F
from transformers import PreTrainedConfig

from ..model.decoder.backend import Backend, UnsuitedBackend
from ..model.decoder.mirror import projections
from ..model.decoder.modules import Decoder
from .plain_decoders import FAMILIES, check_plain

MULTIPLE = 64

_in_use: WeakValueDictionary = WeakValueDictionary()  # so that all readers of a model share one copy of its weights


def cpu_kernels(decoder: Decoder, weight_bits: int | None) -> Backend:
    _check(decoder)
    from .kernels.compiled import CompiledDecoder

    key = id(decoder.model), weight_bits
    if (kernels := _in_use.get(key)) is None or not all(kernels.snapshot.compare()):
        kernels = _in_use[key] = CompiledDecoder(decoder, weight_bits)
    return kernels


def is_likely_suited(config: PreTrainedConfig) -> bool:
    """As far as a config tells, before any weights are loaded."""
    if _obstacle() or config.model_type not in FAMILIES:
        return False
    if 0 < (getattr(config, "sliding_window", None) or 0) < config.max_position_embeddings:
        return False
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return not any(size % MULTIPLE for size in (config.hidden_size, config.intermediate_size, head_size))


def _obstacle() -> str | None:
    if os.environ.get("PIC_KERNELS") == "0":
        return "PIC_KERNELS=0 turns them off"
    return None if find_spec("numba") else "they need the fast extra: pip install 'brillm-pic[fast]'"


def _check(decoder: Decoder) -> None:
    if obstacle := _obstacle():
        raise UnsuitedBackend(obstacle)
    check_plain(decoder)
    if not all(weight.is_cpu and weight.dtype is torch.float32 for weight in decoder.model.parameters()):
        raise UnsuitedBackend("they take a decoder in float32 on the CPU")
    numbers = torch.linspace(-3, 3, 7)
    for layer, attention in zip(decoder.layers, decoder.architecture.attention.values(), strict=True):
        activation = getattr(layer.mlp, "act_fn", None) or layer.mlp.activation_fn
        turns_whole_heads = 2 * len(attention.rotary.frequencies) in (0, attention.head_size)
        if not (turns_whole_heads and decoder.architecture.is_movable and activation(numbers).equal(F.silu(numbers))):
            raise UnsuitedBackend("they take SiLU, and rotary embeddings over whole heads")
        if any(size % MULTIPLE for size in (attention.head_size, *layer.mlp.down_proj.weight.shape)):
            raise UnsuitedBackend(
                f"they need the sizes of the model, its heads and its MLP to be multiples of {MULTIPLE}"
            )
    for path, module in projections(decoder.model):
        if module.bias is not None and path.rpartition(".")[2] not in ("q_proj", "k_proj", "v_proj", "qkv_proj"):
            raise UnsuitedBackend("they take biases only on queries, keys and values")
