"""Decides which decoders the kernels can run. It needs no Numba until one is found."""

import os
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..model.decoder.layers import Projection, RmsNorm, Stack

MULTIPLE = 64

_compiled: WeakKeyDictionary[Any, tuple[object, dict[int, Any]]] = WeakKeyDictionary()


def compile_stack(model: Any, state: object, stack: Stack, weight_bits: int | None) -> Any:
    """A `CompiledStack` for the decoder's weights in that `state`, or None. All readers of a decoder share it."""
    if (held := _compiled.get(model)) is None or (held[0] is not state and held[0] != state):
        held = _compiled[model] = state, {}
    elif held[0] is not state:  # comparing them takes a while, and this is asked at every step
        held = _compiled[model] = state, held[1]
    bits, known = weight_bits or 16, held[1]
    if bits not in known:
        if (obstacle := _obstacle(model, stack)) and weight_bits:
            raise ValueError(f"weight_bits={weight_bits} needs PIC's CPU kernels, and {obstacle}.")
        known[bits] = None if obstacle else _compile(stack, bits)
    return known[bits]


def _compile(stack: Stack, bits: int) -> Any:
    from .compiled import CompiledStack
    from .packed import InexactWeights

    try:
        with torch.inference_mode(False):
            return CompiledStack(stack, bits)
    except InexactWeights:
        return None


def _obstacle(model: Any, stack: Stack) -> str | None:
    if os.environ.get("PIC_KERNELS") == "0":
        return "PIC_KERNELS=0 turns them off"
    if not find_spec("numba"):
        return "they need the fast extra: pip install 'brillm-pic[fast]'"
    if not all(own.is_cpu and own.dtype is torch.float32 for own in model.parameters()):
        return "they take a decoder in float32 on the CPU"
    probe = torch.linspace(-3, 3, 7)
    for layer in stack.layers:
        projections: dict[str, Any] = {**layer.projections, "head": stack.head}
        norms = [layer.input_norm, layer.mlp_norm, *(layer.head_norms or ())]
        is_plain = not (layer.window or layer.cap or layer.output_norms) and all(type(n) is RmsNorm for n in norms)
        is_plain &= 2 * len(layer.frequencies) in (0, layer.head_size)
        if not (is_plain and layer.activation(probe).equal(torch.nn.functional.silu(probe))):
            return f"they do not run this {model.config.model_type} model's layers"
        if not all(type(own) is Projection for own in projections.values()):
            return "they run no adapters that are not merged"
        if any(own.bias is not None for name, own in projections.items() if name[0] not in "qkv"):
            return "they take biases only on queries, keys and values"
        if any(size % MULTIPLE for size in (layer.head_size, *projections["down_proj"].weight.shape)):
            return f"they need the sizes of the model, its heads and its MLP to be multiples of {MULTIPLE}"
    return None
