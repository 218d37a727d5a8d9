"""Reading kv memories: each head attends to its own cells, however many it has, and to the text around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .few_tokens import project, weigh
from .memory import Memory
from .rotation import Rotation

# On a CPU, up to this many queries take plain products, which read the cells where they lie. More, and any on an
# accelerator, take the fused kernel, for which cells and text are copied together.
FEW_QUERIES = 1024
DECODING_QUERIES = 16  # up to one token of one row, where the number of operations costs more than their size


@dataclass
class Cells:
    """The cells of each row's memories. Every list has an entry for each head of each layer.

    Where all rows read the same memories, the tensors have one row.
    """

    keys: list[Tensor]  # (rows, cells, head size), turned to where they stand
    values: list[Tensor]
    positions: list[Tensor]  # (rows, cells)
    bias: list[Tensor] | None  # (rows, cells): hides padding, and holds the gates of training
    slots: list[int]  # how many positions each row's memories take
    layers: list[tuple[Tensor, Tensor, Tensor]] | None = None  # of one row: keys, values, and which heads own them

    @classmethod
    def place(cls, placed: Sequence[Sequence[tuple[int, Memory]]], tree: nn.Module, like: Tensor) -> "Cells":
        """Sort the cells of each row's (position, memory) pairs by the head that reads them."""
        entries = [(row, at, memory.to(like.device)) for row, own in enumerate(placed) for at, memory in own]
        routes = [memory.full_routes() for _, _, memory in entries]
        join = partial(torch.cat, dim=-1)
        owners = join([r.owners for r in routes]).flatten().int()
        rows = join([torch.full_like(r.owners, e[0], dtype=torch.int) for r, e in zip(routes, entries, strict=True)])
        positions = join([r.places + at for r, (_, at, _) in zip(routes, entries, strict=True)]).flatten()
        gates = None
        if any(r.gates is not None for r in routes):
            gates = join([torch.zeros_like(r.places) if r.gates is None else r.gates for r in routes]).flatten()

        layers, heads, width = rows.shape
        groups = owners * len(placed) + rows.flatten()
        source, is_real, sizes = _sort(groups, gates, layers * heads, len(placed))
        pool = entries[0][2].slots if len(entries) == 1 else torch.cat([e[2].slots.to(like) for e in entries], dim=-2)
        pool = pool.reshape(-1, pool.shape[-1])
        key_rows = source + source // (heads * width) * (heads * width)  # a layer's values follow its keys
        positions = positions[source]

        def by_head(flat: Tensor, own_sizes: list[int]) -> list[Tensor]:
            return [x.unflatten(0, (len(placed), len(x) // len(placed))) for x in flat.split(own_sizes)]

        # Keys turn a layer at a time, which stays in the processor's cache.
        layer_sizes = [sizes[at : at + heads] for at in range(0, len(sizes), heads)]
        totals = list(map(sum, layer_sizes))
        layered = zip(pool.index_select(0, key_rows).split(totals), positions.split(totals), strict=True)
        layer_keys = [Rotation(tree, at)(own.to(like)) for own, at in layered]
        del layered
        layer_values = pool.index_select(0, key_rows + heads * width).to(like).split(totals)
        keys, values = (
            [x for own, counts in zip(kind, layer_sizes, strict=True) for x in by_head(own, counts)]
            for kind in (layer_keys, layer_values)
        )
        bias = together = None
        if gates is not None or not is_real.all():
            bias = by_head(torch.where(is_real, 0.0 if gates is None else gates[source], -torch.inf), sizes)
        elif len(placed) == 1:
            is_own = owners[source] % heads == torch.arange(heads, device=like.device)[:, None, None]
            ownership = torch.where(is_own, like.new_zeros(()), -torch.inf).split(totals, dim=-1)
            together = list(zip(layer_keys, layer_values, ownership, strict=True))
        slots = [sum(len(memory) for _, memory in own) for own in placed]
        return cls(keys, values, by_head(positions, sizes), bias, slots, together)

    @property
    def nbytes(self) -> int:
        return sum(
            x.nbytes for x in (*self.keys, *self.values, *self.positions, *(own for _, _, own in self.layers or ()))
        )

    def select(self, rows: list[int]) -> "Cells":
        slots = [self.slots[row] for row in rows]
        if len(self.keys[0]) == 1:
            return Cells(self.keys, self.values, self.positions, self.bias, slots, self.layers)
        index = torch.tensor(rows[:1] if len(set(rows)) == 1 else rows, device=self.keys[0].device)
        keys, values, positions, bias = (
            [x.index_select(0, index) for x in heads or ()]
            for heads in (self.keys, self.values, self.positions, self.bias)
        )
        return Cells(keys, values, positions, bias or None, slots)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scaling: float, places: Tensor | None
    ) -> Tensor:
        """`query` is (rows, kv heads, queries, head size); `key`, `value` and `bias` are the text's.

        A query sees the cells before its place in `places` (rows, queries), or all of them without it.
        """
        if self.layers and places is None and len(query) == 1 and query.shape[2] <= DECODING_QUERIES:
            return _all_heads(query[0], key[0], value[0], bias[0], *self.layers[layer], scaling)[None]
        attend: Callable[..., Tensor]
        if query.is_cpu and query.shape[2] <= FEW_QUERIES:
            attend, text = _by_products, torch.add(bias, query @ key.mT, alpha=scaling).unbind(1)
        else:
            attend, text = partial(_fused, bias[:, 0]), key.unbind(1)
        outputs = []
        heads = zip(query.unbind(1), text, value.unbind(1), strict=True)
        for at, (own_query, own_text, own_value) in enumerate(heads, start=layer * len(text)):
            own_bias = None if self.bias is None else self.bias[at][:, None].to(query.dtype)
            if places is not None:
                hidden = self.positions[at][:, None] > places[..., None]
                own_bias = torch.where(hidden, -torch.inf, query.new_zeros(()) if own_bias is None else own_bias)
            keys, values = (x[at].to(query.dtype).expand(len(query), -1, -1) for x in (self.keys, self.values))
            outputs.append(attend(own_query, own_text, own_value, keys, values, own_bias, scaling))
        return torch.stack(outputs, dim=1)


def _sort(groups: Tensor, gates: Tensor | None, heads: int, rows: int) -> tuple[Tensor, Tensor, list[int]]:
    """Lay cells out by group (head × rows + row), each head's rows padded to one length. Shut gates are left out.

    Returns the cell in each spot, whether the spot is real, and each head's number of spots.
    """
    order = groups.argsort(stable=True)
    if gates is not None:
        order = order[gates[order] > -torch.inf]
    counts = torch.bincount(groups[order], minlength=heads * rows)
    widths = counts.view(heads, rows).amax(dim=1).repeat_interleave(rows)
    shifts = (widths.cumsum(0) - widths) - (counts.cumsum(0) - counts)
    spots = torch.arange(len(order), device=order.device) + shifts.repeat_interleave(counts)
    source = order.new_full((int(widths.sum()),), -1).index_copy_(0, spots, order)
    return source.clamp(min=0), source >= 0, (widths[::rows] * rows).tolist()


def _all_heads(
    query: Tensor,
    text_keys: Tensor,
    text_values: Tensor,
    text_bias: Tensor,
    keys: Tensor,
    values: Tensor,
    ownership: Tensor,
    scaling: float,
) -> Tensor:
    """Every head of a layer scores all of its cells at once, and `ownership` hides those of other heads."""
    on_cells = torch.add(ownership, project(query, keys), alpha=scaling)
    weights = torch.cat([on_cells, torch.baddbmm(text_bias, query, text_keys.mT, alpha=scaling)], dim=-1).softmax(-1)
    on_cells, on_text = weights.to(query.dtype).split([len(keys), text_keys.shape[1]], dim=-1)
    return torch.baddbmm(weigh(on_cells.flatten(0, 1), values).view_as(query), on_text, text_values)


def _by_products(
    query: Tensor,
    text_scores: Tensor,
    text_values: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    scaling: float,
) -> Tensor:
    if not keys.shape[1]:
        return torch.bmm(text_scores.softmax(dim=-1).to(query.dtype), text_values)
    scores = torch.baddbmm(query.new_zeros(()) if bias is None else bias, query, keys.mT, alpha=scaling)
    weights = torch.cat([scores, text_scores], dim=-1).softmax(dim=-1).to(query.dtype)
    on_cells, on_text = weights.split([keys.shape[1], text_values.shape[1]], dim=-1)
    return torch.baddbmm(torch.bmm(on_text, text_values), on_cells, values)


def _fused(
    text_bias: Tensor,
    query: Tensor,
    text_keys: Tensor,
    text_values: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    scaling: float,
) -> Tensor:
    bias = (query.new_zeros(()) if bias is None else bias).expand(*query.shape[:2], keys.shape[1])
    keys, values = torch.cat([keys, text_keys], dim=1), torch.cat([values, text_values], dim=1)
    query, keys, values, bias = (x[:, None] for x in (query, keys, values, torch.cat([bias, text_bias], dim=-1)))
    return F.scaled_dot_product_attention(query, keys, values, bias, scale=scaling)[:, 0]
