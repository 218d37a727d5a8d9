"""What the server needs of an engine, whether it decodes in this process or has another program do so."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Literal

from ..model.modeling_pic import PicCompressorModel
from .contents import ContentCache
from .jobs import Job
from .planning import fit
from .replies import Reply, Update

MAX_BATCH = 16

Stage = Literal["waiting", "starting", "running"]


class BaseEngine(ABC):
    """Runs jobs in threads of its own, and writes up to `max_batch` replies at once."""

    is_remote = False  # if so, it may be down

    def __init__(self, model: PicCompressorModel, max_batch: int = MAX_BATCH) -> None:
        self.model, self.max_batch = model, max_batch

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @abstractmethod
    def jobs(self, stage: Stage) -> list[Job]:
        """A running job is listed once for each reply that is being written."""

    @abstractmethod
    def _enqueue(self, job: Job) -> None: ...

    def forget(self, cache: ContentCache) -> None:
        """Drop all that was kept for the key whose `cache` this is."""
        cache.clear()

    def check(self, job: Job) -> None:
        """Refuse a job that could never run."""
        fit(job.prompt, self.model.window, max_tokens=1)
        if job.sampling.n > self.max_batch:
            raise ValueError(f"n is {job.sampling.n}, and the limit is {self.max_batch}.")
        size = self.model.config.vocab_size
        if not all(0 <= token < size for token in job.sampling.logit_bias):
            raise ValueError(f"A token id is outside the vocabulary, which runs from 0 to {size - 1}.")

    def submit(self, job: Job) -> None:
        if job.form.known is None:
            self._enqueue(job)
        else:
            self._recite(job, job.form.known)

    def updates(self, job: Job) -> Iterator[Update]:
        """Submit `job`, and wait for each of its updates. Leaving the loop early cancels it."""
        queue: SimpleQueue[Update | Exception] = SimpleQueue()
        job.emit, unfinished = queue.put, job.sampling.n
        self.check(job)
        self.submit(job)
        try:
            while unfinished:
                if isinstance(update := queue.get(), Exception):
                    raise update
                unfinished -= update.finish_reason is not None
                yield update
        finally:
            job.cancel()

    def _recite(self, job: Job, ids: list[int]) -> None:
        for reply in self._replies(job, len(ids)):
            updates = [reply.take(ids[0])]
            while not updates[-1].finish_reason:
                updates.append(reply.take(ids[len(updates)]))
            job.new_tokens += len(updates)
            job.emit(Update.join(updates))

    def _replies(self, job: Job, room: int) -> list[Reply]:
        limit = min(job.sampling.max_tokens or room, room)
        return [Reply(self.model, job.prompt.ids, job.sampling, job.form, limit, at) for at in range(job.sampling.n)]
