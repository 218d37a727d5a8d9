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
        places: Tensor | None = None,
    ) -> None:
        self.packing, self.past_keys, self.past_values, self.visible = packing, past_keys, past_values, visible
        self.keep_states, self.encode_inputs, self.cells, self.places = keep_states, encode_inputs, cells, places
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

    def bias(self, visible: Tensor, groups: int, like: Tensor) -> Tensor:
        """`visible` as scores to add, for queries whose head groups are folded into their length."""
        if self._bias is None:
            bias = torch.zeros(visible.shape, dtype=like.dtype, device=visible.device)
            self._bias = bias.masked_fill_(~visible, torch.finfo(like.dtype).min).repeat(1, groups, 1)[:, None]
        return self._bias.to(like.device)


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
    packing, layer = pic_pass.packing, module.layer_idx
    # Under autocast the rotation leaves queries and keys in float32 beside lower-precision values.
    query, key, value = (packing.pad(x[0].transpose(0, 1).to(value.dtype)).transpose(1, 2) for x in (query, key, value))
    batch, heads, width, size = query.shape
    if len(pic_pass.past_keys):
        key = torch.cat([pic_pass.past_keys[layer].to(key).expand(batch, -1, -1, -1), key], dim=2)
        value = torch.cat([pic_pass.past_values[layer].to(value).expand(batch, -1, -1, -1), value], dim=2)
    if pic_pass.keep_states:
        pic_pass.keys.append(key)
        pic_pass.values.append(value)
    if layer == pic_pass.last_layer:
        raise _Filled

    if pic_pass.visible is None:
        # Blank queries for the past align the causal kernel's diagonal, so that no mask is needed.
        past = key.shape[2] - width
        query = F.pad(query, (0, 0, past, 0))
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        output = output[:, :, past:]
    else:
        groups = heads // key.shape[1]
        query = query.reshape(batch, -1, groups * width, size)
        bias = pic_pass.bias(pic_pass.visible, groups, query)
        if pic_pass.cells is None:
            output = F.scaled_dot_product_attention(query, key, value, bias, scale=scaling)
        else:
            places = None if pic_pass.places is None else pic_pass.places.repeat(1, groups)
            output = pic_pass.cells.attend(layer, query, key, value, bias, scaling, places)
        output = output.reshape(batch, heads, width, size)
    return packing.pack(output.transpose(1, 2))[None], None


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
