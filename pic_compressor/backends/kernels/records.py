"""What the kernels are told. Every field that names an array is its address, in words."""

from typing import NamedTuple


class Weights(NamedTuple):
    """A decoder's sizes, and its first layer's arrays. Each further layer's lie `panels_step` or `numbers_step` on."""

    hidden: int
    inner: int  # of the MLP
    heads: int
    kv_heads: int
    size: int  # of a head
    bits: int
    epsilon: float
    scale: float
    has_head_norms: bool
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


class Job(NamedTuple):
    """One pass of packed tokens. The activations have room for a multiple of four tokens."""

    tokens: int
    rows: int
    longest: int  # the most tokens in one row
    parts: int  # into which a head's cells are cut, where there are fewer heads than threads can take
    chunk: int  # tokens that a product takes at a time
    columns: int  # of each row's own, before this pass
    shares: int  # the number of the cache's `shared`
    firsts: int  # (rows + 1,) int64: each row's first token
    contexts: int  # (rows, shares) int64
    buffers: int  # (layers, 3) int64: the buffers of keys and of values, and their capacity
    shared: int  # (shares, layers, PageTable's fields) int64
    layers: int
    column_positions: int  # (rows, columns + longest)
    positions: int  # (tokens,)
    hidden: int  # (tokens, hidden), changed in place
    inputs: int  # (tokens, hidden): `hidden` normalised for attention
    normed: int  # and for the MLP
    qkv: int
    partials: int  # (parts, tokens, heads, head size + 16): what was read, then the peak logit and the total weight
    attended: int
    activated: int
    codes: int  # the next product's inputs in 8 bits
    scratch: int
    scratch_step: int  # from one thread's to the next
    counters: int
    rank: int  # of the adapter; 0 without one
    factors: int  # (layers, 4 products, 2) int64: the adapter's down and up matrices, as `PackedFactors` has them
    lowered: int  # (tokens, 3, rank): the next product's inputs through the adapter's down matrices


class PageTable(NamedTuple):
    """One layer's `Pages`. Keys and values are float32 or, with `bits` of 8 or 4, codes. An absent array is at 0."""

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
