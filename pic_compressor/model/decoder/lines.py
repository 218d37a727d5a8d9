"""What one row puts through the layers: its ids and embeddings, with their positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeGuard

from ..attention.cache import PlacedPart
from ..inputs.layout import Part, Text
from ..memory.memory import Memory, RecurrentState


def is_kv(part: Part) -> TypeGuard[Memory]:
    return isinstance(part, Memory) and part.carrier == "kv"


@dataclass(frozen=True)
class Line:
    """`positions` and `wanted` have an entry for each token of the `pieces`.

    A kv memory has no tokens here, as its cells are in the cache already. If it has a recurrent state, `restarts` gives
    that after the number of tokens before it.
    """

    pieces: list[Text] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    wanted: list[bool] = field(default_factory=list)
    restarts: list[tuple[int, RecurrentState]] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Sequence[PlacedPart], keep: int | None) -> "Line":
        """The states of the last `keep` given tokens are wanted, or of all."""
        line = cls()
        for position, part, is_given in parts:
            if not is_kv(part):
                line.pieces.append(part.embeddings if isinstance(part, Memory) else part)
                line.positions.extend(range(position, position + len(part)))
                line.wanted.extend([is_given] * len(part))
            elif part.state:
                line.restarts.append((len(line), part.state))
        if keep is not None:
            given = [at for at, is_given in enumerate(line.wanted) if is_given]
            for at in given[: max(len(given) - keep, 0)]:
                line.wanted[at] = False
        return line

    def __len__(self) -> int:
        return len(self.positions)

    def starts_with(self, ids: list[int]) -> bool:
        """Whether these come first, and none of their states is wanted."""
        first = self.pieces[0] if self.pieces else None
        is_same = isinstance(first, list) and first[: len(ids)] == ids
        return is_same and self.positions[0] == 0 and not any(self.wanted[: len(ids)])

    def __getitem__(self, columns: slice) -> "Line":
        start, stop, _ = columns.indices(len(self))
        firsts = accumulate(map(len, self.pieces), initial=0)
        cut = [piece[max(start - at, 0) : max(stop - at, 0)] for piece, at in zip(self.pieces, firsts, strict=False)]
        restarts = [(at - start, state) for at, state in self.restarts if start <= at <= stop]
        return Line([piece for piece in cut if len(piece)], self.positions[columns], self.wanted[columns], restarts)
