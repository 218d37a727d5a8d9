"""Runs the layers of a decoder such as Llama, with all threads in one call.

Each stage is cut into items. A thread takes the next item's ticket, and waits until all items of earlier stages are
done. So any number of threads finishes the job, and one that comes late or is slow only takes fewer items.
"""

import inspect
from pathlib import Path

from numba import prange

from _brillm_pic.compiling import cached_kernel

from ...model.attention.pages import Pages
from .arithmetic import copy, find_turn, rms_norm, rotate, silu
from .attention import attend, block_tokens, join_parts
from .byte_products import CODE_WORDS, GROUP, GROUP_WORDS, multiply_bytes, round_inputs
from .low_rank import MOST_TERMS, add_term, lower
from .products import DEPTH, LINE, ROW_WORDS, multiply
from .records import Job, Weights
from .vectors import LANES, count_up, get, get_count, get_whole, kernel, load, prefetch, store

NORM, QKV, TURN, ATTEND, JOIN, OUTPUT, MLP_NORM, GATE, ROUND, DOWN = range(10)
STAGES = DOWN + 1
CHUNK = 128  # the most tokens in one item of a product
TOKENS = 16  # in one item of the stages that take a token at a time
PRODUCT_WORDS = (DEPTH + 2 * CHUNK) * LANES
TICKETS, DONE = 0, 4 * LINE  # in `Job.counters`
CONSTANTS = [Path(inspect.getfile(Pages))]  # the files elsewhere whose constants are compiled in
EARLY_WORDS = 65536  # the most of its panel that a waiting thread fetches


@kernel
def panel_words(inner: int, bits: int) -> int:
    return inner // GROUP * GROUP_WORDS if bits == 8 else inner * ROW_WORDS


