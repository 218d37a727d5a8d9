"""What a model carries from one token to the next."""

from dataclasses import dataclass

from torch import Tensor

from .heavy_hitters import Counts


@dataclass
class BrillmCsState:
    """One row a text. Its size does not depend on how much was read. `forward` updates it in place."""

    memory: Tensor  # (B, memory_size)
    signal: Tensor  # (B, hidden_size): z, as last read from the memory
    node: Tensor  # (B,): the last token, or -1
    length: Tensor  # (B,): tokens read, without padding
    counts: Counts | None
    layout: tuple  # the settings of the model that made it
    columns: int = 0  # tokens read, with padding

    is_compileable = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.memory, self.signal, self.node, self.length, *(self.counts or ())))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep these rows, in this order."""
        rows = rows.to(self.node.device)
        self.memory, self.signal = self.memory[rows], self.signal[rows]
        self.node, self.length = self.node[rows], self.length[rows]
        if self.counts is not None:
            self.counts = Counts(*(tensor[rows] for tensor in self.counts))
