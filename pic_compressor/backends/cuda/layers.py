"""A Llama-like layer as two compiled functions, with any attention between them. They take gradients too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...model.attention.cache import Factors
from ...model.attention.rotation import Rotation
from ...model.decoder.cached_attention import Attention
from ...model.decoder.modules import Decoder
from .compiling import compiled

Watcher = Callable[[int, Tensor, Tensor, Tensor], None]  # a layer's number, its input, that input normed, its queries


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    factors: tuple[Tensor, Tensor] | None  # of the answer adapter


class Norm(NamedTuple):
    weight: Tensor
    epsilon: Tensor  # (1,). The compiler would pass a number as a tensor on the host


class Layer(NamedTuple):
    """The decoder's own tensors, not copies. So `qkv` and `gate_up` are one projection only where it has fused them."""

    input_norm: Norm
    qkv: list[Projection]
    head_norms: list[Norm]  # of queries and keys, if it has them
    output: Projection
    mlp_norm: Norm
    gate_up: list[Projection]
    down: Projection


def _project(inputs: Tensor, projection: Projection) -> Tensor:
    outputs = F.linear(inputs, projection.weight, projection.bias)
    if projection.factors is None:
        return outputs
    down, up = projection.factors
    return outputs + F.linear(F.linear(inputs.to(down.dtype), down), up).to(outputs.dtype)


def _normed(states: Tensor, norm: Norm) -> Tensor:
    wide = states.float()
    return norm.weight * (wide * (wide.square().mean(dim=-1, keepdim=True) + norm.epsilon).rsqrt()).to(states.dtype)


@compiled
def before_attention(hidden: Tensor, layer: Layer, rotation: Rotation, head_size: int) -> tuple[Tensor, ...]:
    """The normed input, and the queries, keys and values as (tokens, heads, head size)."""
    inputs = _normed(hidden, layer.input_norm)
    states = [_project(inputs, projection).unflatten(1, (-1, head_size)) for projection in layer.qkv]
    if len(states) == 1:
        heads = layer.output.weight.shape[1] // head_size
        states = [states[0][:, :heads], *states[0][:, heads:].chunk(2, dim=1)]
    queries, keys, values = states
    if layer.head_norms:
        queries, keys = _normed(queries, layer.head_norms[0]), _normed(keys, layer.head_norms[1])
    return inputs, *(x.to(values.dtype).contiguous() for x in (rotation(queries), rotation(keys), values))


@compiled
def after_attention(hidden: Tensor, attended: Tensor, layer: Layer, activation: Callable[[Tensor], Tensor]) -> Tensor:
    hidden = hidden + _project(attended.flatten(1), layer.output)
    inputs = _normed(hidden, layer.mlp_norm)
    states = [_project(inputs, projection) for projection in layer.gate_up]
    gate, up = states if len(states) == 2 else states[0].chunk(2, dim=1)
    return hidden + _project(activation(gate) * up, layer.down)


class Layers:
    """Those of a decoder that `check_plain` admits, under an adapter or none."""

    def __init__(self, decoder: Decoder, adapter: Factors | None = None) -> None:
        self.decoder, self.adapter = decoder, adapter or {}
        self.epsilon = torch.full((1,), decoder.config.rms_norm_eps, dtype=torch.float32, device=decoder.device)
        self.layers = [self._layer(f"{decoder.layers_path}.{at}", layer) for at, layer in enumerate(decoder.layers)]
        mlp = decoder.layers[0].mlp
        self.activation = getattr(mlp, "act_fn", None) or mlp.activation_fn

    def _layer(self, path: str, layer: Any) -> Layer:
        def projections(parent: str, *names: str) -> list[Projection]:
            modules = dict(getattr(layer, parent).named_children())
            found = ((modules[name], self.adapter.get(f"{path}.{parent}.{name}")) for name in names if name in modules)
            return [Projection(module.weight, module.bias, factors) for module, factors in found]

        attention = layer.self_attn
        head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        return Layer(
            input_norm=Norm(layer.input_layernorm.weight, self.epsilon),
            qkv=projections("self_attn", "q_proj", "k_proj", "v_proj", "qkv_proj"),
            head_norms=[Norm(norm.weight, self.epsilon) for norm in head_norms],
            output=projections("self_attn", "o_proj")[0],
            mlp_norm=Norm(layer.post_attention_layernorm.weight, self.epsilon),
            gate_up=projections("mlp", "gate_proj", "up_proj", "gate_up_proj"),
            down=projections("mlp", "down_proj")[0],
        )

    def run(
        self,
        embeddings: Tensor,
        attention: Attention,
        depth: int | None = None,
        needs_states: bool = True,
        watch: Watcher | None = None,
    ) -> Tensor:
        """(tokens, hidden) after `depth` layers. Without `needs_states`, the last of them only fills the cache."""
        hidden, layers = embeddings.to(self.decoder.dtype), self.decoder.architecture.cached[:depth]
        gain, rotations = self.decoder.body.rotary_emb.attention_scaling, {}
        for rotary in {layer.rotary for layer in layers}:
            rotation = rotary.by(attention.position_ids[:, None])
            rotations[rotary] = replace(rotation, cos=gain * rotation.cos, sin=gain * rotation.sin)
        for layer, weights in zip(layers, self.layers, strict=False):
            inputs, queries, keys, values = before_attention(hidden, weights, rotations[layer.rotary], layer.head_size)
            if watch:
                watch(layer.index, hidden, inputs, queries)
            attention.store(layer, keys, values)
            if needs_states or layer is not layers[-1]:
                hidden = after_attention(hidden, attention.read(layer, queries), weights, self.activation)
        return hidden

    def normed(self, hidden: Tensor) -> Tensor:
        return _normed(hidden, Norm(self.decoder.body.norm.weight, self.epsilon))
