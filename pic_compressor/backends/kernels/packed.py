"""A decoder's weights as the kernels read them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...model.attention.cache import Factors
from ...model.attention.rotation import Rotary
from ...model.decoder.backend import UnsuitedBackend
from ...model.decoder.modules import Decoder
from .byte_products import GROUP
from .layers import panel_words
from .records import Weights
from .vectors import LANES

MATRICES = ("qkv", "output", "gate", "up", "down")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}  # Phi-3's
STEP_WEIGHTS = 1 << 18  # packed at a time, so that they stay in the processor's cache


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() // 4


def allocate(words: int) -> Tensor:
    """Zeros that start on a cache line. NumPy asks the system for huge pages, which are quicker to stream."""
    buffer = torch.from_numpy(np.zeros(words + 16, np.float32))
    return buffer[-address(buffer) % 16 :][:words]


class PackedWeights:
    """Holds the arrays to which `record` and `head` point. Rows of the head past the vocabulary are zero."""

    def __init__(self, decoder: Decoder, bits: int) -> None:
        layers, attention = decoder.layers, decoder.architecture.cached
        head, gain = decoder.model.get_output_embeddings().weight, decoder.body.rotary_emb.attention_scaling
        first, self.bits, self.vocabulary = attention[0], bits, len(head)
        matrices = list(map(_matrices, layers))
        numbers = [_numbers(layer, x.rotary, gain) for layer, x in zip(layers, attention, strict=True)]
        *starts, step = accumulate((self._words(parts) for parts in matrices[0].values()), initial=0)
        self.panels = allocate(len(layers) * step + self._words([head]))
        at = 0
        for weight in (*(part for layer in matrices for parts in layer.values() for part in parts), head):
            self._pack(weight, self.panels[at : (at := at + self._words([weight]))])
        self.head, self.head_panels = address(self.panels) + len(layers) * step, -(-self.vocabulary // LANES)
        self.numbers = torch.stack([torch.cat(list(vectors.values())) for vectors in numbers])
        offsets = accumulate(map(len, numbers[0].values()), initial=address(self.numbers))
        hidden, attended = matrices[0]["output"][0].shape
        self.record = Weights(
            hidden=hidden,
            inner=len(matrices[0]["gate"][0]),
            heads=attended // first.head_size,
            kv_heads=first.kv_heads,
            size=first.head_size,
            bits=bits,
            epsilon=decoder.config.rms_norm_eps,
            scale=first.scale,
            has_head_norms=hasattr(layers[0].self_attn, "q_norm"),
            panels_step=step,
            numbers_step=self.numbers.shape[1],
            **{name: address(self.panels) + start for name, start in zip(MATRICES, starts, strict=True)},
            **dict(zip(numbers[0], offsets, strict=False)),
        )

    def _words(self, weights: Sequence[Tensor]) -> int:
        return sum(-(-len(weight) // LANES) * panel_words(weight.shape[1], self.bits) for weight in weights)

    @torch.no_grad()
    def _pack(self, weight: Tensor, words: Tensor) -> None:
        inner = weight.shape[1]
        count, panels = max(STEP_WEIGHTS // (LANES * inner), 1), words.view(-(-len(weight) // LANES), -1)
        for rows, target in zip(weight.split(count * LANES), panels.split(count), strict=True):
            if len(rows) % LANES:
                rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % LANES))
            if self.bits == 16:
                if not torch.equal(halves := rows.bfloat16(), rows):
                    raise UnsuitedBackend("these weights would change if they were held in 16 bits")
                target.view(torch.bfloat16).view(-1, inner, LANES).copy_(halves.view(-1, LANES, inner).mT)
                continue
            groups = rows.view(len(target), LANES, -1, GROUP)
            scales = (groups.abs().amax(dim=-1, keepdim=True) / 127).bfloat16().clamp(min=torch.finfo().tiny)
            quads = (groups / scales).round_().clamp_(-127, 127).add_(128).to(torch.uint8).view(torch.int32)
            target = target.view(len(target), inner // GROUP, -1)
            target[..., : LANES // 2].view(torch.bfloat16).copy_(scales[..., 0].mT)
            target[..., LANES // 2 :].view(torch.int32).unflatten(-1, (-1, LANES)).copy_(quads.permute(0, 2, 3, 1))


class PackedFactors:
    """An adapter's matrices for each of a layer's four products: the down ones stacked, and the up ones in panels."""

    @torch.no_grad()
    def __init__(self, adapter: Factors) -> None:
        self.rank = len(next(iter(adapter.values()))[0])
        self.matrices: list[Tensor] = []
        for factors in _by_layer(adapter):
            for product in ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"):
                terms = FUSED.get(product, (product,))
                if product in factors:  # the terms of a fused projection share its down matrix
                    downs, ups = [factors[product][0]] * len(terms), [factors[product][1]]
                else:
                    downs, ups = ([factors[term][side] for term in terms] for side in (0, 1))
                panels = torch.cat(ups).float().view(-1, LANES, self.rank).mT
                self.matrices += torch.cat(downs).float(), panels.contiguous()
        self.addresses = np.array(list(map(address, self.matrices)), np.int64)


def _by_layer(adapter: Factors) -> list[Factors]:
    """Each layer's factors, by the last part of their paths."""
    layers: dict[str, dict[str, tuple[Tensor, Tensor]]] = {}
    for path, pair in adapter.items():
        layer, _, name = path.rsplit(".", 2)
        layers.setdefault(layer, {})[name] = pair
    return list(layers.values())


def _projections(parent: nn.Module, fused: str) -> list[Any]:
    return [getattr(parent, name) for name in ((fused,) if hasattr(parent, fused) else FUSED[fused])]


def _matrices(layer: Any) -> dict[str, list[Tensor]]:
    """Each as the matrices whose rows it joins."""
    mlp = [projection.weight for projection in _projections(layer.mlp, "gate_up_proj")]
    gate, up = mlp if len(mlp) == 2 else mlp[0].chunk(2)
    qkv = [projection.weight for projection in _projections(layer.self_attn, "qkv_proj")]
    output, down = layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight
    return dict(zip(MATRICES, (qkv, [output], [gate], [up], [down]), strict=True))


def _numbers(layer: Any, rotary: Rotary, gain: float) -> dict[str, Tensor]:
    """A layer without positions turns by nothing."""
    attention, has_positions = layer.self_attn, len(rotary.frequencies) > 0
    ones, has_norms = torch.ones(attention.head_dim, dtype=torch.float32), hasattr(attention, "q_norm")
    biases = [0 * x.weight[:, 0] if x.bias is None else x.bias for x in _projections(attention, "qkv_proj")]
    return {
        "input_norm": layer.input_layernorm.weight,
        "mlp_norm": layer.post_attention_layernorm.weight,
        "query_norm": attention.q_norm.weight if has_norms else ones,
        "key_norm": attention.k_norm.weight if has_norms else ones,
        "qkv_bias": torch.cat(biases),
        "frequencies": torch.cat([-rotary.frequencies, rotary.frequencies]) if has_positions else 0 * ones,
        "gain": ones * (gain if has_positions else 1),
    }
