"""A decoder's weights as the kernels read them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.decoder.layers import FUSED, Factors, Layer, Stack, by_layer
from .byte_products import GROUP
from .layers import panel_words
from .records import Weights
from .vectors import LANES

MATRICES = ("qkv", "output", "gate", "up", "down")
STEP_WEIGHTS = 1 << 18  # packed at a time, so that they stay in the processor's cache


class InexactWeights(ValueError):
    """They would change if they were held in 16 bits."""


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() // 4


def allocate(words: int) -> Tensor:
    """Zeros that start on a cache line. NumPy asks the system for huge pages, which are quicker to stream."""
    buffer = torch.from_numpy(np.zeros(words + 16, np.float32))
    return buffer[-address(buffer) % 16 :][:words]


class PackedWeights:
    """Holds the arrays to which `record` and `head` point. Rows of the head past the vocabulary are zero."""

    def __init__(self, stack: Stack, bits: int) -> None:
        layers: list[Any] = stack.layers
        head: Any = stack.head
        first, self.bits, self.vocabulary = layers[0], bits, len(head.weight)
        matrices, numbers = list(map(_matrices, layers)), list(map(_numbers, layers))
        *starts, step = accumulate((self._words(own) for own in matrices[0].values()), initial=0)
        self.panels = allocate(len(layers) * step + self._words([head.weight]))
        at = 0
        for own in (*(matrix for layer in matrices for matrix in layer.values()), [head.weight]):
            for weight in own:
                self._pack(weight, self.panels[at : (at := at + self._words([weight]))])
        self.head, self.head_panels = address(self.panels) + len(layers) * step, -(-self.vocabulary // LANES)
        self.numbers = torch.stack([torch.cat(list(own.values())) for own in numbers])
        offsets = accumulate(map(len, numbers[0].values()), initial=address(self.numbers))
        hidden, attended = matrices[0]["output"][0].shape
        self.record = Weights(
            hidden=hidden,
            inner=len(matrices[0]["gate"][0]),
            heads=attended // first.head_size,
            kv_heads=first.kv_heads,
            size=first.head_size,
            bits=bits,
            epsilon=first.input_norm.epsilon,
            scale=first.scale,
            has_head_norms=bool(first.head_norms),
            panels_step=step,
            numbers_step=self.numbers.shape[1],
            **{name: address(self.panels) + start for name, start in zip(MATRICES, starts, strict=True)},
            **dict(zip(numbers[0], offsets, strict=False)),
        )

    def _words(self, weights: Sequence[Tensor]) -> int:
        return sum(-(-len(own) // LANES) * panel_words(own.shape[1], self.bits) for own in weights)

    @torch.no_grad()
    def _pack(self, weight: Tensor, words: Tensor) -> None:
        inner = weight.shape[1]
        count, panels = max(STEP_WEIGHTS // (LANES * inner), 1), words.view(-(-len(weight) // LANES), -1)
        for rows, target in zip(weight.split(count * LANES), panels.split(count), strict=True):
            if len(rows) % LANES:
                rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % LANES))
            if self.bits == 16:
                if not torch.equal(halves := rows.bfloat16(), rows):
                    raise InexactWeights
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
        self.rank, self.matrices = len(next(iter(adapter.values()))[0]), []
        for factors in by_layer(adapter):
            for product in ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"):
                terms = FUSED.get(product, (product,))
                if product in factors:  # the terms of a fused projection share its down matrix
                    downs, ups = [factors[product][0]] * len(terms), [factors[product][1]]
                else:
                    downs, ups = ([factors[term][side] for term in terms] for side in (0, 1))
                panels = torch.cat(ups).float().view(-1, LANES, self.rank).mT
                self.matrices += torch.cat(downs).float(), panels.contiguous()
        self.addresses = np.array(list(map(address, self.matrices)), np.int64)


def _projections(layer: Layer, fused: str) -> list[Any]:
    return [layer.projections[name] for name in ((fused,) if fused in layer.projections else FUSED[fused])]


def _matrices(layer: Any) -> dict[str, list[Tensor]]:
    """Each as the matrices whose rows it joins."""
    mlp = [own.weight for own in _projections(layer, "gate_up_proj")]
    gate, up = mlp if len(mlp) == 2 else mlp[0].chunk(2)
    output, down = (layer.projections[name].weight for name in ("o_proj", "down_proj"))
    qkv = [own.weight for own in _projections(layer, "qkv_proj")]
    return dict(zip(MATRICES, (qkv, [output], [gate], [up], [down]), strict=True))


def _numbers(layer: Any) -> dict[str, Tensor]:
    """A layer without positions turns by nothing."""
    ones, has_positions = torch.ones(layer.head_size, dtype=torch.float32), len(layer.frequencies) > 0
    query_norm, key_norm = [own.weight for own in layer.head_norms] if layer.head_norms else [ones, ones]
    biases = [0 * own.weight[:, 0] if own.bias is None else own.bias for own in _projections(layer, "qkv_proj")]
    return {
        "input_norm": layer.input_norm.weight,
        "mlp_norm": layer.mlp_norm.weight,
        "query_norm": query_norm,
        "key_norm": key_norm,
        "qkv_bias": torch.cat(biases),
        "frequencies": torch.cat([-layer.frequencies, layer.frequencies]) if has_positions else 0 * ones,
        "gain": ones * (layer.rotary_gain if has_positions else 1),
    }
