"""A decoder's weights as the kernels read them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from ...model.attention.rotation import Rotary
from ...model.decoder.backend import UnsuitedBackend
from ...model.decoder.lazy_weights import read_rows
from ...model.decoder.modules import Decoder
from .forms import FORMS, GROUP, INT8, INT16, INT16_WEIGHT, SCALE_WORDS
from .products import panel_words
from .records import Weights
from .vectors import LANES

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}  # Phi-3's
STEP_WEIGHTS = 1 << 18  # packed at a time, so that they stay in the processor's cache


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() // 4


def allocate(words: int) -> Tensor:
    """Zeros that start on a cache line. NumPy asks the system for huge pages, which are quicker to stream."""
    buffer = torch.from_numpy(np.zeros(words + 16, np.float32))
    return buffer[-address(buffer) % 16 :][:words]


class PackedWeights:
    """Holds the arrays to which `record` points. Rows of the head past the vocabulary are zero."""

    def __init__(self, decoder: Decoder, form: int, may_round: bool) -> None:
        layers, attention = decoder.layers, decoder.architecture.cached
        head, gain = decoder.model.get_output_embeddings().weight, decoder.body.rotary_emb.attention_scaling
        first, self.form, self.may_round, self.vocabulary = attention[0], form, may_round, len(head)
        matrices = list(map(_matrices, layers))
        numbers = [_numbers(layer, x.rotary, gain) for layer, x in zip(layers, attention, strict=True)]
        *starts, step = accumulate(map(self._words, matrices[0].values()), initial=0)
        self.panels = allocate(len(layers) * step + self._words([head]))
        in_order = [*(part for layer in matrices for parts in layer.values() for part in parts), head]
        targets = self.panels.split([self._words([weight]) for weight in in_order])
        progress = tqdm(in_order, "Packing weights", delay=0.7, leave=False, disable=None)
        for weight, words in zip(progress, targets, strict=True):
            self._pack(weight, words)
        self.numbers = torch.stack([torch.cat(list(vectors.values())) for vectors in numbers])
        self.last_norm = decoder.body.norm.weight.clone()
        self.has_biases = any(vectors["qkv_bias"].any() for vectors in numbers)
        offsets = accumulate(map(len, numbers[0].values()), initial=address(self.numbers))
        addresses = {name: address(self.panels) + start for name, start in zip(matrices[0], starts, strict=True)}
        (hidden, attended), inner = matrices[0]["output"][0].shape, matrices[0]["down"][0].shape[1]
        self.record = Weights(
            hidden=hidden,
            inner=inner,
            heads=attended // first.head_size,
            kv_heads=first.kv_heads,
            size=first.head_size,
            form=form,
            epsilon=decoder.config.rms_norm_eps,
            scale=first.scale,
            has_head_norms=hasattr(layers[0].self_attn, "q_norm"),
            panels_step=step,
            numbers_step=self.numbers.shape[1],
            up=addresses["gate"] + inner // LANES * panel_words(form, hidden),
            last_norm=address(self.last_norm),
            head=address(targets[-1]),
            head_panels=-(-self.vocabulary // LANES),
            **addresses,
            **dict(zip(numbers[0], offsets, strict=False)),
        )

    def _words(self, weights: Sequence[Tensor]) -> int:
        return sum(-(-len(weight) // LANES) * panel_words(self.form, weight.shape[1]) for weight in weights)

    @torch.no_grad()
    def _pack(self, weight: Tensor, words: Tensor) -> None:
        count = max(STEP_WEIGHTS // (LANES * weight.shape[1]), 1)
        panels = words.view(torch.int32).view(-(-len(weight) // LANES), -1)
        for rows, target in zip(read_rows(weight, count * LANES), panels.split(count), strict=True):
            rows = F.pad(rows, (0, 0, 0, -len(rows) % LANES)) if len(rows) % LANES else rows.contiguous()
            if FORMS[self.form].is_scaled:
                self._pack_scaled(rows, target)
                continue
            halves = rows.bfloat16()
            if not (self.may_round or halves is rows or torch.equal(halves.to(rows.dtype), rows)):
                raise UnsuitedBackend("these weights would change if they were held in 16 bits")
            target.view(len(target), -1, LANES).copy_(halves.view(torch.int32).view(len(target), LANES, -1).mT)

    def _pack_scaled(self, rows: Tensor, target: Tensor) -> None:
        groups = rows.float().view(len(target), LANES, -1, GROUP)
        # Rounding a scale to bfloat16 lowers it by less than 1 in 256, which must take no weight out of range.
        highest = INT16_WEIGHT - 8 if self.form == INT16 else 126.9
        scales = (groups.abs().amax(dim=-1, keepdim=True) / highest).bfloat16().clamp(min=torch.finfo().tiny)
        scaled = groups / scales.float()
        if self.form == INT16:
            codes = scaled.round_().to(torch.int16).view(torch.int32)
        else:  # by way of int32, which is the quicker
            codes = scaled.add_(128.5).to(torch.int32).to(torch.uint8).view(torch.int32)
        if self.form == INT8:  # its words split into bytes 0 and 2, then 1 and 3, so the middle two change places
            differing = (codes >> 8).bitwise_xor_(codes).bitwise_and_(0xFF00)
            codes.bitwise_xor_(differing.mul_(0x101))
        target = target.view(len(target), groups.shape[2], -1)
        target[..., :SCALE_WORDS].view(torch.bfloat16).copy_(scales[..., 0].mT)
        target[..., SCALE_WORDS:].unflatten(-1, (-1, LANES)).copy_(codes.permute(0, 2, 3, 1))


def _projections(parent: nn.Module, fused: str) -> list[Any]:
    return [getattr(parent, name) for name in ((fused,) if hasattr(parent, fused) else FUSED[fused])]


def _matrices(layer: Any) -> dict[str, list[Tensor]]:
    """Each as the matrices whose rows it joins. The MLP's up projection follows its gate."""
    return {
        "qkv": [projection.weight for projection in _projections(layer.self_attn, "qkv_proj")],
        "output": [layer.self_attn.o_proj.weight],
        "gate": [projection.weight for projection in _projections(layer.mlp, "gate_up_proj")],
        "down": [layer.mlp.down_proj.weight],
    }


def _numbers(layer: Any, rotary: Rotary, gain: float) -> dict[str, Tensor]:
    """A layer without positions turns by nothing."""
    attention, has_positions = layer.self_attn, len(rotary.frequencies) > 0
    ones, has_norms = torch.ones(attention.head_dim, dtype=torch.float32), hasattr(attention, "q_norm")
    qkv = _projections(attention, "qkv_proj")
    biases = [ones.new_zeros(x.out_features) if x.bias is None else x.bias for x in qkv]
    return {
        "input_norm": layer.input_layernorm.weight,
        "mlp_norm": layer.post_attention_layernorm.weight,
        "query_norm": attention.q_norm.weight if has_norms else ones,
        "key_norm": attention.k_norm.weight if has_norms else ones,
        "qkv_bias": torch.cat(biases),
        "frequencies": torch.cat([-rotary.frequencies, rotary.frequencies]) if has_positions else 0 * ones,
        "gain": ones * (gain if has_positions else 1),
    }
