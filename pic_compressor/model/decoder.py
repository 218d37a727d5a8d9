"""A frozen decoder's layers as plain steps over its own modules. Only this file knows architectures."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from .products import project
from .rotation import Rotation

Step = Callable[[Tensor], Tensor]

ARCHITECTURES = ("llama", "qwen2", "qwen3")
FIXED_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")
PROJECTIONS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}


@dataclass(frozen=True)
class Layer:
    """All of a decoder layer but its attention. Tokens lie end to end, (tokens, hidden), so none is padding."""

    input_norm: Step
    mlp_norm: Step
    query_norm: Step | None
    key_norm: Step | None
    activation: Step
    projections: Mapping[str, Step]
    head_size: int
    scale: float  # of attention logits
    frequencies: Tensor  # of the rotary embedding, in float32
    rotary_gain: float

    def begin(self, hidden: Tensor, turn: Rotation) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The normalised input, and the queries, keys and values, each (tokens, heads, head size)."""
        inputs = self.input_norm(hidden)
        query, key, value = (
            self.projections[name](inputs).unflatten(1, (-1, self.head_size)) for name in ("q_proj", "k_proj", "v_proj")
        )
        if self.query_norm and self.key_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        return inputs, turn(query).to(value.dtype), turn(key).to(value.dtype), value

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The layer's output, from its input and from what the heads have read, (tokens, heads × head size)."""
        hidden = hidden + self.projections["o_proj"](attended)
        inputs = self.mlp_norm(hidden)
        gated = self.activation(self.projections["gate_proj"](inputs)) * self.projections["up_proj"](inputs)
        return hidden + self.projections["down_proj"](gated)


@dataclass(frozen=True)
class Stack:
    """Everything between a decoder's embeddings and its logits."""

    layers: list[Layer]
    norm: Step
    head: Step

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Stack":
        body = model.base_model
        frequencies = body.rotary_emb.inv_freq.float()
        layers = [_layer(module, frequencies, body.rotary_emb.attention_scaling) for module in body.layers]
        return cls(layers, _norm(body.norm), linear(model.get_output_embeddings()))


def _layer(module: Any, frequencies: Tensor, rotary_gain: float) -> Layer:
    attention = module.self_attn
    return Layer(
        input_norm=_norm(module.input_layernorm),
        mlp_norm=_norm(module.post_attention_layernorm),
        query_norm=getattr(attention, "q_norm", None),
        key_norm=getattr(attention, "k_norm", None),
        activation=module.mlp.act_fn.forward,
        projections={name: linear(own) for _, name, own in projections(module)},
        head_size=attention.head_dim,
        scale=attention.scaling,
        frequencies=frequencies,
        rotary_gain=rotary_gain,
    )


def projections(layer: nn.Module) -> Iterator[tuple[str, str, nn.Linear]]:
    """Each projection of a decoder's layer, after its parent's name and its own."""
    for parent, names in PROJECTIONS.items():
        for name in names:
            yield parent, name, getattr(getattr(layer, parent), name)


def linear(module: nn.Module) -> Step:
    """One that an adapter has replaced runs as it is."""
    return partial(project, weight=module.weight, bias=module.bias) if type(module) is nn.Linear else module


def _norm(module: Any) -> Step:
    """In 16 bits the module rounds at places of its own, and is left to do so."""
    if module.weight.dtype is not torch.float32:
        return module
    return partial(F.rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=module.variance_epsilon)


@contextmanager
def exact_frequencies(model: PreTrainedModel) -> Iterator[None]:
    """Keeps the rotary frequencies through a cast to 16 bits, which would round them."""
    rotary = model.base_model.rotary_emb
    frequencies = rotary.inv_freq
    yield
    rotary.inv_freq = frequencies.to(rotary.inv_freq.device)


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
