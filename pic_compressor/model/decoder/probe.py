"""Finds a decoder's `Architecture` by watching a few tokens pass through its modules. Nothing here names a family.

The same tokens are read in two rows: all at position 0, and at `POSITIONS`. Each token attends only to itself, so the
rows differ in nothing but what positions do. Where keys differ by one of the decoder's own rotations, and values do not
differ, a key can be moved.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from ..attention.architecture import Architecture, AttentionLayer, RecurrentLayer, count_positions
from ..attention.recurrent import held_states
from ..attention.rotation import Rotary
from .lazy_weights import skip_lazy_products
from .mirror import UnsupportedDecoder, find_layers, mirror, projections
from .quirks import IndexedAttention, quirks_of

POSITIONS = (1, 3, 10, 29)
TOLERANCE = 0.02  # relative; it admits the rounding of bfloat16
PROBE_ATTENTION = "pic_probe"


@dataclass
class _Seen:
    """One call of the attention function. The states are (rows, heads, tokens, size)."""

    index: int
    module: str
    heads: int
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    options: dict[str, Any]
    output_projection: str = ""


@dataclass
class _Watch:
    """Hooks on a mirror of the decoder, and what they have seen."""

    cache: DynamicCache
    index: int = -1  # of the layer that is running
    attention: dict[int, _Seen] = field(default_factory=dict)
    recurrent: dict[int, RecurrentLayer] = field(default_factory=dict)

    def enter_layer(self, index: int, *_: Any) -> None:
        if index != self.index + 1:
            raise UnsupportedDecoder("it does not run each of its layers once, in order")
        self.index = index

    def attend(self, path: str, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> None:
        if self.index in self.attention:
            raise UnsupportedDecoder(f"its layer {self.index} attends more than once")
        options = {**options, "scaling": options.get("scaling") or query.shape[-1] ** -0.5}
        self.attention[self.index] = _Seen(self.index, path, query.shape[1], key, value, mask, options)

    def leave_projection(self, path: str, *_: Any) -> None:
        if (seen := self.attention.get(self.index)) and path.startswith(f"{seen.module}."):
            seen.output_projection = path

    def leave_module(self, path: str, module: nn.Module, args: Any, options: dict[str, Any], output: Any) -> None:
        """The first module to return with a state in the cache is the one that keeps it."""
        names = [name for name, value in options.items() if value is self.cache]
        if not names or self.index in self.recurrent or self.index >= len(self.cache.layers):
            return
        if states := held_states(self.cache.layers[self.index], self.index):
            if self.index in self.attention and self.attention[self.index].module.startswith(path):
                raise UnsupportedDecoder(f"the attention of its layer {self.index} keeps a recurrent state of its own")
            examples = {name: tensor[0] for name, tensor in states.items()}
            self.recurrent[self.index] = RecurrentLayer(self.index, path, names[0], examples)


def _attend_to_itself(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    module.report_attention(query, key, value, attention_mask, options)
    return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1).transpose(1, 2).contiguous(), None


def _describe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    """In place of a mask: its window, and whether the first token past one window's length has lost its neighbour."""
    zero, edge = torch.tensor(0), torch.tensor(local_size or 1)
    is_chunked = local_size is not None and local_size > 1 and not mask_function(zero, zero, edge, edge - 1)
    return torch.tensor([local_size or 0, is_chunked]).view(1, 1, 1, 2)


AttentionInterface.register(PROBE_ATTENTION, _attend_to_itself)
AttentionMaskInterface.register(PROBE_ATTENTION, _describe_mask)


