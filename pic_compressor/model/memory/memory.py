"""A compressed text, and its file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..portable import Portable
from .quantization import Levels
from .tensor_file import read_tensors, write_tensors
from .validation import STATE_PREFIX, InvalidMemory, check_tensors

MEMORY_VERSION = 4
ROUTE_NAMES = ("owners", "places", "scores")

RecurrentState = Mapping[str, Tensor]  # what a decoder's recurrent and convolutional layers hold for one sequence


@dataclass(frozen=True, eq=False)
class Routes:
    """Where each cell of a kv memory belongs. A cell is one key and its value; every tensor is (layers, heads, slots).

    Attributes:
        owners: the head that reads the cell, as layer × kv heads + head.
        places: its position, in slots from the memory's start; a fraction, as several tokens share a slot.
        scores: how much it was worth keeping, by which a memory is compressed again.
        gates: in training only, what is added to its attention logit.
    """

    owners: Tensor
    places: Tensor
    scores: Tensor
    gates: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.owners, self.places, self.scores, self.gates) if x is not None]

    @classmethod
    def join(cls, parts: Sequence["Routes"]) -> "Routes":
        with torch.autocast(parts[0].scores.device.type, enabled=False):  # which in bfloat16 refuses float16
            return cls(*(torch.cat(same, dim=-1) for same in zip(*(part.tensors for part in parts), strict=True)))

    def split(self, widths: list[int]) -> list["Routes"]:
        pieces = zip(*(x.split(widths, dim=-1) for x in self.tensors), strict=True)
        return [Routes(*(x.clone(memory_format=torch.contiguous_format) for x in piece)) for piece in pieces]

    def to(self, device: torch.device) -> "Routes":
        return Routes(*(x.to(device) for x in self.tensors))


@dataclass(frozen=True, eq=False, repr=False)
class Memory(Portable):
    """Slots that one decoder reads in place of a text. They hold no sink and no position, so memories join freely.

    Attributes:
        slots: (layers, 2, kv heads, slots, head size) for `kv`; (slots, hidden) for `embeddings`.
        salience: (slots,), the salience of each slot's most salient token.
        spans: each slot's (start, end) in the text's characters. Joined memories count as if their texts were joined.
        num_tokens: the length of the text, in tokens.
        decoder_name, fingerprint: the decoder that reads it.
        routes: which head reads each key and value, and where. Without them, each is read where it lies in `slots`.
        levels: after `quantize`, what the codes in `slots` stand for.
        recent: for a decoder with sliding layers, their keys and values of the text's last tokens, uncompressed:
            (sliding layers, 2, kv heads, tokens, head size). `slots` then are of the other layers alone.
        window: the most tokens that those layers see.
        state: for a decoder with recurrent or convolutional layers, what they held at the text's end.
        position: for a decoder with absolute positions, where the text started. The memory is read only there.
        compressor_name, compressor_digest: those of the model that wrote it; None if that is not known.
    """

    slots: Tensor
    salience: Tensor
    spans: list[tuple[int, int]]
    num_tokens: int
    decoder_name: str
    fingerprint: str
    routes: Routes | None = None
    levels: Levels | None = None
    recent: Tensor | None = None
    window: int = 0
    state: RecurrentState = field(default_factory=dict)
    position: int | None = None
    compressor_name: str | None = None
    compressor_digest: str | None = None

    @property
    def carrier(self) -> str:
        return "embeddings" if self.slots.dim() == 2 else "kv"

    @property
    def is_even(self) -> bool:
        """Whether every head holds one cell for each slot, as stock engines need. `compress(even=True)` makes it so."""
        if self.routes is None:
            return True
        layers, heads, slots = self.routes.owners.shape
        return bool((self.routes.owners.flatten().long().bincount(minlength=layers * heads) == slots).all())

    @property
    def text_positions(self) -> int:
        """Its length for layers that count the text's tokens. An excerpt keeps all `recent` ones of its memory."""
        return max(self.num_tokens, 0 if self.recent is None else self.recent.shape[-2])

    @property
    def embeddings(self) -> Tensor:
        """(slots, hidden)"""
        return self._slots_of("embeddings")

    @property
    def keys(self) -> Tensor:
        """(layers, kv heads, slots, head size), before the rotary embedding"""
        return self._slots_of("kv")[:, 0]

    @property
    def values(self) -> Tensor:
        """(layers, kv heads, slots, head size)"""
        return self._slots_of("kv")[:, 1]

    @property
    def nbytes(self) -> int:
        """The bytes that the decoder reads: the slots, with their routes and scales."""
        beside = [*(self.routes.tensors if self.routes else ()), *(self.levels.tensors.values() if self.levels else ())]
        uncompressed = [*self.state.values(), *([] if self.recent is None else [self.recent])]
        return sum(tensor.nbytes for tensor in (self.slots, *beside, *uncompressed))

    def quantize(self, bits: int) -> "Memory":
        """The memory in 8 or 4 bits a number, in which it is saved and read. Joining or shrinking it gives floats.

        Its `recent` tokens and its `state` are kept in 16 bits.

        Example:
            >>> model.compress(text).quantize(4).save("report.memory")
        """
        if self.levels and self.levels.bits == bits:
            return self
        codes, levels = Levels.encode(self.dequantize().slots.detach(), self._owners, bits)
        recent = None if self.recent is None else _halved(self.recent)
        state = {name: _halved(tensor) for name, tensor in self.state.items()}
        return replace(self, slots=codes, levels=levels, recent=recent, state=state)

    def dequantize(self) -> "Memory":
        """A quantised memory in float32, and any other as it is."""
        return replace(self, slots=self.levels.decode(self.slots, self._owners), levels=None) if self.levels else self

    @property
    def _owners(self) -> Tensor | None:
        return self.full_routes().owners if self.carrier == "kv" else None

    def full_routes(self) -> Routes:
        """A kv memory's routes, spelt out where it has none."""
        if self.routes:
            return self.routes
        layers, heads, slots = shape = self.slots[:, 0].shape[:3]
        owners = torch.arange(layers * heads, dtype=torch.short).view(layers, heads, 1)
        parts = owners, torch.arange(slots, dtype=torch.float32), self.salience.half()
        return Routes(*(x.to(self.slots.device).expand(shape) for x in parts))

    def _slots_of(self, carrier: str) -> Tensor:
        if self.carrier != carrier:
            raise AttributeError(f"Only a memory of the {carrier} carrier has that; this one is {self.carrier}.")
        return self.dequantize().slots

    def __len__(self) -> int:
        return len(self.spans)

    def __repr__(self) -> str:
        return f"Memory({self.carrier}, {len(self)} slots for {self.num_tokens} tokens, {self.decoder_name})"

    def __add__(self, other: "Memory") -> "Memory":
        return Memory.join([self, other]) if isinstance(other, Memory) else NotImplemented

    @staticmethod
    def join(memories: Sequence["Memory"]) -> "Memory":
        """The memories end to end, as `+` joins two, in one copy. Of recurrent states, the last is kept."""
        first = memories[0]
        for other in memories:
            other.check_decoder(first.decoder_name, first.fingerprint)
            if other.carrier != first.carrier:
                raise ValueError("A kv and an embeddings memory cannot be joined. Pass them to ask() in a list.")
        if any(a.position is not None and a.position + a.num_tokens != b.position for a, b in pairwise(memories)):
            raise ValueError(
                f"{first.decoder_name} has absolute positions, so its memories cannot be joined. "
                "Compress the texts as one."
            )
        memories = [memory.to(first.slots.device).dequantize() for memory in memories]
        routes = None
        if any(memory.routes for memory in memories):
            placed = zip((m.full_routes() for m in memories), accumulate(map(len, memories), initial=0), strict=False)
            routes = Routes.join([replace(part, places=part.places + at) for part, at in placed])
        shifts = zip(memories, accumulate((m.spans[-1][1] for m in memories), initial=0), strict=False)
        recent = [memory.recent for memory in memories if memory.recent is not None]
        has_one_writer = len({memory.compressor_digest for memory in memories}) == 1
        return replace(
            first,
            slots=torch.cat([memory.slots for memory in memories], dim=-2),
            salience=torch.cat([memory.salience for memory in memories]),
            spans=[(start + shift, end + shift) for memory, shift in shifts for start, end in memory.spans],
            num_tokens=sum(memory.num_tokens for memory in memories),
            routes=routes,
            levels=None,
            recent=last_tokens(recent, first.window) if recent else None,
            state=memories[-1].state,
            compressor_name=first.compressor_name if has_one_writer else None,
            compressor_digest=first.compressor_digest if has_one_writer else None,
        )

    def to(self, *args: Any, **kwargs: Any) -> "Memory":
        """The memory on another device or in another dtype, as `Tensor.to` takes them. Codes stay codes."""
        if self.levels:
            slots = self.slots.to(self.levels.peaks.to(*args, **kwargs).device)
        else:
            slots = self.slots.to(*args, **kwargs)
        routes, levels = self.routes and self.routes.to(slots.device), self.levels and self.levels.to(slots.device)
        recent = None if self.recent is None else self.recent.to(*args, **kwargs)
        state = {name: tensor.to(*args, **kwargs) for name, tensor in self.state.items()}
        return replace(self, slots=slots, routes=routes, levels=levels, recent=recent, state=state)

    def check_decoder(self, name: str, fingerprint: str) -> None:
        if not same_decoder(self.fingerprint, fingerprint):
            raise ValueError(
                f"This memory was made for the decoder {self.decoder_name} ({self.fingerprint[:8]}), and "
                f"{name} ({fingerprint[:8]}) differs in weights, adapters, tokenizer or rotary settings. "
                "Compress the text again."
            )

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"slots": self.slots, "salience": self.salience, "spans": torch.tensor(self.spans)}
        if self.routes:
            tensors |= {name: getattr(self.routes, name) for name in ROUTE_NAMES}
        if self.levels:
            tensors |= {**self.levels.tensors, "bits": torch.tensor(self.levels.bits)}
        if self.recent is not None:
            tensors |= {"recent": self.recent, "window": torch.tensor(self.window)}
        if self.position is not None:
            tensors["position"] = torch.tensor(self.position)
        return tensors | {STATE_PREFIX + name: tensor for name, tensor in self.state.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], num_tokens: int, decoder_name: str, fingerprint: str) -> "Memory":
        """The inverse of `tensors`. Raises `InvalidMemory` if they do not fit together."""
        check_tensors(tensors, num_tokens)
        return cls(
            slots=tensors["slots"],
            salience=tensors["salience"].float(),
            spans=[(start, end) for start, end in tensors["spans"].tolist()],
            num_tokens=num_tokens,
            decoder_name=decoder_name,
            fingerprint=fingerprint,
            routes=_routes_of(tensors),
            levels=Levels.from_tensors(tensors),
            recent=tensors.get("recent"),
            window=int(tensors.get("window", 0)),
            state={name.removeprefix(STATE_PREFIX): x for name, x in tensors.items() if name.startswith(STATE_PREFIX)},
            position=int(tensors["position"]) if "position" in tensors else None,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. A file already at `path` is replaced only once the new one is whole."""
        facts = {"num_tokens": str(self.num_tokens), "decoder": self.decoder_name, "fingerprint": self.fingerprint}
        writer = {"compressor": self.compressor_name, "compressor_digest": self.compressor_digest}
        facts |= {name: value for name, value in writer.items() if value}
        write_tensors(path, "memory", MEMORY_VERSION, (self.tensors(), facts))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Memory":
        """Read what `save` wrote. `model.load_memory` also checks that it is for that model's decoder."""
        tensors, facts = read_tensors(path, "memory", MEMORY_VERSION)
        try:
            memory = cls.from_tensors(tensors, int(facts["num_tokens"]), facts["decoder"], facts["fingerprint"])
        except KeyError as error:
            raise InvalidMemory(f"{path} is damaged: it does not give its {error}.") from error
        except ValueError as error:
            raise InvalidMemory(f"{path} is damaged: {error}.") from error
        return replace(
            memory, compressor_name=facts.get("compressor"), compressor_digest=facts.get("compressor_digest")
        )


def same_decoder(first: str, second: str) -> bool:
    """Whether two fingerprints agree in either of their digests."""
    return not set(first.split("-")).isdisjoint(second.split("-"))


def _routes_of(tensors: dict[str, Tensor]) -> Routes | None:
    if "owners" not in tensors:
        return None
    return Routes(tensors["owners"], tensors["places"].float(), tensors["scores"])


def _halved(tensor: Tensor) -> Tensor:
    """In bfloat16, whose range is float32's, unless it has 16 bits already."""
    return tensor.detach() if tensor.element_size() == 2 else tensor.detach().bfloat16()


def last_tokens(pieces: Sequence[Tensor], count: int) -> Tensor:
    """The last `count` of (..., tokens, head size) pieces, end to end, in a tensor of their own."""
    kept: list[Tensor] = []
    for piece in reversed(pieces):
        if count > 0:
            kept.insert(0, piece[..., -count:, :])
            count -= piece.shape[-2]
    return torch.cat(kept, dim=-2)
