"""Runs the steps of a job with all threads in one call.

Each step is cut into items. A thread takes the next item's ticket, and waits until all items of earlier steps are
done. So any number of threads finishes the job, and one that comes late or is slow only takes fewer items.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from _brillm_pic.progress import working

from _brillm_pic.compiling import cached_kernel

from .attention import attend, block_tokens, call_attend
from .compiling import Compiled
from .layers import ATTEND, CHUNK, matrix_of, multiply_panel, take_tokens
from .products import add_product, multiply, panel_words
from .records import Launch, job_at, launch_at, weights_at
from .tiles import ROWS
from .vectors import LINE, caller, count_up, get_count, get_whole, prefetch, settings

TOKENS = 2 * ROWS  # in one item of the stages that take a token at a time
ITEM_WORDS = 1 << 16  # of weights, times tiles. Smaller items would cost their tickets, and break the threads' streams
EARLY_WORDS = 1 << 15  # the most of its weights that a waiting thread fetches
TICKETS, DONE, COUNTER_WORDS = 0, 4 * LINE, 8 * LINE  # in `Launch.counters`

_pool = threading.Lock()  # not every pool of Numba's takes two callers at once
_compiler = threading.Lock()
_scratches = threading.local()
_call_work = caller(2)


@Compiled
def work(address: int, thread: int) -> None:
    launch = launch_at(address)
    w, job, spare = weights_at(launch.weights), job_at(launch.job), launch.scratch + thread * launch.scratch_step
    chunks, owners = -(-job.tokens // CHUNK), job.rows * w.kv_heads
    chunk, blocks = ROWS * -(-job.tokens // (ROWS * chunks)), -(-job.longest // block_tokens(w))
    ticket, before = count_up(launch.counters + TICKETS), 0
    for at in range(launch.steps, launch.steps + 4 * launch.step_count, 4):
        step = layer, stage = get_whole(at), get_whole(at + 2)
        _, inner, matrix, panels = matrix_of(w, job, stage)
        matrix, words = matrix + layer * w.panels_step, panel_words(w.form, inner)
        runs = min(panels, launch.threads * max(panels * words * (chunk // ROWS) // (launch.threads * ITEM_WORDS), 1))
        items = -(-job.tokens // chunk) * runs if panels else -(-job.tokens // TOKENS)
        items = owners * blocks * job.parts if stage == ATTEND else items
        while ticket < before + items:
            item = ticket - before
            run, first = item % max(runs, 1), item // max(runs, 1) * chunk
            start, stop = panels * run // max(runs, 1), panels * (run + 1) // max(runs, 1)
            fetched = 0
            while get_count(launch.counters + DONE) < before:
                if fetched < min((stop - start) * words, EARLY_WORDS):
                    prefetch(matrix + start * words + fetched)
                    fetched += LINE
            if panels:
                tokens = min(chunk, job.tokens - first)
                for number in range(start, stop):
                    multiply_panel(w, job, launch, step, number, matrix + number * words, first, tokens, spare)
            elif stage == ATTEND:
                item, part = divmod(item, job.parts)
                row, head = divmod(item % owners, w.kv_heads)
                block = blocks - 1 - item // owners  # the last blocks see most, and go first
                call_attend(launch.attend, launch.weights, launch.job, layer, row, head, block, part, spare)
            else:
                take_tokens(w, job, launch, step, item * TOKENS, min(TOKENS, job.tokens - item * TOKENS), spare)
            count_up(launch.counters + DONE)
            ticket = count_up(launch.counters + TICKETS)
        before += items


@cached_kernel(nogil=True, parallel=True)
def _work_together(function: int, address: int, threads: int) -> None:
    for thread in numba.prange(threads):
        _call_work(function, address, thread)


@functools.cache
def _functions() -> dict[str, int]:
    """The kernels' addresses. The first call on a machine compiles them."""
    with _compiler, working("Preparing PIC's CPU kernels, which are compiled once"):
        _ = work.code
        return {kernel.name: kernel.code.address for kernel in (multiply, add_product, attend)}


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
    arrays = map(array_address, (weights, job, steps))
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
