"""Second module trees over a base model's weights, which run PIC's attention and leave the base itself alone."""

import copy

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .attention import ATTENTION_NAME, keep_input
from .few_tokens import split

ARCHITECTURES = ("llama", "qwen2", "qwen3")
FIXED_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


def check_architecture(config: PreTrainedConfig, name: str) -> None:
    """Refuse, by name, a model on which PIC would compute something else than it promises."""
    if config.model_type not in ARCHITECTURES:
        raise ValueError(f"{name} is a {config.model_type} model. PIC supports {', '.join(ARCHITECTURES)}.")
    if quantization := getattr(config, "quantization_config", None):
        method = (quantization if isinstance(quantization, dict) else quantization.to_dict()).get("quant_method")
        raise ValueError(
            f"{name} is quantised ({getattr(method, 'value', method)}), which PIC does not support. "
            "Use its float32, bfloat16 or float16 weights."
        )
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise ValueError(f"{name} uses sliding-window attention, which PIC does not support.")
    if (rotary := config.rope_parameters["rope_type"]) not in FIXED_ROTARY_TYPES:
        raise ValueError(f"{name} uses {rotary} rotary scaling, under which a stored key cannot change position.")


def check_placement(model: PreTrainedModel, name: str) -> None:
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1 or "meta" in devices:
        raise ValueError(
            f"{name} is offloaded or spread over several devices ({', '.join(sorted(devices))}). PIC shares its "
            "weights between compressor and decoder, and needs them on one device."
        )


def share_layers(model: PreTrainedModel, count: int | None = None) -> PreTrainedModel:
    """The first `count` layers of a causal language model, as new modules over the same parameters."""
    tree = copy.deepcopy(model.base_model, {id(parameter): parameter for parameter in model.parameters()})
    tree.embed_tokens = None
    tree.layers = tree.layers[:count]
    tree.config._attn_implementation = ATTENTION_NAME
    for module in tree.modules():
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
        split(module)
    for layer in tree.layers:
        layer.self_attn.register_forward_pre_hook(keep_input, with_kwargs=True)
    return tree


def hide_weights(tree: nn.Module) -> None:
    """Keep the norms' shared weights in use, but out of `parameters()` and `state_dict()`."""
    for module in tree.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.__dict__["weight"] = module._parameters.pop("weight")
