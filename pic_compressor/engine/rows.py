"""All that the engine does to a cache's tensors: rows join and leave a batch, and what they have read is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache as memoized

import torch
from torch import Tensor

from ..model.attention.architecture import AttentionLayer
from ..model.attention.cache import MemoryCache, Shared
from ..model.attention.rotation import Rotary, Rotation
from ..model.decoder.reader import Reader
from ..model.memory.memory import Memory

LONG_COLUMNS = 256  # a longer prompt becomes shared cells, so that no other row is padded to its length


@dataclass(eq=False)
class ReplyRow:
    """Where a reply's own tokens are now: the last columns of `row`. It reads the first context of each `shared`."""

    cache: MemoryCache
    row: int
    shared: list[Shared]


def remember(reader: Reader, fingerprint: str, cache: MemoryCache, row: int, positions: range) -> Memory:
    """The row's own tokens at `positions`, which are the last that it has read, as a memory that keeps every cell."""
    held = cache.positions[row]
    columns = ((held >= positions.start) & (held < positions.stop)).nonzero()[:, 0]
    architecture, in_tokens = reader.architecture, cache.in_tokens(cache.positions)[row]

    @memoized
    def turn_back(rotary: Rotary, slides: bool) -> Rotation:
        return rotary.by(-(in_tokens if slides else held)[columns])

    def cells(layer: AttentionLayer) -> Tensor:
        tokens = cache.layers[layer.cache_index]
        keys, values = (x[row].index_select(1, columns.to(x.device)) for x in (tokens.keys, tokens.values))
        return torch.stack([turn_back(layer.rotary, bool(layer.window))(keys), values]).to(held.device)

    count, window = len(positions), architecture.recent_tokens
    return Memory(
        slots=torch.stack(list(map(cells, architecture.compressed))),
        salience=torch.zeros(count),
        spans=[(0, 0)] * count,
        num_tokens=count,
        decoder_name=reader.name,
        fingerprint=fingerprint,
        recent=torch.stack([cells(layer)[..., -window:, :] for layer in architecture.sliding]) if window else None,
        window=window,
        state={name: tensor.clone() for name, tensor in cache.rows[row].state.items()},
        position=None if reader.can_move else int(in_tokens[columns[0]]),
    )


def can_crop(memory: Memory) -> bool:
    """Sliding and recurrent layers keep nothing from which to go on at an earlier token."""
    return memory.recent is None and not memory.state


def without_end(memory: Memory) -> Memory:
    """The memory with next to nothing of what sliding and recurrent layers held, for where much else follows it."""
    recent = None if memory.recent is None else memory.recent[..., -1:, :].clone()
    state = {name: tensor.new_zeros(()).expand(tensor.shape) for name, tensor in memory.state.items()}
    return replace(memory, recent=recent, state=state)


def held_bytes(memory: Memory) -> int:
    return memory.nbytes - sum(tensor.nbytes for tensor in memory.state.values() if not any(tensor.stride()))


def crop(memory: Memory, count: int) -> Memory:
    """The first tokens of what `remember` gave."""
    memory = memory.dequantize()
    slots, spans = memory.slots[..., :count, :].clone(), memory.spans[:count]
    return replace(memory, slots=slots, salience=memory.salience[:count], spans=spans, num_tokens=count)


def rows_after(prompt: MemoryCache, count: int) -> list[ReplyRow]:
    """Rows for `count` replies, from a cache of one row that has read their prompt."""
    if count > 1 or prompt.positions.shape[1] > LONG_COLUMNS:
        prompt = prompt.fork([0] * count)
    return [ReplyRow(prompt, row, prompt.shared) for row in range(count)]


def join(reply_rows: Sequence[ReplyRow]) -> MemoryCache:
    """Move the rows into one new cache, in order. Own tokens are padded on the left, to the longest row's."""
    shared = list({id(cells): cells for reply_row in reply_rows for cells in reply_row.shared}.values())
    rows = []
    for number, reply_row in enumerate(reply_rows, 1):
        # Where the cells are another's, a row has an empty context to itself, and so adds no reader to any page.
        contexts = tuple(0 if any(cells is read for read in reply_row.shared) else number for cells in shared)
        held = reply_row.cache.rows[reply_row.row]
        rows.append(held.continued(contexts))
    widened = [replace(cells, ends=[cells.ends[0], *[0] * len(reply_rows)]) for cells in shared]
    first = reply_rows[0].cache
    cache = MemoryCache(len(first.layers), rows, widened, first.positions.device)
    _copy_tokens(reply_rows, cache)
    for row, reply_row in enumerate(reply_rows):
        reply_row.cache, reply_row.row = cache, row
    return cache


def _copy_tokens(reply_rows: Sequence[ReplyRow], cache: MemoryCache) -> None:
    counts = torch.stack([each.cache.positions[each.row].isfinite().sum() for each in reply_rows]).tolist()
    filled = [
        (row, reply_row, count) for row, (reply_row, count) in enumerate(zip(reply_rows, counts, strict=True)) if count
    ]
    if not filled:
        return
    cache.positions = cache.positions.new_full((len(reply_rows), max(counts)), torch.inf)
    for row, reply_row, count in filled:
        cache.positions[row, -count:] = reply_row.cache.positions[reply_row.row, -count:]
    for depth, layer in enumerate(cache.layers):
        like = filled[0][1].cache.layers[depth].keys
        keys, values = like.new_zeros(2, len(reply_rows), like.shape[1], max(counts), like.shape[3])
        for row, reply_row, count in filled:
            old = reply_row.cache.layers[depth]
            keys[row, :, -count:] = old.keys[reply_row.row, :, -count:]
            values[row, :, -count:] = old.values[reply_row.row, :, -count:]
        layer.hold(keys, values)
