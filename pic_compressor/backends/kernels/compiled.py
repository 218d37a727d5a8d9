"""Hands passes and logits to the kernels."""

from collections.abc import Hashable
from functools import cache
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...model.attention.cache import Factors, MemoryCache
from ...model.decoder.modules import Decoder, LowRank
from ...model.decoder.passes import Pass
from ...model.decoder.snapshot import Snapshot
from .attention import block_tokens, workspace_words
from .factors import PackedFactors, identity
from .forms import choose_form
from .layers import ATTEND, ENCODE_STATES, HEAD, LAST_NORM, LAYER_STAGES, PRODUCT_WORDS, lowered_words
from .packed import PackedWeights, address
from .page_tables import PageTables
from .products import code_words
from .records import Job, to_array
from .softmax import CELLS, UNSEEN
from .threads import array_address, lay_out, run_steps
from .vectors import LANES, LINE

ITEMS_EACH = 4  # of attention for each thread, below which heads are cut into parts
KEPT_ADAPTERS = 3
HEAD_STEPS = np.array([(0, ENCODE_STATES), (0, HEAD)], np.int64)


class CompiledDecoder:
    """The backend, for the weights as they were at `snapshot`."""

    def __init__(self, decoder: Decoder, weight_bits: int | None) -> None:
        self.weights = PackedWeights(decoder, choose_form(weight_bits), may_round=weight_bits is not None)
        self.depth = decoder.architecture.depth
        self.snapshot, w = Snapshot(decoder.model), self.weights.record
        # Biases such as Qwen2's make keys so large that 16 bits would blur their differences.
        self.cell_dtype = torch.float32 if self.weights.has_biases else torch.float16
        self._record, self._tables = to_array(w), PageTables(w.size)
        self._scratch_words = max(PRODUCT_WORDS, workspace_words(w.heads // w.kv_heads, w.size))
        self._adapters: dict[Hashable, PackedFactors] = {}  # the latest last
        self._of_caches: WeakKeyDictionary[MemoryCache, tuple[Factors, PackedFactors]] = WeakKeyDictionary()

    def logits(self, states: Tensor) -> Tensor:
        w, tokens, inputs = self.weights.record, len(states), states.float().contiguous()
        if inputs.shape[1:] != (w.hidden,):
            raise ValueError(f"The decoder's states have {w.hidden} numbers, not {tuple(inputs.shape[1:])}.")
        logits = inputs.new_empty(tokens, w.head_panels * LANES)
        _room, (codes,) = lay_out([tokens * code_words(w.form, w.hidden)])
        self._run(Job(tokens, inputs=address(inputs), activated=address(logits), codes=codes), HEAD_STEPS)
        return logits[:, : self.weights.vocabulary] if self.weights.vocabulary % LANES else logits

    def run(self, forward: Pass, embeddings: Tensor) -> Tensor | None:
        if forward.branches is not None or not isinstance(forward.adapter, LowRank | None):
            return None
        hidden = embeddings.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        depth = forward.depth or self.depth
        job, arrays = self._job(forward, hidden, depth)
        steps = _steps(depth, forward.needs_states, forward.is_normed)
        if forward.observe is None and forward.queries is None:
            self._run(job, steps)
        else:
            self._run_watched(forward, job, steps, hidden)
        return hidden if forward.wanted is None else hidden[forward.wanted]

    def _run_watched(self, forward: Pass, job: Job, steps: np.ndarray, hidden: Tensor) -> None:
        """A layer at a time. Each writes what is shown of it into new tensors, which the caller may keep."""
        w = self.weights.record
        for index in range(forward.depth or self.depth):
            before, inputs = hidden.clone(), torch.empty_like(hidden)
            job = job._replace(inputs=address(inputs))
            if forward.queries is not None:
                qkv = hidden.new_empty(len(hidden), w.heads + 2 * w.kv_heads, w.size)
                job = job._replace(qkv=address(qkv))
            self._run(job, steps[steps[:, 0] == index])
            if forward.observe:
                forward.observe(index, before, inputs)
            if forward.queries is not None:
                forward.queries[index] = qkv[:, : w.heads].contiguous()

    def _run(self, job: Job, steps: np.ndarray) -> None:
        if job.tokens:
            run_steps(self._record, np.array(job, np.int64), steps, self._scratch_words)

    def _extend(self, forward: Pass, like: Tensor, depth: int) -> list[int]:
        """Make room for the new tokens in the cache. Returns `Job.buffers`."""
        w, (rows, longest) = self.weights.record, forward.packing.shape
        shape, is_ragged = (rows, w.kv_heads, longest, w.size), min(forward.packing.lengths) < longest
        columns = forward.cache.positions.shape[1] - longest
        buffers: list[int] = []
        for layer in forward.cache.layers[:depth]:
            if layer.get_seq_length() != columns:
                raise ValueError("This cache's layers have not all read the same tokens, as a call was interrupted.")
            keys, values = layer.extend(like, shape, forward.ahead, is_ragged)
            buffers += keys.data_ptr() // 4, values.data_ptr() // 4, keys.size(2)
        return buffers

    def _job(self, forward: Pass, hidden: Tensor, depth: int) -> tuple[Job, list[Any]]:
        """The job, and the arrays to which it points, which must outlive it."""
        w, cache, (rows, longest), tokens = self.weights.record, forward.cache, forward.packing.shape, len(hidden)
        if tokens != sum(forward.packing.lengths):
            raise ValueError(f"There are {tokens} embeddings for {sum(forward.packing.lengths)} tokens.")
        threads, items = torch.get_num_threads(), rows * w.kv_heads * -(-longest // block_tokens(w))
        parts, factors = threads if items < ITEMS_EACH * threads else 1, self._factors(forward)
        widths = {
            "inputs": w.hidden,
            "normed": w.hidden,
            "qkv": (w.heads + 2 * w.kv_heads) * w.size,
            "partials": parts * w.heads * (w.size + LINE),
            "attended": w.heads * w.size,
            "activated": w.inner,
            "codes": code_words(w.form, max(w.hidden, w.inner, w.heads * w.size)),
            "lowered": lowered_words(factors.rank) if factors else 0,
        }
        room, addresses = lay_out([tokens * width for width in widths.values()])
        positions, mask = cache.positions.float().contiguous(), _mask(forward)
        firsts, contexts = [0, *accumulate(forward.packing.lengths)], [n for row in cache.rows for n in row.contexts]
        table = np.array([*firsts, *contexts, *self._extend(forward, hidden, depth)], np.int64)
        shared, start = self._tables.of(cache), array_address(table)
        job = Job(
            tokens=tokens,
            rows=rows,
            longest=longest,
            parts=parts,
            columns=positions.shape[1] - longest,
            shares=len(cache.shared),
            firsts=start,
            contexts=start + 2 * len(firsts),
            buffers=start + 2 * (len(firsts) + len(contexts)),
            shared=array_address(shared),
            layers=self.depth,
            column_positions=address(positions),
            mask=0 if mask is None else address(mask),
            hidden=address(hidden),
            rank=factors.rank if factors else 0,
            factors=array_address(factors.addresses) if factors else 0,
            **dict(zip(widths, addresses, strict=True)),
        )
        return job, [room, positions, mask, table, shared, factors]

    def _factors(self, forward: Pass) -> PackedFactors | None:
        """A cache's own are looked up once."""
        if isinstance(forward.adapter, LowRank):
            return self._packed(forward.adapter.factors) if forward.adapter.factors else None
        if not (adapter := forward.cache.adapter):
            return None
        if (entry := self._of_caches.get(forward.cache)) is None or entry[0] is not adapter:
            entry = self._of_caches[forward.cache] = adapter, self._packed(adapter)
        return entry[1]

    def _packed(self, adapter: Factors) -> PackedFactors:
        key, known = identity(adapter), self._adapters.copy()  # other threads may be reading the old one
        known[key] = known.pop(key) if key in known else PackedFactors(adapter, self.weights.record, self.depth)
        self._adapters = dict(list(known.items())[-KEPT_ADAPTERS:])
        return known[key]


def _mask(forward: Pass) -> Tensor | None:
    if forward.visible is None:
        return None
    visible = forward.visible.expand(*forward.packing.shape, forward.cache.positions.shape[1])
    return torch.where(F.pad(visible, (0, CELLS)), 0.0, UNSEEN).float().contiguous()


@cache
def _steps(depth: int, needs_states: bool, is_normed: bool) -> np.ndarray:
    steps = [(layer, stage) for layer in range(depth) for stage in LAYER_STAGES]
    if not needs_states:
        steps = steps[: steps.index((depth - 1, ATTEND))]
    return np.array(steps + [(depth - 1, LAST_NORM)] * (needs_states and is_normed), np.int64)
