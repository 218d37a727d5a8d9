"""What the kernels are told. Every field that names an array is its address, in words."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype

from .vectors import instruction, pointer_to, whole


class Weights(NamedTuple):
    """A decoder's sizes, and its first layer's arrays. Each further layer's lie `panels_step` or `numbers_step` on."""

    hidden: int
    inner: int  # of the MLP
    heads: int
    kv_heads: int
    size: int  # of a head
    form: int
    epsilon: float
    scale: float
    has_head_norms: int
    panels_step: int
    qkv: int
    output: int
    gate: int
    up: int
    down: int
    numbers_step: int
    input_norm: int
    mlp_norm: int
    query_norm: int
    key_norm: int
    qkv_bias: int
    frequencies: int
    gain: int
    last_norm: int
    head: int
    head_panels: int


class Job(NamedTuple):
    """One pass of packed tokens."""

    tokens: int
    rows: int = 0
    longest: int = 0  # the most tokens in one row
    parts: int = 0  # into which a head's cells are cut, where there are fewer heads than threads can take
    columns: int = 0  # of each row's own, before this pass
    shares: int = 0  # the number of the cache's `shared`
    firsts: int = 0  # (rows + 1,) int64: each row's first token
    contexts: int = 0  # (rows, shares) int64
    buffers: int = 0  # (layers, 3) int64: the buffers of keys and of values, and their capacity
    shared: int = 0  # (shares, layers) of `PageTable`
    layers: int = 0
    column_positions: int = 0  # (rows, columns + longest)
    mask: int = 0  # if any, (rows, longest, columns + longest + CELLS): a bias, in place of those positions
    hidden: int = 0  # (tokens, hidden), changed in place
    inputs: int = 0  # (tokens, hidden): `hidden` normalised for attention
    normed: int = 0  # and for the MLP
    qkv: int = 0
    partials: int = 0  # (parts, tokens, heads, head size + 16): what was read, the peak logit and the total weight
    attended: int = 0
    activated: int = 0
    codes: int = 0  # the next product's inputs, encoded
    rank: int = 0  # of the adapter; 0 without one
    factors: int = 0  # (layers, 4 products, 2) int64: the adapter's down and up matrices, as `PackedFactors` has them
    lowered: int = 0  # (tokens, `lowered_words`): the next product's inputs through the adapter's down matrices


class Launch(NamedTuple):
    """Some steps of a job, and the threads that take them."""

    weights: int
    job: int
    steps: int  # (step count, 2) int64: a layer and a stage
    step_count: int
    threads: int
    counters: int
    scratch: int
    scratch_step: int  # from one thread's to the next
    give_way: int  # these four are functions
    multiply: int
    add_product: int
    attend: int


class PageTable(NamedTuple):
    """One layer's `Pages`. Keys and values are floats or, with `bits` of 8 or 4, codes. An absent array is at 0."""

    cells: int  # in each page
    keys: int
    values: int
    positions: int
    pages: int
    step: int  # from one page's keys or values to the next one's
    owners: int
    bias: int
    bits: int
    steps: int  # these two as in `PageLevels`
    frames: int


@cache
def dtype_of(kind: type) -> np.dtype:
    """Every field takes two words."""
    return np.dtype([(name, np.float64 if hint is float else np.int64) for name, hint in kind.__annotations__.items()])


def to_array(record: tuple) -> np.ndarray:
    return np.array(tuple(record), dtype_of(type(record)))


def _reader_of(kind: type) -> Any:
    """In kernels, it gives the record that `to_array` has put at an address."""
    layout = ir.ArrayType(ir.IntType(8), dtype_of(kind).itemsize)
    return instruction(from_dtype(dtype_of(kind)), whole)(lambda builder, at: pointer_to(builder, at, layout))


weights_at, job_at, launch_at, page_table_at = map(_reader_of, (Weights, Job, Launch, PageTable))
