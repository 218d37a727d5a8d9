"""Continuous batching: one pass a step for the running replies, with newcomers' work in slices between steps.

Jobs that share a cache belong to one key. Keys share the places and the slices evenly, and what one leaves goes to
the others.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.attention.cache import MemoryCache
from ..model.modeling_pic import PicCompressorModel
from .base import MAX_BATCH, BaseEngine, Stage
from .contents import ContentCache
from .jobs import Job
from .replies import Reply
from .rows import ReplyRow, join, rows_after


@dataclass(eq=False)
class _Running:
    job: Job
    reply: Reply
    reply_row: ReplyRow


class Engine(BaseEngine):
    """Decodes with the PIC model itself, in one thread."""

    def __init__(self, model: PicCompressorModel, max_batch: int = MAX_BATCH) -> None:
        super().__init__(model, max_batch)
        self.waiting: deque[Job] = deque()
        self.starting: dict[Job, Iterator[None]] = {}
        self.running: list[_Running] = []  # those past `max_batch` pause
        self._worker, self._lock, self._is_busy = ThreadPoolExecutor(1, "pic-engine"), threading.Lock(), False
        self._turns: dict[ContentCache, int] = {}  # for each key with a starting job, how many slices it has had

    @property
    def is_busy(self) -> bool:
        return self._is_busy

    def jobs(self, stage: Stage) -> list[Job]:
        if stage == "running":
            return [row.job for row in self.running]
        return list(self.waiting if stage == "waiting" else self.starting)

    def _enqueue(self, job: Job) -> None:
        with self._lock:
            self.waiting.append(job)
            if not self._is_busy:
                self._is_busy = True
                self._worker.submit(self._run)

    @torch.no_grad()
    def _run(self) -> None:
        while self._admit():
            began = time.monotonic()
            is_unfinished = bool(self.starting) and not self._start_one()
            # Running replies get as much time as a slice of a long prompt took, so neither kind of work starves. A
            # short prompt does not wait so, since a step costs little more for each further reply.
            until = 2 * time.monotonic() - began
            while self._step() and is_unfinished and time.monotonic() < until:
                pass

    def _admit(self) -> bool:
        """Let in the waiting jobs for which there is a free place, or one of their key's share. False if idle."""
        with self._lock:
            jobs = [job for job in self.waiting if not job.is_cancelled]
            self.starting = {job: work for job, work in self.starting.items() if not job.is_cancelled}
            held = Counter(row.job.cache for row in self.running)
            for job in self.starting:
                held[job.cache] += job.sampling.n
            share = max(self.max_batch // (len(held.keys() | {job.cache for job in jobs}) or 1), 1)
            self.waiting = deque()
            for job in jobs:
                if held.total() < self.max_batch or held[job.cache] < share:
                    self.starting[job] = job.prefill(self.model)
                    held[job.cache] += job.sampling.n
                else:
                    self.waiting.append(job)
            self._is_busy = bool(self.starting or self.running)
            return self._is_busy

    def _start_one(self) -> bool:
        """A slice for the next key, for its oldest job and its shortest in turn. Whether that job has been read."""
        least = min(self._turns.values(), default=0)
        self._turns = {job.cache: self._turns.get(job.cache, least) for job in self.starting}
        key = min(self._turns, key=self._turns.__getitem__)
        self._turns[key] += 1
        jobs = [job for job in self.starting if job.cache is key]
        job = jobs[0] if self._turns[key] % 2 else min(jobs, key=lambda job: job.unread)
        try:
            with self.model.reader.refreshed():
                is_read = next(self.starting[job], True)  # a slice gives None
            if is_read:
                del self.starting[job]
                self._admit_row(job, *job.hand_over())
        except Exception as error:
            job.fail(error)
        return job not in self.starting

    def _admit_row(self, job: Job, cache: MemoryCache, state: Tensor) -> None:
        replies, logits = self._replies(job, self.model.window - job.positions), self._logits(state)[0]
        rows = [_Running(job, *pair) for pair in zip(replies, rows_after(cache, len(replies)), strict=True)]
        self.running = self.running + [row for row in rows if self._advance(row, logits)]

    def _step(self) -> bool:
        """One token for every reply that has a place. False if there is none."""
        self.running = [row for row in self.running if not row.job.is_cancelled]
        if not (rows := self._placed()):
            return False
        try:
            cache = rows[0].reply_row.cache
            if [(row.reply_row.cache, row.reply_row.row) for row in rows] != [
                (cache, at) for at in range(len(cache.rows))
            ]:
                cache = join([row.reply_row for row in rows])
            logits = self._logits(self.model.reader.read(cache, [row.reply.ids[-1:] for row in rows]))
        except Exception as error:
            for job in {row.job for row in rows}:
                job.fail(error)
            return True
        ended = {row for row, scores in zip(rows, logits, strict=True) if not self._advance(row, scores)}
        self.running = [row for row in self.running if row not in ended]
        return True

    def _placed(self) -> list[_Running]:
        """Every key's first reply, then every key's second, and so on."""
        counts: Counter[ContentCache] = Counter()
        ranks = {}
        for row in self.running:
            ranks[row] = counts[row.job.cache] = counts[row.job.cache] + 1
        chosen = set(sorted(self.running, key=ranks.__getitem__)[: self.max_batch])
        return [row for row in self.running if row in chosen]

    def _logits(self, states: Tensor) -> Tensor:
        return self.model.reader.logits(states).float().cpu()

    def _advance(self, row: _Running, logits: Tensor) -> bool:
        """Whether the reply goes on."""
        try:
            update = row.reply.advance(logits)
            row.job.new_tokens += 1
            if update.finish_reason and update.index == 0:
                row.job.keep_reply(self.model, row.reply_row, row.reply.ids[:-1])
            row.job.emit(update)
        except Exception as error:
            row.job.fail(error)
            return False
        return update.finish_reason is None
