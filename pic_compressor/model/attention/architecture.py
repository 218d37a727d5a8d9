"""What PIC needs to know of a decoder. `decoder.probe` finds all of it by running the decoder, whatever its family."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..memory.memory import Memory
from ..memory.validation import InvalidMemory
from .rotation import Rotary


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """The attention in one of the decoder's layers.

    Attributes:
        index: that layer's number.
        cache_index: the layer of a `MemoryCache` that it reads. Layers that share keys and values share one.
        module, output_projection: their paths in the decoder.
        kv_heads, head_size: as cached. A memory's layers all have one shape, so a smaller head is padded with zeros,
            and fewer heads are repeated.
        value_size: that of the layer's own values.
        scale: of its logits.
        cap: which they approach, by tanh.
        sinks: for each head, a logit that draws attention and gives nothing.
        window: how many tokens it sees, if not all: the last ones or, if it `is_chunked`, those of its own chunk.
    """

    index: int
    cache_index: int
    module: str
    output_projection: str
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    cap: float | None
    sinks: Tensor | None
    window: int | None
    is_chunked: bool
    rotary: Rotary
    device: torch.device

    @property
    def group(self) -> int:
        """The query heads that share a key."""
        return self.heads // self.kv_heads

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether queries see keys, by their positions."""
        is_earlier = keys <= queries
        if not self.window:
            return is_earlier
        return is_earlier & (
            keys >= queries - queries % self.window if self.is_chunked else keys > queries - self.window
        )


@dataclass(frozen=True, eq=False)
class RecurrentLayer:
    """A recurrent or convolutional module, in the decoder's layer `index`.

    Attributes:
        cache_argument: the keyword by which it takes transformers' cache.
        states: an example of each tensor that it keeps there for one sequence, by its name in a `RecurrentState`.
    """

    index: int
    module: str
    cache_argument: str
    states: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Architecture:
    """`is_movable` says that a key can be moved to another position, which absolute positions do not allow."""

    depth: int
    embedding_size: int
    device: torch.device  # these two of the embeddings
    dtype: torch.dtype
    attention: Mapping[int, AttentionLayer]  # by the layer's number
    recurrent: Mapping[int, RecurrentLayer]
    is_movable: bool
    positions: int  # the longest prompt, with its reply

    @cached_property
    def cached(self) -> list[AttentionLayer]:
        """For each layer of a cache, the one that fills it."""
        first_readers: dict[int, AttentionLayer] = {}
        for layer in self.attention.values():
            first_readers.setdefault(layer.cache_index, layer)
        return list(first_readers.values())

    @cached_property
    def compressed(self) -> list[AttentionLayer]:
        """The layers whose cells a memory selects among."""
        return [layer for layer in self.cached if not layer.window]

    @cached_property
    def sliding(self) -> list[AttentionLayer]:
        """The layers of which a memory keeps the last `recent_tokens`, uncompressed."""
        return [layer for layer in self.cached if layer.window]

    @property
    def recent_tokens(self) -> int:
        return max((layer.window or 0 for layer in self.sliding), default=0)

    @cached_property
    def cached_depth(self) -> int:
        """How many layers a token must enter to leave all that is cached of it."""
        return 1 + max([self.cached[-1].index, *self.recurrent])

    def check_memory(self, memory: Memory) -> None:
        """Refuse a memory whose shapes are not this decoder's. Kernels read it by raw addresses."""
        found = {name: tuple(tensor.shape) for name, tensor in memory.state.items()}
        size = memory.slots.shape[-1] * 8 // (memory.levels.bits if memory.levels else 8)
        found["slots"] = (*memory.slots.shape[:-2], size)
        if memory.recent is not None:
            found["recent tokens"] = (*memory.recent.shape[:-2], memory.recent.shape[-1], memory.window)
        expected = self._kv_shapes if memory.carrier == "kv" else {"slots": (self.embedding_size,)}
        for name in sorted(found.keys() | expected.keys()):
            if found.get(name) != expected.get(name):
                raise InvalidMemory(
                    f"This memory does not fit the decoder: the sizes of its {name} are {found.get(name)}, "
                    f"and the decoder's {expected.get(name)}."
                )

    @cached_property
    def _kv_shapes(self) -> dict[str, tuple[int, ...]]:
        def cell_shape(layers: list[AttentionLayer]) -> tuple[int, ...]:
            return len(layers), 2, layers[0].kv_heads, layers[0].head_size

        shapes = {name: tuple(x.shape) for layer in self.recurrent.values() for name, x in layer.states.items()}
        shapes["slots"] = cell_shape(self.compressed)
        if self.sliding:
            shapes["recent tokens"] = (*cell_shape(self.sliding), self.recent_tokens)
        return shapes


def count_positions(config: PreTrainedConfig) -> int:
    """The positions within which the decoder's rotary frequencies stay as they are, so that keys can be stored."""
    positions = config.max_position_embeddings
    settings = getattr(config, "rope_parameters", None) or {}
    for rotary in [settings] if "rope_type" in settings else settings.values():
        kind = rotary.get("rope_type") if isinstance(rotary, dict) else None
        if kind == "yarn":  # configs often keep the length from before the stretch
            positions = max(positions, int(rotary["original_max_position_embeddings"] * (rotary.get("factor") or 1)))
        elif kind == "longrope":
            positions = rotary["original_max_position_embeddings"]
    return positions
