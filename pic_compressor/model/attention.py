"""The attention function that runs inside the base model's layers.

Every sequence of a batch lies end to end in one row, so projections and MLPs do no work on padding. Only attention
sees the sequences apart. What each token may see arrives in a `Pass`, as a keyword argument of `forward`: it survives
activation checkpointing, which drops a cache, and no state sits on a module where threads would share it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from .cells import Cells

ATTENTION_NAME = "pic"
STEP_QUERIES = 96


class Packing:
    """Converts between sequences laid end to end, (tokens, ...), and padded on the right, (batch, width, ...)."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.shape = (len(lengths), max(lengths))
        self.real = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
        self.index = self.real.flatten().nonzero()[:, 0] if min(lengths) < max(lengths) else None

    def pad(self, packed: Tensor, value: float = 0) -> Tensor:
        if self.index is not None:
            packed = packed.new_full((self.real.numel(), *packed.shape[1:]), value).index_copy_(0, self.index, packed)
        return packed.unflatten(0, self.shape)

    def pack(self, padded: Tensor) -> Tensor:
        packed = padded.flatten(0, 1)
        return packed if self.index is None else packed.index_select(0, self.index)


class _Filled(Exception):
    """Ends a pass that wants only keys and values, once the last layer has made them."""


class Pass:
    """One run through the layers: what its tokens see, and what it leaves behind.

    `past_keys` and `past_values` hold (batch or 1, kv heads, past, head size) for each layer. `visible` is
    (batch, width, past + width); without it, a token sees the whole past and its own sequence up to itself.
    With `visible` it may also see `cells`: those before its place in `places` (batch, width), or else all of them.
    """

    def __init__(
        self,
        packing: Packing,
        past_keys: Sequence[Tensor] = (),
        past_values: Sequence[Tensor] = (),
        visible: Tensor | None = None,
        keep_states: bool = False,
        encode_inputs: Callable[[int, Tensor], Tensor] | None = None,
        cells: Cells | None = None,
    ) -> None:
        self.packing, self.past_keys, self.past_values, self.visible = packing, past_keys, past_values, visible
        self.keep_states, self.encode_inputs, self.cells = keep_states, encode_inputs, cells
        self.places: Tensor | None = None
        self.last_layer: int | None = None
        self.keys: list[Tensor] = []  # the past, then this pass's own
        self.values: list[Tensor] = []
        self.inputs: list[Tensor] = []  # what `encode_inputs` makes of each layer's normalised input
        self._bias: Tensor | None = None

    def run(self, layers: nn.Module, embeddings: Tensor, positions: Tensor) -> Tensor:
        """Return the last hidden states, (tokens, hidden), of packed `embeddings` at `positions`."""
        output = layers(inputs_embeds=embeddings[None], position_ids=positions[None], use_cache=False, pic_pass=self)
        self.keep_states, self.encode_inputs = False, None  # activation checkpointing runs each layer again
        return output.last_hidden_state[0]

    def fill(self, layers: Any, embeddings: Tensor, positions: Tensor) -> None:
        """`run` for the keys and values alone, which need neither the last layer's attention nor its MLP."""
        self.last_layer = None if torch.is_grad_enabled() else len(layers.layers) - 1
        with suppress(_Filled):
            self.run(layers, embeddings, positions)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        """Every argument, and the result, is (tokens, heads, head size)."""
        query = self.packing.pad(query).transpose(1, 2)
        key, value = self.after_past(layer, key, value)
        self._keep(layer, key, value)
        return self._attend_padded(layer, query, key, value, scaling)

    def after_past(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Packed states as padded rows, (batch, kv heads, past + width, head size)."""
        key, value = (self.packing.pad(x).transpose(1, 2) for x in (key, value))
        if len(self.past_keys):
            key = torch.cat([self.past_keys[layer].to(key).expand(len(key), -1, -1, -1), key], dim=2)
            value = torch.cat([self.past_values[layer].to(value).expand(len(key), -1, -1, -1), value], dim=2)
        return key, value

    def _keep(self, layer: int, key: Tensor, value: Tensor) -> None:
        if self.keep_states:
            self.keys.append(key)
            self.values.append(value)
        if layer == self.last_layer:
            raise _Filled

    def _attend_padded(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        batch, heads, width, size = query.shape
        if self.visible is None:
            # Blank queries for the past align the causal kernel's diagonal, so that no mask is needed.
            past = key.shape[2] - width
            query = F.pad(query, (0, 0, past, 0))
            output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
            return self.packing.pack(output[:, :, past:].transpose(1, 2))
        # The heads of a group are folded into their length, so that keys are not repeated.
        groups = heads // key.shape[1]
        query = query.reshape(batch, -1, groups * width, size)
        if self._bias is None:
            bias = torch.zeros(self.visible.shape, dtype=query.dtype, device=query.device)
            self._bias = bias.masked_fill_(~self.visible, torch.finfo(query.dtype).min).repeat(1, groups, 1)[:, None]
        if self.cells is None:
            output = F.scaled_dot_product_attention(query, key, value, self._bias, scale=scaling)
        else:
            places = None if self.places is None else self.places.repeat(1, groups)
            output = self.cells.attend(layer, query, key, value, self._bias, scaling, places)
        return self.packing.pack(output.reshape(batch, heads, width, size).transpose(1, 2))


class SegmentPass(Pass):
    """Causal segments after one shared past. It keeps their states as they come, with no past and no padding."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        self._keep(layer, key, value)
        if not query.is_cpu:
            padded = self.packing.pad(query).transpose(1, 2)
            return self._attend_padded(layer, padded, *self.after_past(layer, key, value), scaling)
        # At these lengths the CPU's causal kernel computes the whole square. Steps of queries spare most of its
        # upper half, and each segment on its own spares the padding.
        past_keys, past_values = self.past_keys[layer].to(key), self.past_values[layer].to(value)
        if self._bias is None:
            longest = past_keys.shape[2] + self.packing.shape[1]
            self._bias = query.new_full((STEP_QUERIES, longest), -torch.inf).triu_(longest - STEP_QUERIES + 1)
        outputs = []
        segments = (x.transpose(0, 1)[None].split(self.packing.lengths, dim=2) for x in (query, key, value))
        for queries, keys, values in zip(*segments, strict=True):
            keys, values = torch.cat([past_keys, keys], dim=2), torch.cat([past_values, values], dim=2)
            end = past_keys.shape[2]
            for step in queries.chunk(-(-queries.shape[2] // STEP_QUERIES), dim=2):
                end += step.shape[2]
                seen = keys[:, :, :end], values[:, :, :end], self._bias[-step.shape[2] :, -end:]
                outputs.append(
                    F.scaled_dot_product_attention(step, *seen, scale=scaling, enable_gqa=True)[0].transpose(0, 1)
                )
        return torch.cat(outputs)


def pic_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    pic_pass: Pass,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotation leaves queries and keys in float32 beside lower-precision values.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return pic_pass.attend(module.layer_idx, query, key, value, scaling)[None], None


def keep_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook for attention modules: hands the layer's normalised input to the pass."""
    run = kwargs["pic_pass"]
    if run.encode_inputs:
        run.inputs.append(run.encode_inputs(len(run.inputs), kwargs["hidden_states"][0]))


def no_mask(*args: Any, attention_mask: Tensor | None = None, **kwargs: Any) -> None:
    """Packed sequences have no padding, so a mask that arrives here would be lost."""
    if attention_mask is not None:
        raise ValueError("PIC attention takes its mask from a Pass, not from attention_mask.")


AttentionInterface.register(ATTENTION_NAME, pic_attention)
AttentionMaskInterface.register(ATTENTION_NAME, no_mask)
