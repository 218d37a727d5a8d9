"""Runs a frozen model over any mix of text and memory, and then over several branches that share it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import Packing, Pass
from .cells import Cells
from .decoder import share_layers
from .few_tokens import split
from .fingerprint import weights_state
from .memory import Memory

Part = list[int] | Memory
TRUNK = 0
PADDING = -1


@dataclass
class Past:
    """What has been read, in any order: a token sees the earlier `positions` of the trunk and of its own branch."""

    keys: Sequence[Tensor]  # for each layer, (rows, kv heads, width, head size)
    values: Sequence[Tensor]
    positions: Tensor  # (rows, width)
    branches: Tensor  # (rows, width)
    cells: Cells | None = None  # kv memories, which belong to the trunk

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    def lengths(self) -> list[int]:
        tokens = (self.branches == TRUNK).sum(dim=1).tolist()
        return list(map(sum, zip(tokens, self.cells.slots, strict=True))) if self.cells else tokens

    def select(self, rows: list[int]) -> "Past":
        if rows == list(range(len(self.positions))):
            return self
        index = torch.tensor(rows, device=self.positions.device)
        keys, values = ([x.index_select(0, index) for x in states] for states in (self.keys, self.values))
        return Past(keys, values, self.positions[index], self.branches[index], self.cells and self.cells.select(rows))


class Reader:
    """Not a module, so that nothing which walks a model to train, adapt or save it finds the frozen weights."""

    def __init__(self, model: PreTrainedModel, sink_ids: list[int], layers: int | None = None) -> None:
        self.model, self.sink_ids = model, sink_ids
        self.layers = share_layers(model, layers)
        self.head_size: int = self.layers.layers[0].self_attn.head_dim
        self._sink: tuple[object, Past] | None = None

    def tensor(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.model.device)

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def head(self) -> nn.Module:
        return split(copy.copy(self.model.get_output_embeddings()))

    def sink(self) -> Past:
        """The sink's keys and values, computed once for each state of the weights."""
        state, cached = weights_state(self.model), self._sink
        if cached is None or cached[0] != state:
            ids = self.sink_ids
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.model.device.type, enabled=False):
                run, positions = (
                    Pass(Packing([len(ids)], self.model.device), keep_states=True),
                    self.tensor(range(len(ids))),
                )
                run.fill(self.layers, self.embed(self.tensor(ids)), positions)
                cached = self._sink = state, Past(run.keys, run.values, positions[None], positions[None] * TRUNK)
        return cached[1]

    def read(self, rows: Sequence[Sequence[Part]]) -> Past:
        """Read each row's parts in order, in one pass. Rows that all start with the sink reuse its states."""
        sink = self.sink()
        has_sink = all(row and isinstance(row[0], list) and row[0][: sink.width] == self.sink_ids for row in rows)
        start = sink.width if has_sink else 0
        embeddings: list[Tensor] = []
        positions: list[list[int]] = [[] for _ in rows]
        placed: list[list[tuple[int, Memory]]] = [[] for _ in rows]
        for row, parts in enumerate(rows):
            at = 0
            for part in parts:
                if isinstance(part, Memory) and part.carrier == "kv":
                    placed[row].append((at, part))
                else:
                    skip = max(start - at, 0)
                    embeddings.append(
                        self.embed(self.tensor(part[skip:])) if isinstance(part, list) else part.embeddings
                    )
                    positions[row].extend(range(at + skip, at + len(part)))
                at += len(part)

        keys, values = ([x[:, :, :start].expand(len(rows), -1, -1, -1) for x in s] for s in (sink.keys, sink.values))
        spots = sink.positions[:, :start].expand(len(rows), -1)
        cells = Cells.place(placed, self.layers, sink.values[0]) if any(placed) else None
        past = Past(keys, values, spots, spots * TRUNK, cells)
        packed = [position for row in positions for position in row]
        if not packed:
            return past
        inputs = torch.cat([e.to(self.model.device, self.model.dtype) for e in embeddings])
        run, spots, branches = self._pass(past, list(map(len, positions)), packed, [TRUNK] * len(packed), cells is None)
        run.places = spots[:, start:]
        run.fill(self.layers, inputs, self.tensor(packed))
        return Past(run.keys, run.values, spots, branches, cells)

    def extend(
        self, past: Past, embeddings: Tensor, lengths: list[int], positions: list[int], branches: list[int]
    ) -> tuple[Tensor, Past]:
        """Read packed `embeddings`, `lengths[r]` of them in row r. Returns their last states, and the longer past."""
        run, all_positions, all_branches = self._pass(past, lengths, positions, branches, causal=False)
        hidden = run.run(self.layers, embeddings, self.tensor(positions))
        return hidden, Past(run.keys, run.values, all_positions, all_branches, past.cells)

    def _pass(
        self, past: Past, lengths: list[int], positions: list[int], branches: list[int], causal: bool
    ) -> tuple[Pass, Tensor, Tensor]:
        """A pass after `past`, with the positions and branches of both.

        `causal` promises one trunk that sees all of the past, and spares the mask.
        """
        packing = Packing(lengths, self.model.device)
        own_positions, own_branches = packing.pad(self.tensor(positions)), packing.pad(self.tensor(branches), PADDING)
        all_positions = torch.cat([past.positions, own_positions], dim=1)
        all_branches = torch.cat([past.branches, own_branches], dim=1)
        visible = None
        if not causal:
            related = (all_branches[:, None] == TRUNK) | (all_branches[:, None] == own_branches[..., None])
            visible = related & (all_positions[:, None] <= own_positions[..., None])
        run = Pass(packing, past.keys, past.values, visible, keep_states=True, cells=past.cells)
        return run, all_positions, all_branches
