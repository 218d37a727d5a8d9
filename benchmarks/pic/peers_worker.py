"""KVzip, KVgrad and a 4-bit cache, in kvpress's environment.

These presses evict nothing: they list, for a batch of one, the cells that attention is to ignore. The lists are turned
into attention masks here, so that one pass reads every question at every ratio.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache as cached
from importlib.metadata import version
from typing import Any

import torch
from kvpress import KVgradPress, KVzipPress
from torch import Tensor
from transformers import AutoTokenizer, DynamicCache, QuantizedCache

from . import onednn
from .kvpress_worker import Worker
from .meters import now
from .workers import serve

PRESSES = {"KVzip": KVzipPress, "KVgrad": KVgradPress}
BITS, GROUP = 4, 64
NUMBER_BYTES = 2
STEM = -1


def padded(cells: Tensor, multiple: int) -> Tensor:
    """(1, heads, tokens, head size), with the last token repeated, which widens the range of no group."""
    return torch.cat([cells, cells[:, :, -1:].expand(-1, -1, -cells.shape[2] % multiple, -1)], dim=2)


class PeersWorker(Worker):
    def __init__(self, **setting: Any) -> None:
        super().__init__(**setting)
        onednn.pack(self.model)

    def versions(self) -> dict[str, str]:
        return {name: version(name) for name in ("kvpress", "transformers", "hqq")}

    def read(self, context: list[int], cache: DynamicCache) -> None:
        self.model.model(input_ids=torch.tensor([context], device=self.model.device), past_key_values=cache)

    def all_cells(self, length: int) -> Tensor:
        shape = self.model.config.num_hidden_layers, self.model.config.num_key_value_heads, length
        return torch.ones(shape, dtype=torch.bool, device=self.model.device)

    def take_kept(self, length: int) -> Tensor:
        """(layers, kv heads, tokens): the cells that a press has spared. Its own masking is turned off."""
        kept = self.all_cells(length)
        for own, layer in zip(kept, self.model.model.layers, strict=True):
            _, heads, tokens = layer.self_attn.masked_key_indices
            own[heads, tokens] = False
            layer.self_attn.masked_key_indices = None
        return kept

    def press(self, name: str, context: list[int], cache: DynamicCache, ratios: list[float]) -> tuple[Tensor, float]:
        """The cells kept at each ratio from one scoring, and the seconds: the sink's, and as many as a memory has."""
        press, length, kept = PRESSES[name](0.5, n_sink=self.sink), len(context), []
        evict = press.compress_post

        def evict_at_each_ratio(model: Any) -> None:
            if press.prefix_length != self.sink:
                raise ValueError(f"kvpress finds a prefix of {press.prefix_length} tokens, not {self.sink}.")
            for ratio in ratios:
                dropped = length - self.sink - math.ceil((length - self.sink) / ratio)
                press.compression_ratio = dropped / length + 0.5 / press.score_val.numel()  # which rounds down
                evict(model)
                kept.append(self.take_kept(length))

        press.compress_post = evict_at_each_ratio
        with press(self.model):
            start = now()
            self.read(context, cache)
        return torch.stack(kept), now() - start

    def quantize(self, cache: DynamicCache) -> QuantizedCache:
        """All but the sink. Keys are grouped along the tokens, as in KIVI, since their outliers keep to channels."""
        packed = QuantizedCache("hqq", self.model.config, BITS, axis_key=1, axis_value=1, q_group_size=GROUP)
        for index, layer in enumerate(cache.layers):
            keys, values = layer.keys[:, :, self.sink :], layer.values[:, :, self.sink :]
            packed.update(padded(keys, GROUP).mT, padded(values, 2), index)  # HQQ packs groups in pairs
        return packed

    def restore(self, packed: QuantizedCache, cache: DynamicCache) -> int:
        """Puts what is left of the keys and values in their place, and counts codes, scales and zeros in bytes."""
        size = 0
        for source, layer in zip(packed.layers, cache.layers, strict=True):
            keys, values = layer.keys[:, :, self.sink :].mT, layer.values[:, :, self.sink :]
            for place, codes in ((keys, source._quantized_keys), (values, source._quantized_values)):
                place.copy_(source._dequantize(codes)[..., : place.shape[-2], : place.shape[-1]])
                size += place.numel() * BITS // 8 + NUMBER_BYTES * sum(codes[1][n].numel() for n in ("scale", "zero"))
        return size

    def compress(self, method: str, context: list[int], ratios: list[float]) -> tuple[Any, Tensor, list[int], float]:
        """The cache; the cells kept and their bytes without the sink, at each ratio; and the seconds."""
        cache = DynamicCache()
        if method in PRESSES:
            kept, seconds = self.press(method, context, cache, ratios)
        else:
            kept, start = self.all_cells(len(context))[None], now()
            self.read(context, cache)
            packed = self.quantize(cache) if method == "quantized" else None
            seconds = now() - start
            if packed is not None:
                return cache, kept, [self.restore(packed, cache)], seconds
        cell_bytes = 2 * cache.layers[0].keys.shape[-1] * NUMBER_BYTES
        return cache, kept, [cell_bytes * int(own[..., self.sink :].sum()) for own in kept], seconds

    def seconds(self, method: str, context: list[int], ratio: float) -> float:
        return self.compress(method, context, [ratio])[-1]

    @contextmanager
    def masked(self, kept: Tensor, among_new: Tensor) -> Iterator[None]:
        """Queries see `kept` (queries, layers, kv heads, tokens) of the context, and `among_new` of what follows."""

        def give_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            cells = kept[:, module.layer_idx].transpose(0, 1).repeat_interleave(module.num_key_value_groups, dim=0)
            return args, kwargs | {"attention_mask": torch.cat([cells, among_new.expand(len(cells), -1, -1)], -1)[None]}

        hooks = [
            own.self_attn.register_forward_pre_hook(give_mask, with_kwargs=True) for own in self.model.model.layers
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def write(
        self,
        cache: DynamicCache,
        kept: Tensor,
        stem: list[int],
        branches: list[list[int]],
        stops: list[int],
        limit: int,
    ) -> list[list[list[int]]]:
        """Greedy answers to each branch from each of `kept`, side by side in one sequence."""
        new, ends = [], []  # a token is its (variant, branch, position, id)
        for variant in range(len(kept)):
            new += [(variant, STEM, at, token) for at, token in enumerate(stem)]
            for branch, ids in enumerate(branches):
                new += [(variant, branch, at, token) for at, token in enumerate(ids, len(stem))]
                ends.append(len(new) - 1)
        answers: list[list[list[int]]] = [[[] for _ in branches] for _ in kept]
        history: list[tuple[int, int, int, int]] = []
        for _ in range(limit):
            history += new
            queries, keys = (torch.tensor(own, device=kept.device).T for own in (new, history))
            on_path = (keys[1] == STEM) | (keys[1] == queries[1, :, None])
            visible = on_path & (keys[0] == queries[0, :, None]) & (keys[2] <= queries[2, :, None])
            given = {"inputs_embeds": self.embed(queries[3:]), "position_ids": kept.shape[-1] + queries[2:3]}
            with self.masked(kept[queries[0]], visible):
                hidden = self.model.model(**given, past_key_values=cache).last_hidden_state
            chosen = zip(ends, self.model.lm_head(hidden[0, ends]).argmax(dim=-1).tolist(), strict=True)
            new = [(new[end][0], new[end][1], new[end][2] + 1, token) for end, token in chosen if token not in stops]
            for variant, branch, _, token in new:
                answers[variant][branch].append(token)
            if not (ends := list(range(len(new)))):
                break
        return answers

    def ask(self, method: str, context: list[int], ratios: list[float], **questions: Any) -> dict[str, Any]:
        cache, kept, sizes, _ = self.compress(method, context, ratios)
        return {"answers": self.write(cache, kept, **questions), "bytes": sizes}


if __name__ == "__main__":
    logging.getLogger("kvpress").setLevel(logging.ERROR)  # each new press warns of its cost
    AutoTokenizer.from_pretrained = cached(AutoTokenizer.from_pretrained)  # and would load the tokenizer again
    with torch.no_grad():
        serve(PeersWorker)
