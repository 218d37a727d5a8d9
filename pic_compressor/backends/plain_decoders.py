"""Recognises the decoders whose layers are Llama's, give or take a bias or a norm. Backends run no others."""

from torch import nn

from ..model.decoder.backend import UnsuitedBackend
from ..model.decoder.mirror import projections
from ..model.decoder.modules import Decoder

FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
LIBRARIES = ("torch.", "transformers.")


def check_plain(decoder: Decoder) -> None:
    """Raise `UnsuitedBackend` unless the modules are transformers' own, and nobody would miss their being called."""
    model, layers = decoder.model, decoder.architecture.attention.values()
    if model.config.model_type not in FAMILIES or any(layer.window for layer in layers):
        raise UnsuitedBackend(f"they do not run this {model.config.model_type} model's layers")
    if any(type(module) is not nn.Linear for _, module in projections(model)):
        raise UnsuitedBackend("they run no quantised weights, and no adapters that are not merged")
    for module in model.modules():
        if not type(module).__module__.startswith(LIBRARIES) or _is_patched(module):
            raise UnsuitedBackend(f"they would pass over the decoder's own code for {type(module).__name__}")
    if decoder.has_hooks:
        raise UnsuitedBackend("they would pass over the decoder's hooks")


def _is_patched(module: nn.Module) -> bool:
    """Accelerate's `forward` only moves the inputs to the module's device."""
    forward = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward
