"""A frozen decoder's layers as plain steps over its own modules. Only this file knows architectures."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ..attention.rotation import Rotation
from .products import project

Step = Callable[[Tensor], Tensor]
Factors = Mapping[str, tuple[Tensor, Tensor]]  # LoRA's down and up matrices, by the path of the decoder's projection

ARCHITECTURES = ("gemma2", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
VISION_ARCHITECTURES = ("idefics3",)  # which the first SmolVLMs are
ROTARY_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}  # Phi-3's


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        return project(inputs, self.weight, self.bias)


@dataclass(frozen=True)
class AdaptedProjection:
    projection: Step
    down: Tensor
    up: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self.projection(inputs)
        return outputs + F.linear(F.linear(inputs.to(self.down.dtype), self.down), self.up).to(outputs.dtype)


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    epsilon: float

    def __call__(self, states: Tensor) -> Tensor:
        return F.rms_norm(states, self.weight.shape, self.weight, self.epsilon)


@dataclass(frozen=True)
class Layer:
    """All of a decoder layer but its attention. Tokens lie end to end, (tokens, hidden), so none is padding."""

    input_norm: Step
    mlp_norm: Step
    head_norms: tuple[Step, Step] | None  # of queries and of keys
    output_norms: tuple[Step, Step] | None  # of the attention and of the MLP
    activation: Step
    projections: Mapping[str, Step]
    kv_heads: int
    head_size: int
    scale: float  # of attention logits
    cap: float | None  # which they approach, by tanh
    window: int | None  # how many tokens a sliding layer sees
    frequencies: Tensor  # of the rotary embedding, in float32; none in a layer without positions
    rotary_gain: float
    device: torch.device

    def begin(self, hidden: Tensor, turn: Rotation) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The normalised input, and the queries, keys and values, each (tokens, heads, head size)."""
        inputs, own, heads = self.input_norm(hidden), self.projections, (hidden.shape[0], -1, self.head_size)
        if "qkv_proj" in own:
            fused = own["qkv_proj"](inputs).view(heads)
            query, key, value = fused.tensor_split([-2 * self.kv_heads, -self.kv_heads], dim=1)
        else:
            query, key, value = (own[name](inputs).view(heads) for name in FUSED["qkv_proj"])
        if self.head_norms:
            query, key = self.head_norms[0](query), self.head_norms[1](key)
        return inputs, turn(query).to(value.dtype), turn(key).to(value.dtype), value

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The layer's output, from its input and from what the heads have read, (tokens, heads × head size)."""
        own, norms = self.projections, self.output_norms
        change = own["o_proj"](attended)
        hidden = hidden + (norms[0](change) if norms else change)
        inputs = self.mlp_norm(hidden)
        if "gate_up_proj" in own:
            gate, up = own["gate_up_proj"](inputs).chunk(2, dim=1)
        else:
            gate, up = own["gate_proj"](inputs), own["up_proj"](inputs)
        change = own["down_proj"](self.activation(gate) * up)
        return hidden + (norms[1](change) if norms else change)


@dataclass(frozen=True, eq=False)
class Stack:
    """Everything between a decoder's embeddings and its logits. `norm` and `head` answer on their input's device."""

    layers: list[Layer]
    norm: Step
    head: Step

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Stack":
        body, windows, head = model.base_model, _windows(model.config), linear(model.get_output_embeddings())
        if all(windows):  # no prompt is let past the window, so it hides nothing
            windows = [None] * len(windows)
        move = cache(Tensor.to)  # a device's layers share their frequencies, by which a pass knows a rotation again
        layers = [_layer(module, body, window, move) for module, window in zip(body.layers, windows, strict=True)]
        cap = getattr(model.config, "final_logit_softcapping", None)
        norm, head = _norm(body.norm), partial(_capped, head, cap) if cap else head
        if (device := body.norm.weight.device) != model.device:
            norm = partial(_elsewhere, norm, device)
        if (device := next(model.get_output_embeddings().parameters()).device) != model.device:
            head = partial(_elsewhere, head, device)
        return cls(layers, norm, head)

    def adapted(self, adapter: Factors) -> "Stack":
        """The same weights, with an adapter's terms beside the projections."""
        layers = []
        for layer, factors in zip(self.layers, by_layer(adapter), strict=True):
            adapted = {name: AdaptedProjection(layer.projections[name], *pair) for name, pair in factors.items()}
            layers.append(replace(layer, projections={**layer.projections, **adapted}))
        return replace(self, layers=layers)

    @property
    def compressed(self) -> list[int]:
        """The layers whose cells a memory selects among. Sliding ones keep their window whole."""
        return [at for at, layer in enumerate(self.layers) if not layer.window]

    @property
    def sliding(self) -> list[int]:
        return [at for at, layer in enumerate(self.layers) if layer.window]


def by_layer(adapter: Factors) -> list[Factors]:
    """Each layer's factors, by the last part of their paths."""
    layers: dict[str, dict[str, tuple[Tensor, Tensor]]] = {}
    for path, pair in adapter.items():
        layer, _, name = path.rsplit(".", 2)
        layers.setdefault(layer, {})[name] = pair
    return list(layers.values())


def _layer(module: Any, body: Any, window: int | None, move: Callable[[Tensor, torch.device], Tensor]) -> Layer:
    attention, config, rotary = module.self_attn, body.config, body.rotary_emb
    kind = f"{attention.layer_type}_" if config.model_type == "gemma3_text" else ""  # each has its own frequencies
    device = module.input_layernorm.weight.device
    frequencies = move(getattr(rotary, f"{kind}original_inv_freq"), device).float()
    is_gemma = hasattr(module, "pre_feedforward_layernorm")
    return Layer(
        input_norm=_norm(module.input_layernorm),
        mlp_norm=_norm(module.pre_feedforward_layernorm if is_gemma else module.post_attention_layernorm),
        head_norms=(_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
        output_norms=(module.post_attention_layernorm, module.post_feedforward_layernorm) if is_gemma else None,
        activation=(getattr(module.mlp, "act_fn", None) or module.mlp.activation_fn).forward,
        projections={name: linear(own) for _, name, own in projections(module)},
        kv_heads=config.num_key_value_heads,
        head_size=attention.head_dim,
        scale=attention.scaling,
        cap=config.attn_logit_softcapping if config.model_type == "gemma2" else None,
        window=window,
        frequencies=frequencies if getattr(attention, "use_rope", True) else frequencies[:0],
        rotary_gain=getattr(rotary, f"{kind}attention_scaling"),
        device=device,
    )


def projections(layer: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Each projection of a decoder's layer, after its parent's name and its own."""
    for parent in ("self_attn", "mlp"):
        for name, module in layer.get_submodule(parent).named_children():
            if name.endswith("_proj"):
                yield parent, name, module


def linear(module: nn.Module) -> Step:
    """One that is quantised, or that an adapter has replaced, runs as it is."""
    return Projection(module.weight, module.bias) if type(module) is nn.Linear else module


def _norm(module: Any) -> Step:
    """Gemma's, and any in 16 bits, which rounds at places of its own, are left to their modules."""
    if module.weight.dtype is not torch.float32 or not hasattr(module, "variance_epsilon"):
        return module
    return RmsNorm(module.weight, module.variance_epsilon)


def _elsewhere(step: Step, device: torch.device, states: Tensor) -> Tensor:
    return step(states.to(device)).to(states.device)


def _capped(head: Step, cap: float, states: Tensor) -> Tensor:
    return (head(states) / cap).tanh() * cap


def _windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's sliding window, if it has one."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]


def _rotary_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    settings = config.rope_parameters
    return [settings] if "rope_type" in settings else [own for own in settings.values() if isinstance(own, dict)]


def count_positions(config: PreTrainedConfig) -> int:
    """The longest prompt, with its reply, of which the decoder sees the start, and whose keys can be stored."""
    positions, windows = config.max_position_embeddings, _windows(config)
    for rotary in _rotary_settings(config):
        if rotary["rope_type"] == "yarn":  # configs often keep the length from before the stretch
            positions = max(positions, int(rotary["original_max_position_embeddings"] * (rotary.get("factor") or 1)))
        elif rotary["rope_type"] == "longrope":  # past this length its frequencies change
            positions = rotary["original_max_position_embeddings"]
    return min(positions, windows[0] or positions) if all(windows) else positions


@contextmanager
def exact_frequencies(model: PreTrainedModel) -> Iterator[None]:
    """Keeps the rotary frequencies through a cast to 16 bits, which would round them."""
    rotary = model.base_model.rotary_emb
    buffers = dict(rotary.named_buffers(remove_duplicate=False))
    yield
    for name, frequencies in buffers.items():
        setattr(rotary, name, frequencies.to(getattr(rotary, name).device))


def check_architecture(config: PreTrainedConfig, name: str) -> None:
    """Refuse, by name, a model on which PIC would compute something else than it promises."""
    if config.model_type not in ARCHITECTURES or getattr(config, "use_bidirectional_attention", False):
        supported = f"causal {', '.join(ARCHITECTURES)}, and for images {', '.join(VISION_ARCHITECTURES)}"
        raise ValueError(f"{name} is a {config.model_type} model. PIC supports {supported}.")
    if quantization := getattr(config, "quantization_config", None):
        method = (quantization if isinstance(quantization, dict) else quantization.to_dict()).get("quant_method")
        if (method := getattr(method, "value", method)) != "bitsandbytes":
            raise ValueError(f"{name} is quantised ({method}), and of such weights PIC reads only bitsandbytes'.")
    for rotary in _rotary_settings(config):
        if (kind := rotary["rope_type"]) not in ROTARY_TYPES:
            raise ValueError(f"{name} uses {kind} rotary scaling, under which a stored key cannot change position.")


def check_placement(model: PreTrainedModel, name: str) -> None:
    """Whole layers may lie on several accelerators."""
    devices = {str(parameter.device) for parameter in model.parameters()}
    if "meta" in devices or ("cpu" in devices and len(devices) > 1):
        raise ValueError(
            f"{name} is offloaded to the CPU or to disk ({', '.join(sorted(devices))}). PIC shares its weights between "
            "compressor and decoder, and needs them all on accelerators, or all on the CPU."
        )
    for number, layer in enumerate(model.base_model.layers):
        if len({parameter.device for parameter in layer.parameters()}) > 1:
            raise ValueError(f"Layer {number} of {name} is split between devices. Give each whole layer one device.")
