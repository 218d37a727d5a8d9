"""A chat's memories as a stock cache, which the plain decoder and other engines read without any of PIC's code."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import BatchFeature, DynamicCache

from .attention.architecture import AttentionLayer
from .attention.recurrent import held_states
from .decoder.insertions import pad_left
from .decoder.lines import is_kv
from .decoder.quirks import IndexedAttention
from .decoder.reader import PASS_COLUMNS, Reader
from .inputs.layout import Part
from .memory.memory import Memory


def export_inputs(reader: Reader, messages: Sequence[Any], **template_options: Any) -> BatchFeature:
    """`input_ids`, `attention_mask` and `cache` for the plain decoder, from a chat or a list of chats."""
    chats = [messages] if not messages or isinstance(messages[0], Mapping) else messages
    rows = [split_prompt(reader, reader.layout.chat(chat, **template_options)) for chat in chats]
    # The rows' caches end in one column, and none is empty. So a row may have the start of its tail in its cache.
    unread = min(len(tail) - (not prefix) for prefix, tail in rows)
    prefixes = [[*prefix, tail[: len(tail) - unread]] for prefix, tail in rows]
    ids = [reader.tensor([*placeholder_ids(reader, prefix), *tail]) for prefix, tail in rows]
    input_ids, attention_mask = pad_left(ids, reader.layout.tokenizer.pad_token_id or 0)
    caches = [stock_cache(reader, prefix) for prefix in prefixes]
    cache = caches[0] if len(caches) == 1 else _as_batch(reader, caches, input_ids.shape[1] - unread)
    return BatchFeature({"input_ids": input_ids, "attention_mask": attention_mask, "cache": cache})


def split_prompt(reader: Reader, parts: Sequence[Part]) -> tuple[list[Part], list[int]]:
    """A prompt's prefix, which ends with its last memory or image, and the ids of the text that follows."""
    reader.check([parts], [1])
    *prefix, tail = parts
    if not isinstance(tail, list) or not tail:
        raise ValueError("The chat ends with a memory, and the decoder needs a token after it to go on from.")
    return prefix, tail


def placeholder_ids(reader: Reader, parts: Sequence[Part]) -> list[int]:
    """The parts' ids. Any slot has the prompt's first token, so a repetition penalty falls on no further one."""
    placeholder = reader.layout.sink[0]
    return [token for part in parts for token in (part if isinstance(part, list) else [placeholder] * len(part))]


def check_exportable(reader: Reader) -> None:
    """Refuse a decoder whose own cache cannot stand for a kv memory."""
    if not reader.can_move:
        reason = "it has absolute positions, in which a memory is as long as its text"
    elif reader.architecture.sliding:
        reason = "some of its layers see only a window of the text, which they count in tokens and not in slots"
    elif IndexedAttention.applies_to(reader.decoder.body):
        reason = "its attention picks keys by an index, which a memory does not hold"
    else:
        return
    raise ValueError(f"A kv memory for {reader.name} cannot be put in a stock cache: {reason}.")


@torch.no_grad()
def stock_cache(reader: Reader, parts: Sequence[Part]) -> DynamicCache:
    """The cache of one row that has read `parts`. The plain decoder reads the text, and kv memories are copied in."""
    if memories := [part for part in parts if is_kv(part)]:
        check_exportable(reader)
    if not all(memory.is_even for memory in memories):
        raise ValueError(
            "This memory's heads differ in length, and a stock cache needs them all equally long. "
            "Compress the text with even=True, or with --even on the command line."
        )
    cache, position = DynamicCache(config=reader.model.config), 0
    for part in filter(len, parts):
        if is_kv(part):
            _append_memory(reader, cache, part, position)
        else:
            _append_text(reader, cache, part.embeddings if isinstance(part, Memory) else part)
        position += len(part)
    return cache


def _append_text(reader: Reader, cache: DynamicCache, text: list[int] | Tensor) -> None:
    name = "input_ids" if isinstance(text, list) else "inputs_embeds"
    inputs = reader.tensor(text) if isinstance(text, list) else text.to(reader.decoder.device, reader.decoder.dtype)
    for piece in inputs.split(PASS_COLUMNS):
        reader.model(**{name: piece[None]}, cache=cache, use_cache=True, logits_to_keep=1)


def _append_memory(reader: Reader, cache: DynamicCache, memory: Memory, position: int) -> None:
    """The cache holds the sink already, which shows the shapes that each of its layers takes."""
    memory, architecture = memory.dequantize(), reader.architecture
    routes = memory.full_routes()
    # A cell lies anywhere in the pool. Sorted by owner, each head's cells are a run of `len(memory)`.
    order = routes.owners.flatten().argsort(stable=True).view_as(routes.owners)
    for layer, chosen in zip(architecture.compressed, order, strict=True):
        held = cache.layers[layer.index]
        _check_layout(reader, layer, held)
        pool_layers, pool_heads, slots = torch.unravel_index(chosen, routes.owners.shape)
        keys, values = memory.slots[pool_layers, :, pool_heads, slots].to(layer.device).unbind(dim=2)
        keys = layer.rotary.by(routes.places[pool_layers, pool_heads, slots] + position)(keys.float())
        pairs = (keys, held.keys), (values, held.values)
        cache.update(*(new[None, ..., : old.shape[-1]].to(old) for new, old in pairs), layer.index)
    for index in architecture.recurrent:
        for name, state in held_states(cache.layers[index], index).items():
            state.copy_(memory.state[name])
    _set_recurrent_length(reader, cache, position + len(memory))


def _set_recurrent_length(reader: Reader, cache: DynamicCache, length: int) -> None:
    """Recurrent layers count the tokens that they have read, and `generate` goes on from that count."""
    for index in reader.architecture.recurrent:
        cache.layers[index].cumulative_length_linear = torch.tensor(length, device=reader.decoder.device)


def _check_layout(reader: Reader, layer: AttentionLayer, held: Any) -> None:
    (_, heads, _, key_size), value_size = held.keys.shape, held.values.shape[-1]
    if (heads, value_size) != (layer.kv_heads, layer.value_size) or key_size > layer.head_size:
        raise ValueError(
            f"A kv memory for {reader.name} cannot be put in a stock cache: "
            "that holds its keys and values in another form than the one in which they are attended to."
        )


def _as_batch(reader: Reader, caches: Sequence[DynamicCache], width: int) -> DynamicCache:
    """The caches as the rows of one, padded on the left to `width` columns."""
    batch, architecture = DynamicCache(config=reader.model.config), reader.architecture

    def padded(rows: list[Tensor]) -> Tensor:
        return torch.cat([F.pad(row, (0, 0, width - row.shape[2], 0)) for row in rows])

    for index in (layer.index for layer in architecture.cached):
        rows = [cache.layers[index] for cache in caches]
        batch.update(padded([row.keys for row in rows]), padded([row.values for row in rows]), index)
    for index in architecture.recurrent:
        states = [held_states(cache.layers[index], index) for cache in caches]
        for name in states[0]:
            _, kind, number = name.split(".")
            update = getattr(batch.layers[index], f"update_{kind}_state")
            update(torch.cat([row[name] for row in states]), state_idx=int(number))
    _set_recurrent_length(reader, batch, width)
    return batch
