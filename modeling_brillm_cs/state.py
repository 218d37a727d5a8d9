"""What a model carries from one token to the next."""

from dataclasses import dataclass

from torch import Tensor

from .count_sketch import CountSketch
from .heavy_hitters import Counts


@dataclass
class BrillmCsState:
    """One row a text. Its size does not depend on how much was read. `forward` updates it in place."""

    memory: Tensor  # (B, memory_size)
    signal: Tensor  # (B, signal): z, as last read from the memory
    recent: Tensor  # (B, prior_order - 1): the last tokens, oldest first, or -1
    length: Tensor  # (B,): tokens read, without padding
    counts: Counts | CountSketch | None
    layout: tuple  # the settings of the model that made it
    columns: int = 0  # tokens read, with padding

    is_compileable = False
    is_linear = (False,)  # It knows its length. transformers 5.24 asks this of each layer of a cache.

    @property
    def nbytes(self) -> int:
        parts = self.memory, self.signal, self.recent, self.length, self.counts
        return sum(part.nbytes for part in parts if part is not None)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep these rows, in this order."""
        rows = rows.to(self.length.device)
        self.memory, self.signal = self.memory[rows], self.signal[rows]
        self.recent, self.length = self.recent[rows], self.length[rows]
        if self.counts is not None:
            self.counts = self.counts.select(rows)
