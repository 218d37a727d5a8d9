"""Continuous batching: one pass a step for all running replies, with newcomers' work in slices between steps."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

import torch
from torch import Tensor

from ..model.attention.cache import MemoryCache
from ..model.modeling_pic import PicCompressorModel
from .jobs import Job
from .replies import Reply, Update
from .seats import Seat, join, seats_after

MAX_BATCH = 16


@dataclass(eq=False)
class _Running:
    job: Job
    reply: Reply
    seat: Seat


class Engine:
    """Runs jobs in a thread of its own, up to `max_batch` replies at once. Further jobs wait, in order."""

    def __init__(self, model: PicCompressorModel, max_batch: int = MAX_BATCH) -> None:
        self.model, self.max_batch = model, max_batch
        self.waiting: deque[Job] = deque()
        self.starting: dict[Job, Generator[None, None, tuple[MemoryCache, Tensor]]] = {}
        self.running: list[_Running] = []
        self._worker, self._lock, self._is_busy = ThreadPoolExecutor(1, "pic-engine"), threading.Lock(), False
        self._slices = 0

    def check(self, job: Job) -> None:
        """Refuse a job that could never run."""
        job.prompt.room(self.model.window, job.sampling.max_tokens)
        if job.sampling.n > self.max_batch:
            raise ValueError(f"n is {job.sampling.n}, and the limit is {self.max_batch}.")
        size = self.model.config.vocab_size
        if not all(0 <= token < size for token in (*job.prompt.ids, *job.sampling.logit_bias)):
            raise ValueError(f"A token id is outside the vocabulary, which runs from 0 to {size - 1}.")

    def submit(self, job: Job) -> None:
        self.check(job)
        with self._lock:
            self.waiting.append(job)
            if not self._is_busy:
                self._is_busy = True
                self._worker.submit(self._run)

    def updates(self, job: Job) -> Iterator[Update]:
        """Submit `job`, and wait for each of its updates. Leaving the loop early cancels it."""
        queue: SimpleQueue[Update | Exception] = SimpleQueue()
        job.emit, unfinished = queue.put, job.sampling.n
        self.submit(job)
        try:
            while unfinished:
                if isinstance(update := queue.get(), Exception):
                    raise update
                unfinished -= update.finish_reason is not None
                yield update
        finally:
            job.cancel()

    @torch.no_grad()
    def _run(self) -> None:
        while self._admit():
            began = time.monotonic()
            if self.starting:
                self._start_one()
            # Running replies get as much time as the slice took, so neither kind of work can starve the other.
            until = 2 * time.monotonic() - began
            while self._step() and time.monotonic() < until:
                pass

    def _admit(self) -> bool:
        """Give free places to waiting jobs. False if there is nothing left to do."""
        with self._lock:
            self.waiting = deque(job for job in self.waiting if not job.is_cancelled)
            self.starting = {job: work for job, work in self.starting.items() if not job.is_cancelled}
            free = self.max_batch - len(self.running) - sum(job.sampling.n for job in self.starting)
            while self.waiting and self.waiting[0].sampling.n <= free:
                job = self.waiting.popleft()
                self.starting[job] = job.prefill(self.model)
                free -= job.sampling.n
            self._is_busy = bool(self.starting or self.running)
            return self._is_busy

    def _start_one(self) -> None:
        """A slice for the oldest job and for the cheapest, in turn: a short prompt overtakes, and a long one moves."""
        self._slices += 1
        job = next(iter(self.starting)) if self._slices % 2 else min(self.starting, key=Job.cost)
        try:
            try:
                next(self.starting[job])
            except StopIteration as done:
                del self.starting[job]
                self._seat(job, *done.value)
        except Exception as error:
            _fail(job, error)

    def _seat(self, job: Job, cache: MemoryCache, state: Tensor) -> None:
        model, limit = self.model, job.prompt.room(self.model.window, job.sampling.max_tokens)
        rows = [
            _Running(job, Reply(model.layout, model.stop_ids, job.prompt.ids, job.sampling, limit, index), seat)
            for index, seat in enumerate(seats_after(cache, job.sampling.n))
        ]
        logits = self._logits(state)[0]
        self.running += [row for row in rows if _advance(row, logits)]

    def _step(self) -> bool:
        """One token for every running reply. False if there is none."""
        rows = self.running = [row for row in self.running if not row.job.is_cancelled]
        if not rows:
            return False
        try:
            cache = rows[0].seat.cache
            if len(cache.rows) != len(rows) or any(row.seat.cache is not cache for row in rows):
                cache = join([row.seat for row in rows])
            logits = self._logits(self.model.reader.read(cache, [row.reply.ids[-1:] for row in rows]))
        except Exception as error:
            for job in {row.job for row in rows}:
                _fail(job, error)
            return True
        self.running = [row for row, own in zip(rows, logits, strict=True) if _advance(row, own)]
        return True

    def _logits(self, states: Tensor) -> Tensor:
        return self.model.reader.logits(states).float().cpu()


def _advance(row: _Running, logits: Tensor) -> bool:
    """Whether the reply goes on."""
    try:
        update = row.reply.advance(logits)
        row.job.new_tokens += 1
        row.job.emit(update)
    except Exception as error:
        _fail(row.job, error)
        return False
    return update.finish_reason is None


def _fail(job: Job, error: Exception) -> None:
    job.cancel()
    with suppress(Exception):  # its listener may be what failed, and the others go on
        job.emit(error)
