"""kvpress's ExpectedAttention as a peer. It needs an older transformers, so it runs in an environment of its own."""

import math
from typing import Any

import torch
from kvpress import ExpectedAttentionPress
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DynamicCache

from .meters import Peak, now, reuse
from .workers import serve


class Worker:
    def __init__(self, name: str, revision: str | None, dtype: str, device: str, sink: int, learned: list) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=dtype).to(device)
        self.sink, self.learned = sink, torch.tensor(learned).to(self.model.device, self.model.dtype)

    def embed(self, ids: Tensor) -> Tensor:
        """Ids past the vocabulary are the task prompt's embeddings."""
        size = self.model.config.vocab_size
        words = self.model.get_input_embeddings()(ids.clamp(max=size - 1))
        return torch.where(ids[..., None] < size, words, self.learned[(ids - size).clamp(min=0)])

    def prefill(self, contexts: list[list[int]], ratio: float) -> DynamicCache:
        """Keeps the sink, and as many more tokens as a memory has slots."""
        kept = self.sink + math.ceil((len(contexts[0]) - self.sink) / ratio)
        press = ExpectedAttentionPress(max(0, 1 - (kept + 0.5) / len(contexts[0])), n_sink=self.sink)
        with press(self.model):
            return self.model.model(torch.tensor(contexts, device=self.model.device), use_cache=True).past_key_values

    def step(self, inputs: Tensor, cache: DynamicCache, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        given = {"past_key_values": cache, "position_ids": positions, "attention_mask": mask, "logits_to_keep": 1}
        return self.model(inputs_embeds=self.embed(inputs), **given).logits.argmax(dim=-1)

    def speed(self, contexts: list[list[int]], tail: list[int], ratio: float) -> dict[str, Any]:
        def step(inputs: Tensor, offset: int) -> Tensor:
            positions = len(contexts[0]) + offset + torch.arange(inputs.shape[1], device=inputs.device)
            return self.step(inputs, cache, positions[None])

        tails = torch.tensor([tail] * len(contexts), device=self.model.device)
        with Peak(self.model.device) as peak:
            start, cache = now(), self.prefill(contexts, ratio)
            compress, length = now() - start, cache.get_seq_length()
            step(tails, 0)
            scratch = now() - start
        return {"compress": compress, "scratch": scratch, "peak": peak.bytes, **reuse(step, tails, cache, length)}

    def answer(self, context: list[int], tails: list[list[int]], ratio: float, stops: list[int], limit: int) -> list:
        cache = self.prefill([context], ratio)
        cache.batch_repeat_interleave(len(tails))
        ids = pad_sequence(list(map(torch.tensor, tails)), True, -1, "left").to(self.model.device)
        positions = len(context) - 1 + (ids >= 0).cumsum(dim=1)
        mask = torch.nn.functional.pad(ids >= 0, (cache.get_seq_length(), 0), value=True)
        outputs: list[list[int]] = [[] for _ in tails]
        active = list(range(len(tails)))
        for _ in range(limit):
            ids = self.step(ids.clamp(min=0), cache, positions, mask)
            going = [row for row, token in enumerate(ids[:, 0].tolist()) if token not in stops]
            for row in going:
                outputs[active[row]].append(int(ids[row]))
            if not (active := [active[row] for row in going]):
                break
            cache.batch_select_indices(torch.tensor(going, device=ids.device))
            ids, positions = ids[going], positions[going, -1:] + 1
            mask = torch.nn.functional.pad(mask[going], (0, 1), value=True)
        return outputs


if __name__ == "__main__":
    with torch.no_grad():
        serve(Worker)
