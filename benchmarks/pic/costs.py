"""Operations for each token, from a model's sizes: the machine's limit, and the length at which compression pays."""

import math
from dataclasses import dataclass
from typing import Any

MEMORY_LAYERS = 6
SEEN_TOKENS = 24 + 128  # by a context token: the sink, and on average half of a segment


@dataclass
class Sizes:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        heads, hidden = (config.num_attention_heads, config.num_key_value_heads), config.hidden_size
        head_size = getattr(config, "head_dim", None) or hidden // heads[0]
        return cls(config.num_hidden_layers, hidden, config.intermediate_size, *heads, head_size)

    @property
    def qkv(self) -> int:
        return 2 * self.hidden * (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def layer(self) -> int:
        """One token's projections in one layer. A multiplication and an addition count as two."""
        return self.qkv + 2 * self.hidden * (self.heads * self.head_size + 3 * self.intermediate)

    @property
    def pair(self) -> int:
        """One token attending to one other, in one layer."""
        return 4 * self.heads * self.head_size

    def compress(self, ratio: float) -> float:
        """For each token of a kv memory. LoRA and the selector, about 2% more, are not counted."""
        context = (self.layers - 1) * (self.layer + self.pair * SEEN_TOKENS) + self.qkv
        return context + min(MEMORY_LAYERS, self.layers) * self.layer / ratio

    def plain(self, tokens: int) -> float:
        """For each token of a prompt of that length."""
        return self.layers * (self.layer + self.pair * tokens / 2)

    def break_even(self, ratio: float, question: int = 40) -> dict[str, Any]:
        """The length from which one question pays, and how much sooner its first token comes at some lengths."""

        def sooner(tokens: int) -> float:
            asking = question * self.plain(2 * math.ceil(tokens / ratio))
            return (tokens + question) * self.plain(tokens + question) / (tokens * self.compress(ratio) + asking)

        def uses(tokens: int) -> int:
            saved = (tokens + question) * self.plain(tokens + question) - question * self.plain(
                2 * math.ceil(tokens / ratio)
            )
            return math.ceil(tokens * self.compress(ratio) / saved)

        length = next(tokens for tokens in range(256, 1 << 20, 16) if sooner(tokens) >= 1)
        return {
            "tokens": length,
            "uses_at_256": uses(256),
            **{f"sooner_at_{n}": round(sooner(n), 2) for n in (8000, 32768)},
        }


OTHER_MODELS = {"Qwen2.5-0.5B": Sizes(24, 896, 4864, 14, 2, 64), "Qwen2.5-7B": Sizes(28, 3584, 18944, 28, 4, 128)}
