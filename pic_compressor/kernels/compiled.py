"""Hands passes and logits to the kernels."""

import functools
import sys
import threading
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np
import torch
from torch import Tensor

from ..model.attention.cache import MemoryCache
from ..model.attention.pages import Pages
from ..model.decoder.layers import Stack
from ..model.decoder.passes import Observer, Pass
from .attention import block_tokens, desk_words
from .byte_products import CODE_WORDS, GROUP
from .layers import ATTEND, CHUNK, DONE, PRODUCT_WORDS, STAGES, run_thread, run_threads
from .low_rank import MOST_TERMS
from .packed import PackedFactors, PackedWeights, address, allocate
from .products import LINE, ROWS
from .records import Job, PageTable
from .vectors import LANES, settings

ITEMS_EACH = 4  # of attention for each thread, below which heads are cut into parts
NO_JOB = Job(*[0] * len(Job._fields))

_pool = threading.Lock()  # not every pool of Numba's takes two callers at once
_scratches = threading.local()


class CompiledStack:
    """Stands in for a `Stack`'s layers and head where no gradient is needed."""

    def __init__(self, stack: Stack, bits: int) -> None:
        self.weights, self.depth = PackedWeights(stack, bits), len(stack.layers)
        self._tables: WeakKeyDictionary[MemoryCache, tuple[np.ndarray, list[Tensor]]] = WeakKeyDictionary()
        self._factors: WeakKeyDictionary[MemoryCache, PackedFactors] = WeakKeyDictionary()

    def head(self, states: Tensor) -> Tensor:
        own, tokens = self.weights, len(states)
        inputs = torch.nn.functional.pad(states.float(), (0, 0, 0, -tokens % ROWS)).contiguous()
        logits = inputs.new_empty(tokens, own.head_panels * LANES)
        codes = inputs.new_zeros(inputs.numel() // GROUP * CODE_WORDS)
        job = NO_JOB._replace(tokens=tokens, inputs=address(inputs), activated=address(logits), codes=address(codes))
        self._launch(job, True, own.head, own.head_panels)
        return logits[:, : own.vocabulary]

    def run(
        self, run: Pass, depth: int, hidden: Tensor, wanted: Tensor | None, observe: Observer | None, ahead: int
    ) -> Tensor:
        """As `Pass.run`, on the first `depth` layers."""
        w, cache, (rows, longest), tokens = self.weights.record, run.cache, run.packing.shape, len(hidden)
        if hidden.shape != (sum(run.packing.lengths), w.hidden):
            raise ValueError(f"The decoder takes embeddings of {w.hidden} numbers, not {hidden.shape[-1]}.")
        shape, is_ragged = (rows, w.kv_heads, longest, w.size), run.packing.index is not None
        hidden = hidden.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        columns = cache.positions.shape[1] - longest
        own: list[int] = []
        for layer in cache.layers[:depth]:
            if layer.get_seq_length() != columns:
                raise ValueError("This cache's layers have not all read the same tokens, as a call was interrupted.")
            keys, values = layer.extend(hidden, shape, ahead, is_ragged)
            own += address(keys), address(values), keys.shape[2]

        threads, items = torch.get_num_threads(), rows * w.kv_heads * -(-longest // block_tokens(w))
        parts, room = threads if items < ITEMS_EACH * threads else 1, -(-tokens // ROWS) * ROWS
        if cache.adapter and cache not in self._factors:
            self._factors[cache] = PackedFactors(cache.adapter)
        factors = self._factors[cache] if cache.adapter else None
        widths = {
            "inputs": w.hidden,
            "normed": w.hidden,
            "qkv": (w.heads + 2 * w.kv_heads) * w.size,
            "partials": parts * w.heads * (w.size + LINE),
            "attended": w.heads * w.size,
            "activated": w.inner,
            "codes": max(w.hidden, w.inner, w.heads * w.size) // GROUP * CODE_WORDS,
            "lowered": MOST_TERMS * factors.rank if factors else 0,
        }
        activations = allocate(room * sum(widths.values()))
        starts = accumulate((room * width for width in widths.values()), initial=address(activations))
        contexts = [context for row in cache.rows for context in row.contexts]
        tables = {"firsts": [0, *accumulate(run.packing.lengths)], "contexts": contexts, "own": own}
        arrays = {name: np.array(table, np.int64) for name, table in tables.items()} | {"shared": self._shared(cache)}
        positions, own_positions = run.positions.contiguous(), cache.positions.float().contiguous()
        job = NO_JOB._replace(
            tokens=tokens,
            rows=rows,
            longest=longest,
            parts=parts,
            columns=columns,
            shares=len(cache.shared),
            layers=self.depth,
            own_positions=address(own_positions),
            positions=address(positions),
            hidden=address(hidden),
            **dict(zip(widths, starts, strict=False)),
            **{name: array.ctypes.data // 4 for name, array in arrays.items()},
        )
        if factors:
            job = job._replace(rank=factors.rank, factors=factors.addresses.ctypes.data // 4)
        stop = depth * STAGES if wanted is None or len(wanted) else (depth - 1) * STAGES + ATTEND
        if observe is None:
            self._launch(job, False, 0, stop)
        else:
            for index in range(depth):
                before = hidden.clone()
                self._launch(job, False, index * STAGES, min((index + 1) * STAGES, stop))
                observe(index, before, activations[: hidden.numel()].view_as(hidden).clone())
        return hidden if wanted is None else hidden[wanted]

    def _shared(self, cache: MemoryCache) -> np.ndarray:
        if cache not in self._tables:
            kept: list[Tensor] = []
            rows = [_table(pages, self.weights.record.size, kept) for shared in cache.shared for pages in shared.layers]
            self._tables[cache] = np.array(rows, np.int64), kept
        return self._tables[cache][0]

    def _launch(self, job: Job, is_head: bool, first: int, second: int) -> None:
        w, threads = self.weights.record, min(torch.get_num_threads(), settings.NUMBA_NUM_THREADS)
        step = max(PRODUCT_WORDS, desk_words(w.heads // w.kv_heads, w.size))
        counters = _scratch(2 * DONE + threads * step)
        chunk = ROWS * -(-job.tokens // (ROWS * max(-(-job.tokens // CHUNK), 1)))
        job = job._replace(chunk=max(chunk, 1), counters=counters, scratch=counters + 2 * DONE, scratch_step=step)
        call = tuple(w), tuple(job), is_head, first, second
        if threads > 1 and _pool.acquire(blocking=False):
            try:
                _prepare(run_threads, tuple(w))
                numba.set_num_threads(threads)
                run_threads(*call, threads)
            finally:
                _pool.release()
        else:
            _prepare(run_thread, tuple(w))
            run_thread(*call, 0)


def _scratch(words: int) -> int:
    """This thread's, with its counters at 0."""
    held: Any = getattr(_scratches, "words", ())
    if len(held) < words:
        held = _scratches.words = allocate(words).numpy()
    held[: 2 * DONE] = 0
    return held.ctypes.data // 4


@functools.cache
def _prepare(entry: Any, weights: tuple) -> None:
    """The first call, on no work. It may take a while to compile, and starting Numba's pool resets PyTorch's."""
    threads, counters = torch.get_num_threads(), allocate(2 * DONE)
    notice = threading.Timer(2, print, ["Compiling PIC's CPU kernels, once."], {"file": sys.stderr})
    notice.start()
    try:
        entry(weights, tuple(NO_JOB._replace(counters=address(counters))), False, 0, 0, 1)
    finally:
        notice.cancel()
        torch.set_num_threads(threads)


def _table(pages: Pages, size: int, kept: list[Tensor]) -> PageTable:
    """`kept` takes the tensors to which the table points."""
    *shape, cells, width = pages.keys.shape
    if width != (size * pages.levels.bits // 8 if pages.levels else size):
        raise ValueError(f"This memory's keys do not have the {size} numbers of the decoder's heads.")
    keys, values = (x.flatten(0, -3) if pages.levels else x.flatten(0, -3).float() for x in (pages.keys, pages.values))
    if not keys.stride() == values.stride() == (keys.stride(0), width, 1):
        keys, values = keys.contiguous(), values.contiguous()
    by_cell = [x.expand(*shape, 1, cells).float().contiguous() for x in (pages.positions, pages.bias)]
    tensors = [keys, values, pages.owners.long().contiguous(), *by_cell]
    scales = [x.float().contiguous() for x in (pages.levels.steps, pages.levels.frames)] if pages.levels else []
    kept += tensors + scales
    step, bits = keys.stride(0) * keys.element_size() // 4, pages.levels.bits if pages.levels else 32
    fields = [len(keys), cells, step, *map(address, tensors), bits, *(map(address, scales) if scales else (0, 0))]
    return PageTable(*fields)