@kernel
def _multiply(w: Weights, job: Job, sums: int, inputs: int, first: int, inner: int, panel: int, scratch: int) -> None:
    """The chunk of tokens that starts at `first`."""
    tokens = min(job.chunk, job.tokens - first)
    if w.bits == 8:
        multiply_bytes(sums, job.codes + first * inner // GROUP * CODE_WORDS, tokens, inner, panel)
    else:
        multiply(sums, inputs + first * inner, tokens, inner, panel, scratch)


@kernel
def _matrix(w: Weights, job: Job, stage: int) -> tuple[int, int, int, int]:
    """A stage's inputs, their width, its weights in the first layer, and its number of panels, if it is a product."""
    if stage == QKV:
        return job.inputs, w.hidden, w.qkv, (w.heads + 2 * w.kv_heads) * w.size // LANES
    if stage == OUTPUT:
        return job.attended, w.heads * w.size, w.output, w.hidden // LANES
    if stage == GATE:
        return job.normed, w.hidden, w.gate, w.inner // LANES
    return job.activated, w.inner, w.down, w.hidden // LANES if stage == DOWN else 0


@kernel
def _factors(job: Job, stage: int, layer: int) -> int:
    """Where the addresses of a product's down and up matrices are."""
    return job.factors + 4 * (4 * layer + int(stage > QKV) + int(stage > OUTPUT) + int(stage > GATE))


@kernel
def _adapt(w: Weights, job: Job, stage: int, layer: int, number: int, first: int, sums: int, ups: int) -> None:
    """Add the adapter's terms to one panel's sums."""
    tokens, step = min(job.chunk, job.tokens - first), MOST_TERMS * job.rank
    lowered, up = job.lowered + first * step, get_whole(_factors(job, stage, layer) + 2) + number * job.rank * LANES
    if stage == QKV:
        head = number * LANES // w.size
        lowered += job.rank * (int(head >= w.heads) + int(head >= w.heads + w.kv_heads))
    add_term(sums, lowered, step, up, job.rank, tokens)
    if stage == GATE:
        add_term(ups, lowered + job.rank, step, up + w.inner * job.rank, job.rank, tokens)


@kernel
def _product(w: Weights, job: Job, stage: int, layer: int, number: int, panel: int, first: int, scratch: int) -> None:
    inputs, inner, _, panels = _matrix(w, job, stage)
    tokens, sums, ups = min(job.chunk, job.tokens - first), scratch + DEPTH * LANES, scratch + (DEPTH + CHUNK) * LANES
    _multiply(w, job, sums, inputs, first, inner, panel, scratch)
    if stage == GATE:
        _multiply(w, job, ups, inputs, first, inner, panel + w.up - w.gate, scratch)
    if job.rank:
        _adapt(w, job, stage, layer, number, first, sums, ups)
    for token in range(tokens):
        at, result = ((first + token) * panels + number) * LANES, load(sums + token * LANES)
        if stage == QKV:
            store(job.qkv + at, result + load(w.qkv_bias + layer * w.numbers_step + number * LANES))
        elif stage == GATE:
            store(job.activated + at, silu(result) * load(ups + token * LANES))
        else:
            store(job.hidden + at, result + load(job.hidden + at))


@kernel
def _turn_and_keep(w: Weights, job: Job, layer: int, token: int, turn: int) -> None:
    """Turn the token's queries where they lie, and its keys into the cache, beside its values."""
    size, numbers, buffers, row = w.size, layer * w.numbers_step, job.buffers + 6 * layer, 0
    while get_whole(job.firsts + 2 * row + 2) <= token:
        row += 1
    column = job.columns + token - get_whole(job.firsts + 2 * row)
    find_turn(turn, get(job.positions + token), w.frequencies + numbers, size, get(w.gain + numbers))
    for head in range(w.heads + w.kv_heads):
        states = target = job.qkv + (token * (w.heads + 2 * w.kv_heads) + head) * size
        if w.has_head_norms:
            rms_norm(states, states, (w.query_norm if head < w.heads else w.key_norm) + numbers, size, w.epsilon)
        if head >= w.heads:
            offset = ((row * w.kv_heads + head - w.heads) * get_whole(buffers + 4) + column) * size
            target = get_whole(buffers) + offset
            copy(get_whole(buffers + 2) + offset, states + w.kv_heads * size, size)
        rotate(target, states, turn, size)


@kernel
def _take_tokens(w: Weights, job: Job, stage: int, layer: int, first: int, scratch: int) -> None:
    for token in range(first, min(first + TOKENS, job.tokens)):
        if stage == TURN:
            _turn_and_keep(w, job, layer, token, scratch)
        elif stage == JOIN:
            join_parts(w, job, token)
        elif stage != ROUND:
            target, weight = (job.inputs, w.input_norm) if stage == NORM else (job.normed, w.mlp_norm)
            at = token * w.hidden
            rms_norm(target + at, job.hidden + at, weight + layer * w.numbers_step, w.hidden, w.epsilon)
        if stage != TURN:  # the next stage is a product
            inputs, inner, _, _ = _matrix(w, job, stage + 1)
            if w.bits == 8:
                round_inputs(job.codes, inputs, token, inner)
            if job.rank:
                terms = 3 if stage + 1 == QKV else 2 if stage + 1 == GATE else 1
                down, lowered = get_whole(_factors(job, stage + 1, layer)), job.lowered + token * MOST_TERMS * job.rank
                lower(lowered, inputs + token * inner, down, terms * job.rank, inner)


@kernel
def _work(w: Weights, job: Job, start: int, stop: int, thread: int) -> None:
    scratch, blocks = job.scratch + thread * job.scratch_step, -(-job.longest // block_tokens(w))
    ticket, before = count_up(job.counters + TICKETS), 0
    for step in range(start, stop):
        layer, stage = divmod(step, STAGES)
        _, inner, matrix, panels = _matrix(w, job, stage)
        items = -(-job.tokens // job.chunk) * panels if panels else -(-job.tokens // TOKENS)
        items = job.rows * w.kv_heads * blocks * job.parts if stage == ATTEND else items
        items = 0 if stage == ROUND and w.bits != 8 and not job.rank else items
        while ticket < before + items:
            item, words, fetched = ticket - before, panel_words(inner, w.bits) if panels else 0, 0
            chunk, number = divmod(item, max(panels, 1))
            panel = matrix + layer * w.panels_step + number * words
            while get_count(job.counters + DONE) < before:
                if fetched < min(words, EARLY_WORDS):
                    prefetch(panel + fetched)
                    fetched += LINE
            if panels:
                _product(w, job, stage, layer, number, panel, chunk * job.chunk, scratch)
            elif stage == ATTEND:
                item, part = divmod(item, job.parts)
                block, owner = divmod(item, job.rows * w.kv_heads)  # the last blocks see most, and go first
                attend(w, job, layer, owner // w.kv_heads, owner % w.kv_heads, blocks - 1 - block, part, scratch)
            else:
                _take_tokens(w, job, stage, layer, item * TOKENS, scratch)
            count_up(job.counters + DONE)
            ticket = count_up(job.counters + TICKETS)
        before += items


@kernel
def _work_on_head(w: Weights, job: Job, head: int, panels: int, thread: int) -> None:
    """Logits for `job.inputs`, into `job.activated`."""
    scratch = job.scratch + thread * job.scratch_step
    sums = scratch + DEPTH * LANES
    ticket = count_up(job.counters + TICKETS)
    while ticket < job.tokens:
        if w.bits == 8:
            round_inputs(job.codes, job.inputs, ticket, w.hidden)
        count_up(job.counters + DONE)
        ticket = count_up(job.counters + TICKETS)
    while ticket < job.tokens + -(-job.tokens // job.chunk) * panels:
        chunk, number = divmod(ticket - job.tokens, panels)
        first, panel = chunk * job.chunk, head + number * panel_words(w.hidden, w.bits)
        while get_count(job.counters + DONE) < job.tokens:
            pass
        _multiply(w, job, sums, job.inputs, first, w.hidden, panel, scratch)
        for token in range(min(job.chunk, job.tokens - first)):
            store(job.activated + ((first + token) * panels + number) * LANES, load(sums + token * LANES))
        ticket = count_up(job.counters + TICKETS)


@cached_kernel(CONSTANTS, nogil=True)
def run_thread(weights: tuple, fields: tuple, is_head: bool, first: int, second: int, thread: int) -> None:
    """The steps `first` to `second`, counted as layer × STAGES + stage; or the head at `first`, of `second` panels."""
    if is_head:
        _work_on_head(Weights(*weights), Job(*fields), first, second, thread)
    else:
        _work(Weights(*weights), Job(*fields), first, second, thread)


@cached_kernel(CONSTANTS, nogil=True, parallel=True)
def run_threads(weights: tuple, fields: tuple, is_head: bool, first: int, second: int, threads: int) -> None:
    for thread in prange(threads):
        run_thread(weights, fields, is_head, first, second, thread + 0)  # a signed number, as when it runs alone
