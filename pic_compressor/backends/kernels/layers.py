"""The stages of a decoder such as Llama. Each is a product, attention, or work that takes a token at a time."""

from .arithmetic import clear, copy, find_turn, rms_norm, rotate, silu
from .attention import join_parts, token_position
from .forms import INPUT_WORDS
from .products import BLOCK_GROUPS, WIDENED_WORDS, call_product, encode
from .records import Job, Launch, Weights
from .tiles import ROWS
from .vectors import LANES, get, get_whole, kernel, load, store

LAYER_STAGES = NORM, QKV, TURN, ATTEND, JOIN, OUTPUT, MLP_NORM, GATE, ENCODE, DOWN = range(10)
ENCODE_STATES, HEAD, LAST_NORM = range(10, 13)  # the first two turn `job.inputs` into logits, in `job.activated`
CHUNK = 48 * ROWS  # the most tokens in one item of a product
PRODUCT_WORDS = WIDENED_WORDS + 2 * CHUNK * LANES
MOST_TERMS = 3  # of an adapter in one product: of queries, keys and values


@kernel
def lowered_words(rank: int) -> int:
    return -(-MOST_TERMS * rank // LANES) * LANES


@kernel
def matrix_of(w: Weights, job: Job, stage: int) -> tuple[int, int, int, int]:
    """A stage's inputs, their width, its weights in the first layer, and its number of panels, if it is a product."""
    if stage == QKV:
        return job.inputs, w.hidden, w.qkv, (w.heads + 2 * w.kv_heads) * w.size // LANES
    if stage == OUTPUT:
        return job.attended, w.heads * w.size, w.output, w.hidden // LANES
    if stage == GATE:
        return job.normed, w.hidden, w.gate, w.inner // LANES
    if stage == HEAD:
        return job.inputs, w.hidden, w.head, w.head_panels
    return job.activated, w.inner, w.down, w.hidden // LANES if stage == DOWN else 0


@kernel
def _factor(job: Job, stage: int, layer: int, side: int) -> int:
    """The adapter's down (0) or up (1) matrices for a product, or 0 if it has none."""
    product = 4 * layer + int(stage > QKV) + int(stage > OUTPUT) + int(stage > GATE)
    return get_whole(job.factors + 4 * product + 2 * side) if job.rank else 0


@kernel
def multiply_panel(
    w: Weights, job: Job, launch: Launch, step: tuple, number: int, panel: int, first: int, tokens: int, spare: int
) -> None:
    """Panel `number` of a product, which lies at `panel`, for the `tokens` from `first` on."""
    layer, stage = step
    _, inner, _, panels = matrix_of(w, job, stage)
    sums, codes = spare + WIDENED_WORDS, job.codes + first * BLOCK_GROUPS * INPUT_WORDS[w.form]
    ups, rank, lowered_step = _factor(job, stage, layer, 1), job.rank, lowered_words(job.rank)
    for half in range(2 if stage == GATE else 1):  # the gate, then the MLP's up projection
        target, weights = sums + half * CHUNK * LANES, panel + half * (w.up - w.gate)
        call_product(launch.multiply, w.form, target, codes, tokens, job.tokens, inner, weights, spare)
        if ups:
            head = number * LANES // w.size
            term = int(head >= w.heads) + int(head >= w.heads + w.kv_heads) if stage == QKV else half
            lowered, up = (
                job.lowered + first * lowered_step + term * rank,
                ups + (half * panels + number) * rank * LANES,
            )
            call_product(launch.add_product, tokens, target, LANES, lowered, lowered_step, up, LANES, rank)
    for token in range(tokens):
        at, result = ((first + token) * panels + number) * LANES, load(sums + token * LANES)
        if stage == QKV:
            store(job.qkv + at, result + load(w.qkv_bias + layer * w.numbers_step + number * LANES))
        elif stage == GATE:
            store(job.activated + at, silu(result) * load(sums + (CHUNK + token) * LANES))
        elif stage == HEAD:
            store(job.activated + at, result)
        else:
            store(job.hidden + at, result + load(job.hidden + at))


@kernel
def _turn_and_keep(w: Weights, job: Job, layer: int, token: int, turn: int) -> None:
    """Turn the token's queries where they lie, and its keys into the cache, beside its values."""
    size, numbers, buffers, row = w.size, layer * w.numbers_step, job.buffers + 6 * layer, 0
    while get_whole(job.firsts + 2 * row + 2) <= token:
        row += 1
    column = job.columns + token - get_whole(job.firsts + 2 * row)
    find_turn(turn, token_position(job, row, token), w.frequencies + numbers, size, get(w.gain + numbers))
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
def take_tokens(w: Weights, job: Job, launch: Launch, step: tuple, first: int, tokens: int, spare: int) -> None:
    """A stage that is neither a product nor attention. If a product follows, its inputs are made ready."""
    layer, stage = step
    inputs, inner, _, panels = matrix_of(w, job, stage + 1)
    for token in range(first, first + tokens):
        at = token * w.hidden
        if stage == TURN:
            _turn_and_keep(w, job, layer, token, spare)
        elif stage == JOIN:
            join_parts(w, job, token)
        elif stage == LAST_NORM:
            rms_norm(job.hidden + at, job.hidden + at, w.last_norm, w.hidden, w.epsilon)
        elif stage in (NORM, MLP_NORM):
            weight = (w.input_norm if stage == NORM else w.mlp_norm) + layer * w.numbers_step
            rms_norm(inputs + at, job.hidden + at, weight, w.hidden, w.epsilon)
        if panels:
            encode(w.form, job.codes, inputs, inner, token, job.tokens)
    downs = _factor(job, stage + 1, layer, 0) if panels else 0
    if downs:
        terms, width = 3 if stage + 1 == QKV else 2 if stage + 1 == GATE else 1, lowered_words(job.rank)
        lowered, rows = job.lowered + first * width, inputs + first * inner
        clear(lowered, tokens * width)
        for at in range(0, terms * job.rank, LANES):
            call_product(launch.add_product, tokens, lowered + at, width, rows, inner, downs + at * inner, LANES, inner)