def probe(model: PreTrainedModel) -> Architecture:
    twin, (body_path, layers_path) = mirror(model, PROBE_ATTENTION, with_hooks=False), find_layers(model)
    body, layers = twin.get_submodule(body_path), twin.get_submodule(layers_path)
    skip_lazy_products(twin)
    watch, quirks = _Watch(DynamicCache(config=twin.config)), quirks_of(body)
    for index, layer in enumerate(layers):
        if len({parameter.device for parameter in layer.parameters()}) > 1:
            raise UnsupportedDecoder(f"its layer {index} is split between devices. Give each whole layer one device")
        layer.register_forward_pre_hook(partial(watch.enter_layer, index))
        for path, module in layer.named_modules(prefix=f"{layers_path}.{index}"):
            module.report_attention = partial(watch.attend, path)
            module.register_forward_hook(partial(watch.leave_module, path), with_kwargs=True)
    for path, module in projections(layers, layers_path):
        module.register_forward_hook(partial(watch.leave_projection, path))
    ids = sample_ids(body.config.vocab_size, len(POSITIONS)).expand(2, -1).to(model.device)
    positions = torch.tensor([[0] * len(POSITIONS), POSITIONS]).to(model.device)
    body(input_ids=ids, position_ids=positions, cache=watch.cache, use_cache=True)
    if not watch.attention:
        raise UnsupportedDecoder("it has no attention that goes through transformers' AttentionInterface")

    seen = list(watch.attention.values())
    frequencies = [buffer.float() for name, buffer in body.named_buffers() if name.endswith("inv_freq")]
    rotaries = _find_rotaries(seen, frequencies)
    is_movable = rotaries is not None
    rotaries = rotaries or [Rotary(call.keys.new_zeros(0, dtype=torch.float32)) for call in seen]
    attention = [_describe_layer(call, seen, rotary) for call, rotary in zip(seen, rotaries, strict=True)]
    if any("indices" in call.options for call in seen) and not IndexedAttention.applies_to(body):
        raise UnsupportedDecoder("its attention is sparse, in a way that a short trial would not show")
    window = count_positions(body.config)
    for quirk in quirks:
        window = quirk.positions(window)
    if all(layer.window for layer in attention):  # no prompt is let past the window, so it hides nothing
        window = min(window, *(layer.window or window for layer in attention))
        attention = [replace(layer, window=None) for layer in attention]
    embedding = twin.get_input_embeddings()(ids[0, :1])
    return Architecture(
        depth=len(layers),
        embedding_size=embedding.shape[-1],
        device=embedding.device,
        dtype=embedding.dtype,
        attention={layer.index: layer for layer in _of_one_shape(attention)},
        recurrent=watch.recurrent,
        is_movable=is_movable,
        positions=window,
    )


def sample_ids(vocabulary: int, count: int) -> Tensor:
    """Ordinary tokens. Special ones lie at either end of a vocabulary."""
    return torch.linspace(0.1 * vocabulary, 0.4 * vocabulary, count).long()


def _describe_layer(call: _Seen, calls: Sequence[_Seen], rotary: Rotary) -> AttentionLayer:
    window, is_chunked = (0, 0) if call.mask is None or "indices" in call.options else call.mask.flatten().tolist()
    distinct_keys = list(dict.fromkeys(id(other.keys) for other in calls))
    return AttentionLayer(
        index=call.index,
        cache_index=distinct_keys.index(id(call.keys)),
        module=call.module,
        output_projection=call.output_projection,
        heads=call.heads,
        kv_heads=call.keys.shape[1],
        head_size=max(call.keys.shape[-1], call.values.shape[-1]),
        value_size=call.values.shape[-1],
        scale=float(call.options["scaling"]),
        cap=call.options.get("softcap"),
        sinks=call.options.get("s_aux"),
        window=int(window) or None,
        is_chunked=bool(is_chunked),
        rotary=rotary,
        device=call.keys.device,
    )


def _of_one_shape(layers: Sequence[AttentionLayer]) -> Iterator[AttentionLayer]:
    """A memory holds one tensor for the layers that slide, and one for the rest."""
    for layer in layers:
        alike = [other for other in layers if bool(other.window) == bool(layer.window)]
        kv_heads = math.lcm(*(other.kv_heads for other in alike))
        if layer.heads % kv_heads:
            raise UnsupportedDecoder("its layers' numbers of heads have no common measure")
        yield replace(layer, kv_heads=kv_heads, head_size=max(other.head_size for other in alike))


def _find_rotaries(calls: Sequence[_Seen], frequencies: Sequence[Tensor]) -> list[Rotary] | None:
    """For each layer, the rotation that takes the first row's keys to the second's. None if a layer has none."""

    @cache  # a device's layers share their `Rotary`, by which a pass knows a rotation again
    def candidates(size: int, device: torch.device) -> list[Rotary]:
        found = [Rotary(torch.zeros(0).to(device))]
        for numbers, sign, is_interleaved in product(frequencies, (1, -1), (False, True)):
            if (spare := size - 2 * len(numbers)) >= 0:
                found += [Rotary(sign * numbers.to(device), start, is_interleaved) for start in sorted({0, spare})]
        return found

    rotaries: list[Rotary] = []
    positions = torch.tensor(POSITIONS)
    for call in calls:
        (unturned, turned), choices = call.keys.float(), candidates(call.keys.shape[-1], call.keys.device)
        errors = torch.stack([_distance(rotary.by(positions)(unturned), turned) for rotary in choices]).cpu()
        if not (errors.min() <= TOLERANCE and _distance(*call.values.float()) <= TOLERANCE):
            return None
        rotaries.append(choices[int(errors.argmin())])
    return rotaries


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).norm() / second.norm().clamp(min=torch.finfo().tiny)
