"""Runs the decoder's own `generate` over memories. It grows and reorders the text's cache, and never copies cells."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from .attention import Packing, Pass
from .cells import Cells
from .memory import Memory
from .reader import TRUNK, Part, Reader

DEFAULT_NEW_TOKENS = 20  # that of transformers


@dataclass(frozen=True)
class Placement:
    """The memories of one row, each with the number of the row's unpadded tokens that come before it."""

    memories: list[tuple[int, Memory]]


def pad_left(reader: Reader, rows: Sequence[list[int]], value: int) -> tuple[Tensor, Tensor]:
    """Ids and their attention mask."""
    ids = pad_sequence([reader.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side="left")
    return ids.masked_fill(ids < 0, value), (ids >= 0).long()


def to_inputs(reader: Reader, rows: Sequence[Sequence[Part]], pad_id: int) -> BatchFeature:
    tokens: list[list[int]] = [[] for _ in rows]
    placements = [Placement([]) for _ in rows]
    for ids, placement, parts in zip(tokens, placements, rows, strict=True):
        for part in parts:
            if isinstance(part, Memory):
                placement.memories.append((len(ids), part))
            else:
                ids.extend(part)
    input_ids, attention_mask = pad_left(reader, tokens, pad_id)
    return BatchFeature({"input_ids": input_ids, "attention_mask": attention_mask, "memory": placements})


def to_rows(sink: list[int], input_ids: Tensor, attention_mask: Tensor, memory: Any) -> list[list[Part]]:
    """Each row's parts. The last is the text that follows the last memory."""
    memories = memory if isinstance(memory, list | tuple) else [memory] * len(input_ids)
    if len(memories) != len(input_ids):
        raise ValueError(
            f"There are {len(memories)} memories for {len(input_ids)} rows. A list gives one memory to each row; "
            "join memories with +."
        )
    rows: list[list[Part]] = []
    for padded, real, given in zip(input_ids, attention_mask.bool(), memories, strict=True):
        ids = padded[real].tolist()
        if isinstance(given, Placement):
            edges = [0, *(at for at, _ in given.memories), len(ids)]
            texts = [ids[start:end] for start, end in pairwise(edges)]
            rows.append([texts[0]])
            for (_, placed), text in zip(given.memories, texts[1:], strict=True):
                rows[-1] += [placed, text]
        elif isinstance(given, Memory):
            rows.append([sink, given, ids])
        elif given is None:
            rows.append([ids])
        else:
            raise TypeError(f"memory takes a Memory or a list of them, not {type(given).__name__}.")
        if not rows[-1][-1]:
            raise ValueError("The prompt is empty: at least one token must follow the last memory.")
    return rows


def setting(reader: Reader, options: dict[str, Any], name: str) -> Any:
    """A generation setting: from the call, its generation config, or the decoder's, in that order."""
    configs = options.get("generation_config"), reader.model.generation_config
    values = [options.get(name), *(getattr(config, name, None) for config in configs)]
    return next((value for value in values if value is not None), None)


def length_options(reader: Reader, options: dict[str, Any], prompt_width: int) -> dict[str, Any]:
    """Lengths as counts of new tokens: `max_length` and `min_length` measure the returned ids, which hold no memory."""
    lengths: dict[str, Any] = {"max_new_tokens": DEFAULT_NEW_TOKENS}
    for bound in ("max", "min"):
        if (new := setting(reader, options, f"{bound}_new_tokens")) is not None:
            lengths[f"{bound}_new_tokens"] = new
        elif total := setting(reader, options, f"{bound}_length"):
            lengths[f"{bound}_new_tokens"] = max(total - prompt_width, 0)
    return {**lengths, "max_length": None, "min_length": None if "min_new_tokens" in lengths else 0}


class CellReader(nn.Module):
    """Stands in for the decoder's stack of layers during one call, and shows them `cells` beside the cache."""

    def __init__(self, reader: Reader, cells: Cells) -> None:
        super().__init__()
        self.reader, self.cells, self.shifts = reader, cells, reader.tensor(cells.slots)[:, None]

    def forward(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor,
        cache: DynamicCache,
        inputs_embeds: Tensor | None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        embeddings = inputs_embeds if input_ids is None else self.reader.embed(input_ids)
        assert embeddings is not None
        rows, width, before = *embeddings.shape[:2], cache.get_seq_length()
        visible = torch.ones(rows, width, before + width, dtype=torch.bool, device=embeddings.device).tril(before)
        if attention_mask is not None:
            visible &= attention_mask[:, None].bool()
        held = cache.layers if before else []
        past_keys, past_values = [layer.keys for layer in held], [layer.values for layer in held]
        packing = Packing([width] * rows, embeddings.device)
        run = Pass(packing, past_keys, past_values, visible, keep_states=True, cells=self.cells)
        with torch.inference_mode():  # which spares each small operation its bookkeeping
            output = self.reader.layers(
                inputs_embeds=embeddings.flatten(0, 1)[None],
                position_ids=(position_ids + self.shifts).view(1, -1),
                use_cache=False,
                output_hidden_states=output_hidden_states,
                pic_pass=run,
            )
        for layer, keys, values in zip(cache.layers, run.keys, run.values, strict=True):
            layer.keys, layer.values = keys, values
        states = output.hidden_states and tuple(x.view_as(embeddings).clone() for x in output.hidden_states)
        return BaseModelOutputWithPast(output.last_hidden_state.view_as(embeddings), cache, states)


@torch.no_grad()
def generate(reader: Reader, rows: list[list[Part]], input_ids: Tensor, options: dict[str, Any]) -> Any:
    for name in ("cache", "past_key_values", "inputs_embeds", "position_ids"):
        if options.get(name) is not None:
            raise ValueError(f"generate() builds its own {name} from a memory, so it cannot be given both.")
    heads = [row[:-1] for row in rows]
    past = reader.read(heads)
    copies = max(setting(reader, options, name) or 1 for name in ("num_beams", "num_return_sequences"))
    past = past.select([row for row in range(len(rows)) for _ in range(copies)])
    cache = DynamicCache(zip(past.keys, past.values, strict=True), config=reader.model.config)

    # generate() skips as many embeddings as the cache holds, and returns `input_ids` as the prompt.
    tails, tail_mask = pad_left(reader, [row[-1] for row in rows if isinstance(row[-1], list)], 0)
    decoder = reader.model
    if past.cells:
        decoder = copy.copy(decoder)
        decoder._modules = {**decoder._modules, decoder.base_model_prefix: CellReader(reader, past.cells)}
        decoder.set_output_embeddings(reader.head())
    output = decoder.generate(
        input_ids=input_ids.to(tails.device),
        inputs_embeds=torch.nn.functional.pad(reader.embed(tails), (0, 0, past.width, 0)),
        attention_mask=torch.cat([(past.branches[::copies] == TRUNK).long(), tail_mask], dim=1),
        **{**options, "cache": cache, "cache_implementation": None, "use_cache": True},
    )
    if past.cells and not isinstance(output, Tensor):  # the cache holds only the text, and would mislead
        return type(output)(**{name: value for name, value in output.items() if name != "cache"})
    return output
