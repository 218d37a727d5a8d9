"""A prompt as blocks, each of which is read either as text or as memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import accumulate

from ..model.inputs.segments import Tokens, count_slots
from ..model.inputs.vision import Picture
from ..model.memory.memory import Memory

NO_TOKENS = Tokens("", [], [])


class Role(IntEnum):
    """What a block is to the reply. The higher it is, the longer it stays text."""

    EARLIER = 0
    LATEST = 1  # the content of the last user message
    RESULT = 2  # the latest tool results
    INSTRUCTION = 3  # of the last user message; and the opening of the reply
    SYSTEM = 4  # with the tools' schemas


@dataclass(frozen=True, eq=False)
class Block:
    """Text; or else a piece, which the request itself wants as memory: by a `ratio`, or as a given `memory`.

    `is_exact` marks code, a table or JSON, which is never split between memory and text.
    """

    tokens: Tokens
    role: Role = Role.EARLIER
    is_exact: bool = False
    ratio: float | None = None
    memory: Memory | None = None

    @property
    def is_piece(self) -> bool:
        return self.ratio is not None or self.memory is not None

    @property
    def num_tokens(self) -> int:
        return self.memory.num_tokens if self.memory else len(self.tokens.ids)

    @property
    def slots(self) -> int:
        """The positions that it takes, unless room must be made."""
        return len(self.memory) if self.memory else count_slots(self.num_tokens, self.ratio or 1, None)

    @cached_property
    def content(self) -> Sequence[Hashable]:
        """What a cache knows it by: a text's ids, and one key for a piece."""
        if self.memory:
            return [self.memory]
        if isinstance(self.tokens, Picture):
            return [("picture", self.tokens.digest, self.slots)]
        return [("text", self.tokens.text, self.slots)] if self.ratio else self.tokens.ids

    def cut(self, start: int, end: int) -> "Block":
        """The part of it from `start` to `end` in its content."""
        if start == 0 and end == len(self.content):
            return self
        return replace(self, tokens=cut_tokens(self.tokens, start, end))


def cut_tokens(tokens: Tokens, start: int, end: int) -> Tokens:
    first, last = (tokens.starts[at] if at < len(tokens.ids) else len(tokens.text) for at in (start, end))
    return Tokens(tokens.text[first:last], tokens.ids[start:end], [at - first for at in tokens.starts[start:end]])


def merge(blocks: Sequence[Block]) -> Block:
    """Blocks of text as one, which is spared as long as any of them would be."""
    if len(blocks) == 1:
        return blocks[0]
    parts = [block.tokens for block in blocks]
    offsets = accumulate((len(part.text) for part in parts), initial=0)
    starts = [offset + at for part, offset in zip(parts, offsets, strict=False) for at in part.starts]
    tokens = Tokens("".join(part.text for part in parts), [id for part in parts for id in part.ids], starts)
    return Block(tokens, max(block.role for block in blocks), any(block.is_exact for block in blocks))


@dataclass(frozen=True, eq=False)
class Prompt:
    """Its last block is text.

    Attributes:
        may_compress: whether text may become memory to make room. A ratio of 1 forbids it.
        conversation: the same number in every turn of a chat, from its second on.
        reply_opening: how many of the last tokens open the reply, and may be written otherwise in the next turn.
    """

    blocks: list[Block]
    may_compress: bool = True
    conversation: int | None = None
    reply_opening: int = 0

    @cached_property
    def content(self) -> list[Hashable]:
        return [item for block in self.blocks for item in block.content]

    @cached_property
    def ids(self) -> list[int]:
        """Those of its text."""
        return [id for block in self.blocks if not block.is_piece for id in block.tokens.ids]

    @cached_property
    def num_tokens(self) -> int:
        return sum(block.num_tokens for block in self.blocks)
