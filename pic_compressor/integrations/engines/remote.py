"""Runs one tenant's jobs on other engines' servers: we compress and keep memories, and they decode."""

import hashlib
import math
import os
from collections.abc import Generator, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import torch

from ...engine.base import BaseEngine, Stage
from ...engine.blocks import Role
from ...engine.contents import ContentCache
from ...engine.jobs import Job, compress_block
from ...engine.planning import Part, fit
from ...engine.replies import Reply, Update
from ...model.hub.saving import claim
from ...model.memory.memory import Memory
from ...model.modeling_pic import PicCompressorModel
from .cells import Cells
from .connection import EngineError
from .fleet import Fleet
from .folder import PrefixFolder
from .replica import MemoryNotLoaded, Prefix, Replica, Request, Step


class _Cancelled(Exception):
    pass


class RemoteEngine(BaseEngine):
    """A prompt up to its last memory is a prefix, which the engine loads from `folder`. The rest is sent as ids."""

    is_remote = True

    def __init__(self, model: PicCompressorModel, max_batch: int, fleet: Fleet, folder: PrefixFolder) -> None:
        super().__init__(model, max_batch)
        self.fleet, self.folder = fleet, folder
        self._stages: dict[Job, Stage] = {}
        self._workers = ThreadPoolExecutor(max_batch, "pic-remote")

    @property
    def is_busy(self) -> bool:
        return bool(self._stages)

    def jobs(self, stage: Stage) -> list[Job]:
        return [job for job, reached in self._stages.copy().items() if reached == stage]

    def forget(self, cache: ContentCache) -> None:
        super().forget(cache)
        self.folder.clear()

    def _enqueue(self, job: Job) -> None:
        self._stages[job] = "waiting"
        self._workers.submit(self._run, job)

    @torch.no_grad()
    def _run(self, job: Job) -> None:
        try:
            for index in range(job.sampling.n):
                self._stages[job] = "starting"
                self._reply(job, index)
        except _Cancelled:
            pass
        except Exception as error:
            job.fail(error)
        finally:
            del self._stages[job]
            if not job.may_keep:  # a file was deleted meanwhile, and the job may have written its memory since
                self.folder.clear()

    def _reply(self, job: Job, index: int) -> None:
        """The engine counts the tokens, and we tell text from thoughts, calls and stop strings as for our own."""
        reply = Reply(self.model, [], job.sampling, job.form, math.inf, index)
        with closing(self._steps(job, index)) as steps:
            for step in steps:
                _check_wanted(job)
                if self._stages[job] != "running" and not index:
                    job.cached_tokens += step.cached
                self._stages[job] = "running"
                job.new_tokens += step.count
                for update in _updates(reply, step):
                    job.emit(update)
                    if update.finish_reason:
                        return

    def _steps(self, job: Job, index: int) -> Generator[Step]:
        """From the first replica that begins to reply. If none does, the error is that of the first choice."""
        topic, errors = self._topic(job), []
        for replica in self.fleet.ranked(topic):
            has_begun = False
            try:
                with closing(self._steps_from(replica, job, index, topic)) as steps:
                    for step in steps:
                        has_begun = True
                        yield step
                return
            except EngineError as error:
                self.fleet.report(replica, error)
                if has_begun:
                    raise
                errors.append(error)
        raise errors[0]

    def _steps_from(self, replica: Replica, job: Job, index: int, topic: str) -> Generator[Step]:
        try:
            yield from replica.generate(self._request(replica, job, index, topic, is_retry=False))
        except MemoryNotLoaded:  # the slot was lost, the file removed or damaged, or the server started anew
            replica.distrust()
            yield from replica.generate(self._request(replica, job, index, topic, is_retry=True))

    def _topic(self, job: Job) -> str:
        """A prompt's documents or, if it has none, its first words after the system prompt."""
        blocks = job.prompt.blocks
        chosen = [block for block in blocks if block.is_piece] or [b for b in blocks if b.role != Role.SYSTEM][:1]
        return hashlib.sha256(repr([self.folder.tenant, *(block.content for block in chosen)]).encode()).hexdigest()

    def _request(self, replica: Replica, job: Job, index: int, topic: str, is_retry: bool) -> Request:
        _check_wanted(job)
        replica.connect()
        parts = fit(job.prompt, replica.window, job.sampling.max_tokens)
        count = max((at for at, part in enumerate(parts, 1) if not part.is_text), default=0)
        prefix, cached = self._prefix(replica, job, parts[:count], is_retry) if count else (None, 0)
        ids = [token for part in parts[count:] for token in part.block.tokens.ids]
        if not index:
            job.cached_tokens = cached
            job.compressed_tokens = sum(part.block.num_tokens for part in parts if part.slots < part.block.num_tokens)
        room = replica.window - len(ids) - (prefix.length if prefix else 0)
        sampling = replace(job.sampling.for_reply(index), max_tokens=min(job.sampling.max_tokens or room, room))
        schema = job.form.grammar.schema if job.form.grammar else None
        return Request(prefix, ids, sampling, self.folder.tenant, topic, schema)

    def _prefix(self, replica: Replica, job: Job, parts: Sequence[Part], is_retry: bool) -> tuple[Prefix, int]:
        """Its file, and how many of its tokens were not read again. A file is named for what it is made of."""
        content = [item for part in parts for item in (part.block.tokens.ids if part.is_text else [_key(part)])]
        makers = self.model.fingerprint, self.model.compressor_digest, self.model.config.fit_values
        path = self.folder.file(repr([makers, content]), replica.suffix)
        if not is_retry and (prefix := _reuse(replica, path)):
            return prefix, sum(part.block.num_tokens for part in parts)
        with claim(self.folder.path, f"making {path.name}"):  # requests that come together compress it once
            if not is_retry and (prefix := _reuse(replica, path)):
                return prefix, sum(part.block.num_tokens for part in parts)
            job.cache.bind(self.model.fingerprint)
            cached = sum(part.block.num_tokens for part in parts if not part.is_text and job.cache.piece(_key(part)))
            read = [part.block.tokens.ids if part.is_text else self._memory(job, part) for part in parts]
            with self.fleet.computing:
                cells = Cells.of(self.model.reader, read)
            path.unlink(missing_ok=True)  # a damaged file would not be known for ours
            prefix = replica.write(path, cells)
        self.folder.trim(keep=path)
        return prefix, cached

    def _memory(self, job: Job, part: Part) -> Memory:
        if memory := job.cache.piece(_key(part)):
            return memory
        slices = compress_block(self.model, part.block, part.slots, even=True)
        try:
            while True:
                _check_wanted(job)
                with self.fleet.computing:
                    next(slices)
        except StopIteration as end:
            if job.may_keep:
                job.cache.add_piece(_key(part), end.value)
            return end.value


def _key(part: Part) -> Hashable:
    return "even", tuple(part.block.content), part.slots


def _reuse(replica: Replica, path: Path) -> Prefix | None:
    with suppress(OSError, ValueError):
        os.utime(path)
        return replica.open(path)
    return None


def _check_wanted(job: Job) -> None:
    if job.is_cancelled:
        raise _Cancelled


def _updates(reply: Reply, step: Step) -> Iterator[Update]:
    for number, token in enumerate(step.ids, 1):
        is_scored = reply.sampling.top_logprobs is not None and number == len(step.ids) and token not in reply.stop_ids
        yield reply.take(token, [reply.scored(token, step.logprob, step.top)] if is_scored else [])
    if step.finish_reason:
        yield reply.end(step.finish_reason)
