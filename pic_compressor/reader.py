"""Runs a frozen model over any mix of text and memory, and then over several branches that share it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .attention import Packing, Pass
from .backbone import Rotation, share_layers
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

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    def lengths(self) -> list[int]:
        return (self.branches == TRUNK).sum(dim=1).tolist()

    def select(self, rows: list[int]) -> "Past":
        if rows == list(range(len(self.positions))):
            return self
        index = torch.tensor(rows, device=self.positions.device)
        keys, values = ([x.index_select(0, index) for x in states] for states in (self.keys, self.values))
        return Past(keys, values, self.positions[index], self.branches[index])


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
                run.run(self.layers, self.embed(self.tensor(ids)), positions)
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

        past = self._place(sink, start, placed)
        packed = [position for row in positions for position in row]
        if not packed:
            return past
        inputs = torch.cat([e.to(self.model.device, self.model.dtype) for e in embeddings])
        lengths = [len(row) for row in positions]
        return self.extend(past, inputs, lengths, packed, [TRUNK] * len(packed), causal=not any(placed))[1]

    def _place(self, sink: Past, start: int, placed: list[list[tuple[int, Memory]]]) -> Past:
        """`start` tokens of the sink, then each row's kv slots with their keys turned to where they stand."""
        spots = [[*range(start), *(at + i for at, memory in row for i in range(len(memory)))] for row in placed]
        positions = pad_sequence([self.tensor(row) for row in spots], batch_first=True, padding_value=PADDING)
        branches = positions.clamp(max=TRUNK)
        if not any(placed):
            keys, values = (
                [x[:, :, :start].expand(len(placed), -1, -1, -1) for x in s] for s in (sink.keys, sink.values)
            )
            return Past(keys, values, positions, branches)

        def gather(head: Tensor, slots: list[Tensor]) -> Tensor:
            padding = positions.shape[1] - start - sum(s.shape[1] for s in slots)
            blank = head.new_zeros(head.shape[1], padding, head.shape[3])
            return torch.cat([head[0, :, :start], *(s.to(head) for s in slots), blank], dim=1)

        def stack(rows: list[Tensor]) -> Tensor:
            return rows[0][None] if len(rows) == 1 else torch.stack(rows)

        # Layer by layer, so that the work stays in the processor's cache. The sink's keys are already in place.
        rotation = Rotation(self.layers, (positions * (positions >= start))[:, None])
        layered = [[(memory.keys.unbind(), memory.values.unbind()) for _, memory in row] for row in placed]
        keys, values = (
            [stack([gather(head, [m[kind][i] for m in row]) for row in layered]) for i, head in enumerate(heads)]
            for kind, heads in enumerate((sink.keys, sink.values))
        )
        return Past([rotation(x) for x in keys], values, positions, branches)

    def extend(
        self,
        past: Past,
        embeddings: Tensor,
        lengths: list[int],
        positions: list[int],
        branches: list[int],
        causal: bool = False,
    ) -> tuple[Tensor, Past]:
        """Read packed `embeddings`, `lengths[r]` of them in row r. Returns their last states, and the longer past.

        `causal` promises one trunk that sees all of the past, and spares the mask.
        """
        packing, packed_positions = Packing(lengths, self.model.device), self.tensor(positions)
        own_positions, own_branches = packing.pad(packed_positions), packing.pad(self.tensor(branches), PADDING)
        all_positions = torch.cat([past.positions, own_positions], dim=1)
        all_branches = torch.cat([past.branches, own_branches], dim=1)
        visible = None
        if not causal:
            related = (all_branches[:, None] == TRUNK) | (all_branches[:, None] == own_branches[..., None])
            visible = related & (all_positions[:, None] <= own_positions[..., None])
        run = Pass(packing, past.keys, past.values, visible, keep_states=True)
        hidden = run.run(self.layers, embeddings, packed_positions)
        return hidden, Past(run.keys, run.values, all_positions, all_branches)
