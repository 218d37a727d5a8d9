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
from torch.nn import functional as F

from ...model.attention.cache import MemoryCache
from ...model.attention.pages import Pages
from ...model.decoder.modules import Decoder
from ...model.decoder.passes import Pass
from ...model.decoder.snapshot import Snapshot
from .attention import block_tokens, workspace_words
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


class CompiledDecoder:
    """The backend, for the weights as they were at `snapshot`."""

    def __init__(self, decoder: Decoder, bits: int) -> None:
        self.weights, self.depth = PackedWeights(decoder, bits), decoder.architecture.depth
        self.norm, self.snapshot = decoder.body.norm.weight, Snapshot(decoder.model)
        self._tables: WeakKeyDictionary[MemoryCache, tuple[np.ndarray, list[Tensor]]] = WeakKeyDictionary()
        self._factors: WeakKeyDictionary[MemoryCache, PackedFactors] = WeakKeyDictionary()

    def logits(self, states: Tensor) -> Tensor:
        weights, tokens = self.weights, len(states)
        inputs = F.pad(states.float(), (0, 0, 0, -tokens % ROWS)).contiguous()
        logits = inputs.new_empty(tokens, weights.head_panels * LANES)
        codes = inputs.new_zeros(inputs.numel() // GROUP * CODE_WORDS)
        job = NO_JOB._replace(tokens=tokens, inputs=address(inputs), activated=address(logits), codes=address(codes))
        self._launch(job, True, weights.head, weights.head_panels)
        return logits[:, : weights.vocabulary]

    def run(self, forward: Pass, embeddings: Tensor) -> Tensor | None:
        if forward.adapter or forward.visible is not None or forward.branches is not None:
            return None
        w, depth = self.weights.record, forward.depth or self.depth
        hidden = embeddings.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        job, arrays = self._job(forward, hidden, depth)
        stop = depth * STAGES if forward.needs_states else (depth - 1) * STAGES + ATTEND
        if forward.observe is None and forward.queries is None:
            self._launch(job, False, 0, stop)
        else:
            for index in range(depth):
                before = hidden.clone()
                self._launch(job, False, index * STAGES, min((index + 1) * STAGES, stop))
                if forward.observe:
                    forward.observe(index, before, arrays["inputs"][: len(hidden)].clone())
                if forward.queries is not None:
                    forward.queries[index] = arrays["qkv"].unflatten(1, (-1, w.size))[: len(hidden), : w.heads].clone()
        wanted = hidden if forward.wanted is None else hidden[forward.wanted]
        return F.rms_norm(wanted, self.norm.shape, self.norm, w.epsilon) if forward.is_normed else wanted

    def _extend(self, forward: Pass, like: Tensor, depth: int) -> list[int]:
        """Make room for the new tokens in the cache. Returns `Job.buffers`."""
        w, (rows, longest) = self.weights.record, forward.packing.shape
        buffers: list[int] = []
        for layer in forward.cache.layers[:depth]:
            if layer.get_seq_length() != forward.cache.positions.shape[1] - longest:
                raise ValueError("This cache's layers have not all read the same tokens, as a call was interrupted.")
            shape, is_ragged = (rows, w.kv_heads, longest, w.size), forward.packing.index is not None
            keys, values = layer.extend(like, shape, forward.ahead, is_ragged)
            buffers += address(keys), address(values), keys.shape[2]
        return buffers

    def _job(self, forward: Pass, hidden: Tensor, depth: int) -> tuple[Job, dict[str, Any]]:
        """The job, and the arrays to which it points, which must outlive it."""
        w, cache, (rows, longest), tokens = self.weights.record, forward.cache, forward.packing.shape, len(hidden)
        if tokens != sum(forward.packing.lengths):
            raise ValueError(f"There are {tokens} embeddings for {sum(forward.packing.lengths)} tokens.")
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
        activations = allocate(room * sum(widths.values())).split([room * width for width in widths.values()])
        arrays: dict[str, Any] = {name: x.view(room, widths[name]) for name, x in zip(widths, activations, strict=True)}
        arrays["positions"] = forward.positions.float().contiguous()
        arrays["column_positions"] = cache.positions.float().contiguous()
        tables = {
            "firsts": np.array([0, *accumulate(forward.packing.lengths)], np.int64),
            "contexts": np.array([context for row in cache.rows for context in row.contexts], np.int64),
            "buffers": np.array(self._extend(forward, hidden, depth), np.int64),
            "shared": self._shared(cache),
            **({"factors": factors.addresses} if factors else {}),
        }
        job = NO_JOB._replace(
            tokens=tokens,
            rows=rows,
            longest=longest,
            parts=parts,
            columns=cache.positions.shape[1] - longest,
            shares=len(cache.shared),
            layers=self.depth,
            hidden=address(hidden),
            rank=factors.rank if factors else 0,
            **{name: address(tensor) for name, tensor in arrays.items()},
            **{name: table.ctypes.data // 4 for name, table in tables.items()},
        )
        return job, arrays | tables

    def _shared(self, cache: MemoryCache) -> np.ndarray:
        if cache not in self._tables:
            kept: list[Tensor] = []
            rows = [_table(pages, self.weights.record.size, kept) for shared in cache.shared for pages in shared.layers]
            self._tables[cache] = np.array(rows, np.int64), kept
        return self._tables[cache][0]

    def _launch(self, job: Job, is_head: bool, first: int, second: int) -> None:
        w, threads = self.weights.record, min(torch.get_num_threads(), settings.NUMBA_NUM_THREADS)
        step = max(PRODUCT_WORDS, workspace_words(w.heads // w.kv_heads, w.size))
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
    positions, bias = (x.expand(*shape, 1, cells).float().contiguous() for x in (pages.positions, pages.bias))
    tensors = {"keys": keys, "values": values, "owners": pages.owners.long().contiguous()}
    tensors |= {"positions": positions, "bias": bias}
    if pages.levels:
        tensors |= {
            "steps": pages.levels.steps.float().contiguous(),
            "frames": pages.levels.frames.float().contiguous(),
        }
    kept += tensors.values()
    return PageTable(
        pages=len(keys),
        cells=cells,
        step=keys.stride(0) * keys.element_size() // 4,
        bits=pages.levels.bits if pages.levels else 32,
        **{"steps": 0, "frames": 0} | {name: address(tensor) for name, tensor in tensors.items()},
    )
