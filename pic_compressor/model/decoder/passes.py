"""One pass of new tokens through a decoder, reading and filling a cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.cache import MemoryCache
from ..attention.packing import Packing
from ..attention.recurrent import Restarts

Observer = Callable[[int, Tensor, Tensor], None]  # a layer's number, its input, and that input as its attention gets it
Adapter = Callable[[str, Tensor, Tensor], Tensor]  # a projection's output, from its path, input and plain output

may_compile = ContextVar("may_compile", default=True)  # whether a GPU may compile passes, and record them


@contextmanager
def compiling_unless(is_disabled: bool | None) -> Iterator[None]:
    """Applies `generate`'s `disable_compile` to all of this thread's passes within."""
    token = may_compile.set(may_compile.get() and not is_disabled)
    try:
        yield
    finally:
        may_compile.reset(token)


@dataclass(eq=False)
class Pass:
    """`packing.lengths[r]` tokens join row r of `cache`. Their tensors are packed: (tokens, ...), with no padding.

    Attributes:
        positions: a token sees what stands at or before its own.
        wanted: the indices of the tokens whose last states are returned; by default all. With none, the pass ends
            once the cache is filled.
        depth: how many layers the tokens pass through, before the final norm; by default all.
        is_normed: False leaves that norm out.
        observe: is called in each of those layers.
        queries: if given, it takes each layer's, as (tokens, heads, head size), by the layer's number.
        adapter: acts on every projection, in place of the cache's own.
        visible: (rows, width, the row's columns with these), says instead which of a row's own tokens they see.
        branches: with them, a token sees only those of its own number, or of 0.
        firsts: each row's first new position, if that may precede shared cells.
        restarts: for each row, the recurrent states of the memories among its tokens.
        ahead: the columns that are known to follow.
    """

    cache: MemoryCache
    packing: Packing
    positions: Tensor
    wanted: Tensor | None = None
    depth: int | None = None
    is_normed: bool = True
    observe: Observer | None = None
    queries: dict[int, Tensor] | None = None
    adapter: Adapter | None = None
    visible: Tensor | None = None
    branches: Tensor | None = None
    firsts: Sequence[float] = ()
    restarts: Sequence[Restarts] = ()
    ahead: int = 0

    def __post_init__(self) -> None:
        new_columns = self.packing.pad(self.positions.float(), torch.inf)
        self.cache.positions = torch.cat([self.cache.positions, new_columns], dim=1)

    @property
    def needs_states(self) -> bool:
        return self.wanted is None or len(self.wanted) > 0

    def is_amid(self, number: int) -> bool:
        """Whether a token precedes a memory among the cache's `shared[number]`."""
        ends, rows = self.cache.shared[number].ends, self.cache.rows
        return any(first < ends[row.contexts[number]] for first, row in zip(self.firsts, rows, strict=False))
