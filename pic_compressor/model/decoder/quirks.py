"""What a few decoders would get wrong when tokens come packed, as embeddings, or without transformers' cache."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..attention.architecture import AttentionLayer


class Quirk:
    """`body` is PIC's own mirror of the decoder's text model, so a quirk may change it."""

    def __init__(self, body: PreTrainedModel) -> None:
        self.body = body

    @staticmethod
    def applies_to(body: PreTrainedModel) -> bool:
        raise NotImplementedError

    def positions(self, count: int) -> int:
        """How many of the `count` positions in the decoder's window PIC can use."""
        return count

    def options(self, embeddings: Tensor) -> dict[str, Any]:
        """More arguments for the body's `forward`, beside its (1, tokens, hidden) `embeddings`."""
        return {}

    def queries(self, layer: AttentionLayer, queries: Tensor, positions: Tensor) -> Tensor:
        """What a layer asks with, in place of its (tokens, heads, head size) `queries`."""
        return queries


class PerLayerEmbeddings(Quirk):
    """Gemma 4 and 3n also embed each token for each layer. Given embeddings alone, they search the whole vocabulary.

    Here a token is known by a hash of its embedding. A learned embedding counts as padding, as those of images do.
    """

    HASHED_NUMBERS = 32
    STEP_TOKENS = 4096

    @staticmethod
    def applies_to(body: PreTrainedModel) -> bool:
        return hasattr(body, "embed_tokens_per_layer")

    def options(self, embeddings: Tensor) -> dict[str, Any]:
        (known, ids), hashes, config = self._vocabulary, self._hash(embeddings), self.body.config
        places = torch.searchsorted(known, hashes).clamp(max=len(known) - 1)
        is_word = (known[places] == hashes) & (ids[places] < config.vocab_size_per_layer_input)
        return {
            "per_layer_inputs": self.body.get_per_layer_inputs(ids[places].where(is_word, config.pad_token_id or 0))
        }

    @cached_property
    def _vocabulary(self) -> tuple[Tensor, Tensor]:
        """Every token's hash, in order, and their ids."""
        table = self.body.get_input_embeddings()
        with torch.inference_mode(False):
            steps = torch.arange(len(table.weight), device=table.weight.device).split(self.STEP_TOKENS)
            return torch.cat([self._hash(table.forward(ids)) for ids in steps]).sort()

    def _hash(self, embeddings: Tensor) -> Tensor:
        bits = embeddings.detach()[..., : self.HASHED_NUMBERS].float().contiguous().view(torch.int32)
        weights = torch.randint(2**62, bits.shape[-1:], generator=torch.Generator().manual_seed(0))
        return (bits * weights.to(bits.device)).sum(dim=-1)


class AttentionTemperature(Quirk):
    """Llama 4 sharpens the queries of its layers without rotation by their place in the input, not their position."""

    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__(body)
        for layer in body.layers:
            layer.self_attn.attn_temperature_tuning = False

    @staticmethod
    def applies_to(body: PreTrainedModel) -> bool:
        return bool(getattr(body.config, "attn_temperature_tuning", False))

    def queries(self, layer: AttentionLayer, queries: Tensor, positions: Tensor) -> Tensor:
        if self.body.layers[layer.index].self_attn.use_rope:
            return queries
        config = self.body.config
        scales = 1 + config.attn_scale * ((positions + 1) // config.floor_scale).log1p()
        return (queries * scales[:, None, None].to(queries.device)).to(queries.dtype)


class IndexedAttention(Quirk):
    """Qwen4, DeepSeek-V3.2 and GLM-5 attend to the few thousand keys that an indexer picks, by a cache of its own.

    Up to that number it picks them all. So the window ends there, and the indexer is not run.
    """

    BUDGETS = ("indexer_budget", "index_topk")

    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__(body)
        for path, module in body.named_modules():
            if path.endswith(".indexer"):
                module.forward = self._pick_first

    @staticmethod
    def applies_to(body: PreTrainedModel) -> bool:
        is_indexed = "indexed_attention" in (getattr(body.config, "layer_types", None) or ())
        return is_indexed and any(hasattr(body.config, name) for name in IndexedAttention.BUDGETS)

    def positions(self, count: int) -> int:
        return min(count, *(getattr(self.body.config, name, count) for name in self.BUDGETS))

    @staticmethod
    def _pick_first(hidden_states: Tensor, **options: Any) -> Tensor:
        """It goes only into a mask, which PIC's attention does not read."""
        return hidden_states.new_zeros(*hidden_states.shape[:2], 1, dtype=torch.long)


QUIRKS: list[type[Quirk]] = [PerLayerEmbeddings, AttentionTemperature, IndexedAttention]


def quirks_of(body: PreTrainedModel) -> list[Quirk]:
    return [quirk(body) for quirk in QUIRKS if quirk.applies_to(body)]
