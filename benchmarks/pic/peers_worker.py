"""KVzip, KVgrad and a 4-bit cache, read by stock transformers. kvpress needs an older one, so this runs beside it.

These presses evict nothing: they score cells, and have attention ignore the lowest of all layers and heads. Here one
scoring serves every ratio, and the cells that are kept are gathered, so that all questions share one copy of them.
"""

import copy
import logging
import math
from importlib.metadata import version
from typing import Any

import torch
from kvpress import KVgradPress, KVzipPress
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, DynamicCache, QuantizedCache
from transformers.masking_utils import eager_mask

from . import onednn
from .workers import serve

BITS, GROUP = 4, 64
NUMBER_BYTES = 2

Cells = list[list[tuple[Tensor, Tensor]]]  # by layer and head: keys and values, (tokens, head size)


class Scoring:
    """Ends a press where it would evict, with its `scores`: (layers, kv heads, tokens)."""

    score_val: Tensor

    def compress_post(self, model: Any) -> None:
        self.scores = self.score_val[:, 0].float()


class KVzip(Scoring, KVzipPress): ...


class KVgrad(Scoring, KVgradPress): ...


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, context: Cells, **_: Any
) -> tuple[Tensor, None]:
    """Each row attends to the `context`, and to its own tokens under the mask."""
    outputs = []
    for head, queries in enumerate((scaling * query).chunk(key.shape[1], dim=1)):
        keys, values = context[module.layer_idx][head]
        logits = torch.cat([queries @ keys.T, queries @ key[:, head, None].mT + mask], dim=-1)
        weights = logits.softmax(dim=-1, dtype=torch.float32).to(query.dtype)
        outputs.append(weights[..., : len(keys)] @ values + weights[..., len(keys) :] @ value[:, head, None])
    return torch.cat(outputs, dim=1).transpose(1, 2), None


def padded(cells: Tensor, multiple: int) -> Tensor:
    """(1, heads, tokens, head size), with the last token repeated, which widens the range of no group."""
    return torch.cat([cells, cells[:, :, -1:].expand(-1, -1, -cells.shape[2] % multiple, -1)], dim=2)


class Worker:
    """`sink` counts the template's opening tokens, which are kept exactly. `learned` follow the vocabulary."""

    def __init__(self, name: str, revision: str | None, dtype: str, device: str, sink: int, learned: list) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=dtype).to(device)
        self.sink, words = sink, self.model.get_input_embeddings().weight
        self.embeddings = torch.cat([words, torch.tensor(learned).to(words)])
        self.last_read: tuple[list[int], DynamicCache] = [], DynamicCache()
        onednn.pack(self.model)

    def versions(self) -> dict[str, str]:
        return {name: version(name) for name in ("kvpress", "transformers", "hqq")}

    def prefill(self, context: list[int]) -> DynamicCache:
        self.model.set_attn_implementation("sdpa")
        cache = DynamicCache()
        self.last_read = context, cache
        self.model.model(input_ids=torch.tensor([context], device=self.model.device), past_key_values=cache)
        return cache

    def press(self, method: str, context: list[int], sizes: list[float]) -> list[tuple[Cells, int]]:
        """For each size, in tokens' worth of cells, the sink and the best cells, and the bytes of those."""
        press: Any = {"KVzip": KVzip, "KVgrad": KVgrad}[method](0.5, n_sink=self.sink)
        with press(self.model):
            press.prefix_length = self.sink  # kvpress does not know of a checkpoint's own system prompt
            cache = self.prefill(context)
        press.scores[..., : self.sink] = math.inf
        ranks = press.scores.flatten().argsort(descending=True).argsort().view_as(press.scores)
        heads, cell_bytes = ranks.shape[:2].numel(), 2 * cache.layers[0].keys.shape[-1] * NUMBER_BYTES
        counts = [math.ceil(size * heads) for size in sizes]
        return [(gather(cache, ranks < count + self.sink * heads), count * cell_bytes) for count in counts]

    def quantize(self, context: list[int]) -> tuple[Cells, int]:
        """Keys are grouped along the tokens, as in KIVI, since their outliers keep to channels."""
        cache, size = copy.deepcopy(self.last_read[1] if self.last_read[0] == context else self.prefill(context)), 0
        packed = QuantizedCache("hqq", self.model.config, BITS, axis_key=1, axis_value=1, q_group_size=GROUP)
        for index, (layer, stored) in enumerate(zip(cache.layers, packed.layers, strict=True)):
            keys, values = layer.keys[:, :, self.sink :], layer.values[:, :, self.sink :]
            packed.update(padded(keys, GROUP).mT, padded(values, 2), index)  # HQQ packs groups in pairs
            for place, codes in ((keys.mT, stored._quantized_keys), (values, stored._quantized_values)):
                place.copy_(stored._dequantize(codes)[..., : place.shape[-2], : place.shape[-1]])
                size += place.numel() * BITS // 8 + NUMBER_BYTES * (
                    codes[1]["scale"].numel() + codes[1]["zero"].numel()
                )
        return [list(zip(layer.keys[0], layer.values[0], strict=True)) for layer in cache.layers], size

    def write(self, context: Cells, start: int, prompts: list[list[int]], limits: list[int], stops: list[int]) -> list:
        """The greedy reply to each prompt, which begins at the position `start`."""
        self.model.set_attn_implementation("shared_context")
        ids = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left").to(self.model.device)
        is_real, cache, rows = ids >= 0, DynamicCache(), list(range(len(prompts)))
        replies: list[list[int]] = [[] for _ in prompts]
        while rows:
            positions = start - 1 + is_real.cumsum(dim=1)[:, -ids.shape[1] :]
            given = {"inputs_embeds": self.embeddings[ids], "position_ids": positions, "attention_mask": is_real}
            ids = self.model(**given, past_key_values=cache, logits_to_keep=1, context=context).logits.argmax(dim=-1)
            going = []
            for at, (row, token) in enumerate(zip(rows, ids[:, 0].tolist(), strict=True)):
                if token not in stops:
                    replies[row].append(token)
                    going += [at] if len(replies[row]) < limits[row] else []
            cache.batch_select_indices(going)
            rows, ids = [rows[at] for at in going], ids[going]
            is_real = torch.nn.functional.pad(is_real[going], (0, 1), value=True)
        return replies

    def ask(self, method: str, context: list[int], sizes: list[float], **questions: Any) -> list[dict[str, Any]]:
        if (getattr(self.model.config, "sliding_window", None) or math.inf) < len(context):
            raise ValueError("The peers take no decoder whose sliding window is shorter than the text.")
        caches = [self.quantize(context)] if method == "quantized" else self.press(method, context, sizes)
        return [{"replies": self.write(cells, len(context), **questions), "size": size} for cells, size in caches]


def gather(cache: DynamicCache, kept: Tensor) -> Cells:
    return [
        [(layer.keys[0, head, tokens], layer.values[0, head, tokens]) for head, tokens in enumerate(heads)]
        for layer, heads in zip(cache.layers, kept, strict=True)
    ]


if __name__ == "__main__":
    logging.getLogger("kvpress").setLevel(logging.ERROR)  # each new press warns of its cost
    AttentionInterface.register("shared_context", attend)
    AttentionMaskInterface.register("shared_context", eager_mask)
    with torch.no_grad():
        serve(Worker)
