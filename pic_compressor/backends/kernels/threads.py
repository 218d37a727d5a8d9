"""Runs the steps of a job with all threads in one call.

Each step is cut into items. A thread takes the next item's ticket, and waits until all items of earlier steps are
done. So any number of threads finishes the job, and one that comes late or is slow only takes fewer items.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch

from _brillm_pic.compiling import cached_kernel
from _brillm_pic.progress import working

from .attention import attend, block_tokens, call_attend
from .compiling import Compiled
from .layers import ATTEND, CHUNK, matrix_of, multiply_panel, take_tokens
from .products import add_product, multiply, panel_words
from .records import Job, Launch, Weights, job_at, launch_at, weights_at
from .tiles import ROWS
from .vectors import LINE, caller, count_up, get_count, get_whole, kernel, prefetch, settings

TOKENS = 2 * ROWS  # in one item of the stages that take a token at a time
ITEM_WORDS = 1 << 16  # of weights, times tiles. Smaller items would cost their tickets, and break the threads' streams
EARLY_WORDS = 1 << 15  # the most of its weights that a waiting thread fetches
PATIENCE = 1 << 15  # turns of waiting, about ten microseconds
TICKETS, DONE, COUNTER_WORDS = 0, 4 * LINE, 8 * LINE  # in `Launch.counters`

_pool = threading.Lock()  # not every pool of Numba's takes two callers at once
_compiler = threading.Lock()
_scratches = threading.local()
_call_work, _call_plain = caller(2), caller(0)


@kernel
def _chunk_tokens(job: Job) -> int:
    """Of one item of a product: whole tiles, and about as many in each chunk."""
    chunks = -(-job.tokens // CHUNK)
    return ROWS * -(-job.tokens // (ROWS * chunks))


@kernel
def _count_runs(w: Weights, job: Job, launch: Launch, stage: int) -> int:
    """Into how many runs a product's panels are cut. Each thread can have as many."""
    _, inner, _, panels = matrix_of(w, job, stage)
    words = panels * panel_words(w.form, inner) * (_chunk_tokens(job) // ROWS)
    return min(panels, launch.threads * max(words // (launch.threads * ITEM_WORDS), 1))


@kernel
def _wait(launch: Launch, items: int, weights: int, words: int) -> None:
    """Until that many are done. Meanwhile the thread fetches the weights that it will need."""
    turns = 0
    while get_count(launch.counters + DONE) < items:
        if turns * LINE < min(words, EARLY_WORDS):
            prefetch(weights + turns * LINE)
        elif turns > PATIENCE:  # with fewer processors than threads, the one that it waits for may need this one
            _call_plain(launch.give_way)
        turns += 1


@kernel
def _multiply_run(w: Weights, job: Job, launch: Launch, step: tuple, item: int, earlier: int, spare: int) -> None:
    """An item of a product, once the `earlier` items are done."""
    layer, stage = step
    _, inner, matrix, panels = matrix_of(w, job, stage)
    runs, words, chunk = _count_runs(w, job, launch, stage), panel_words(w.form, inner), _chunk_tokens(job)
    matrix, first_token, run = matrix + layer * w.panels_step, item // runs * chunk, item % runs
    start, stop, tokens = panels * run // runs, panels * (run + 1) // runs, min(chunk, job.tokens - first_token)
    _wait(launch, earlier, matrix + start * words, (stop - start) * words)
    for number in range(start, stop):
        multiply_panel(w, job, launch, step, number, matrix + number * words, first_token, tokens, spare)


@Compiled
def work(address: int, thread: int) -> None:
    launch = launch_at(address)
    w, job, spare = weights_at(launch.weights), job_at(launch.job), launch.scratch + thread * launch.scratch_step
    owners, blocks = job.rows * w.kv_heads, -(-job.longest // block_tokens(w))
    ticket, earlier = count_up(launch.counters + TICKETS), 0
    for at in range(launch.steps, launch.steps + 4 * launch.step_count, 4):
        layer, stage = get_whole(at), get_whole(at + 2)
        runs = _count_runs(w, job, launch, stage)
        if runs:
            items = runs * -(-job.tokens // _chunk_tokens(job))
        else:
            items = owners * blocks * job.parts if stage == ATTEND else -(-job.tokens // TOKENS)
        while ticket < earlier + items:
            item = ticket - earlier
            if runs:
                _multiply_run(w, job, launch, (layer, stage), item, earlier, spare)
            elif stage == ATTEND:
                row, head = divmod(item // job.parts % owners, w.kv_heads)
                block, part = blocks - 1 - item // job.parts // owners, item % job.parts  # last blocks see most
                _wait(launch, earlier, 0, 0)
                call_attend(launch.attend, launch.weights, launch.job, layer, row, head, block, part, spare)
            else:
                _wait(launch, earlier, 0, 0)
                first = item * TOKENS
                take_tokens(w, job, launch, (layer, stage), first, min(TOKENS, job.tokens - first), spare)
            count_up(launch.counters + DONE)
            ticket = count_up(launch.counters + TICKETS)
        earlier += items


@cached_kernel(nogil=True, parallel=True)
def _work_together(function: int, address: int, threads: int) -> None:
    for thread in numba.prange(threads):
        _call_work(function, address, thread)


@functools.cache
def _functions() -> dict[str, Any]:
    """Those of a `Launch`. The first call on a machine compiles the kernels."""
    give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    with _compiler, working("Preparing PIC's CPU kernels, which are compiled once"):
        _ = work.code
        addresses = {function.name: function.code.address for function in (multiply, add_product, attend)}
    return addresses | {"give_way": ctypes.cast(give_way, ctypes.c_void_p).value}


@functools.cache
def _start_pool() -> None:
    """Starting Numba's pool resets PyTorch's."""
    threads = torch.get_num_threads()
    with working("Starting the kernels' threads"):
        _work_together(0, 0, 0)
    torch.set_num_threads(threads)


def run_steps(weights: np.ndarray, job: np.ndarray, steps: np.ndarray, scratch_words: int) -> None:
    """`steps` has a layer and a stage in each row. Each thread gets `scratch_words` of its own."""
    threads = min(torch.get_num_threads(), settings.NUMBA_NUM_THREADS)
    counters = _scratch(COUNTER_WORDS + threads * scratch_words)
    arrays = array_address(weights), array_address(job), array_address(steps)
    launch = Launch(*arrays, len(steps), threads, counters, counters + COUNTER_WORDS, scratch_words, **_functions())
    fields = np.array(launch, np.int64)
    if threads > 1 and _pool.acquire(blocking=False):
        try:
            _start_pool()
            numba.set_num_threads(threads)
            _work_together(work.code.address, array_address(fields), threads)
        finally:
            _pool.release()
    else:
        work.code.ctypes(array_address(fields), 0)


def array_address(array: np.ndarray) -> int:
    return array.ctypes.data // 4


def lay_out(sizes: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """Room for arrays of so many words, and their addresses. Each starts on a cache line."""
    room = np.empty(sum(sizes) + LINE * len(sizes), np.float32)
    addresses, end = [], array_address(room)
    for size in sizes:
        addresses.append(end + -end % LINE)
        end = addresses[-1] + size
    return room, addresses


def _scratch(words: int) -> int:
    """This thread's, with its counters at 0."""
    held: Any = getattr(_scratches, "held", None)
    if held is None or len(held[0]) < words + LINE:
        held = _scratches.held = lay_out([words])
    room, (address,) = held
    room[: COUNTER_WORDS + LINE] = 0
    return address
