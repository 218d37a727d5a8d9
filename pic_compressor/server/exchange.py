"""One request's jobs, from the engine's updates to OpenAI's responses and events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ..engine.jobs import Job
from ..engine.replies import BROKEN, Scored, Update
from ..engine.scheduler import Engine
from .errors import Refusal
from .metrics import Metrics
from .tenants import Sources


class Exchange:
    """The completions endpoint's shapes. The clock for the first token runs from `arrived`."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, jobs: Sequence[Job], sources: Sources, name: str, metrics: Metrics, arrived: float) -> None:
        self.jobs, self.metrics, self.arrived = jobs, metrics, arrived
        self.header = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self.sources = {} if sources is None else {"sources": sources}
        self.count = sum(job.sampling.n for job in jobs)
        self.has_logprobs = jobs[0].sampling.top_logprobs is not None
        self._queue: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self._offsets = [0] * self.count

    def start(self, engine: Engine, receive: Receive) -> None:
        loop = asyncio.get_running_loop()

        def emit(first: int, update: Update | Exception) -> None:
            own = replace(update, index=first + update.index) if isinstance(update, Update) else update
            loop.call_soon_threadsafe(self._queue.put_nowait, own)

        self._watcher = asyncio.create_task(self._watch(receive))
        for number, job in enumerate(self.jobs):
            job.emit = partial(emit, number * job.sampling.n)
            engine.submit(job)

    async def _watch(self, receive: Receive) -> None:
        """The server reports a disconnection when the client hangs up, and also when the response is complete."""
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            for job in self.jobs:
                job.cancel()
            self._queue.put_nowait(ClientDisconnect())

    async def _updates(self) -> AsyncIterator[Update]:
        unfinished, is_first = self.count, True
        while unfinished:
            update = await self._queue.get()
            if isinstance(update, Exception):
                raise update if isinstance(update, ClientDisconnect) else Refusal.unexpected(update)
            if is_first:
                self.metrics.first_token.observe(time.monotonic() - self.arrived)
            unfinished, is_first = unfinished - (update.finish_reason is not None), False
            yield update
        usage = self._usage()
        for kind, count in (usage | usage["prompt_tokens_details"]).items():
            if kind in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                self.metrics.tokens.labels(kind.removesuffix("_tokens")).inc(count)

    async def whole(self) -> dict[str, Any]:
        replies: list[list[Update]] = [[] for _ in range(self.count)]
        async for update in self._updates():
            replies[update.index].append(update)
        choices = [self._choice(updates, is_chunk=False) for updates in replies]
        return {**self.header, "object": self.whole_object, "choices": choices, "usage": self._usage(), **self.sources}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        """Server-sent events. The first holds the sources."""
        header, extra, begun = {**self.header, "object": self.chunk_object}, self.sources, set()
        try:
            async for update in self._updates():
                if update.text or update.scored or update.finish_reason or update.index not in begun:
                    choice = self._choice([update], is_chunk=True, is_first=update.index not in begun)
                    yield _event({**header, "choices": [choice], **extra})
                    extra = {}
                    begun.add(update.index)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        if with_usage:
            yield _event({**header, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        prompt, new = sum(job.prompt.num_tokens for job in self.jobs), sum(job.new_tokens for job in self.jobs)
        details = {
            "cached_tokens": sum(job.cached_tokens for job in self.jobs),
            "compressed_tokens": sum(job.prompt.compressed_tokens for job in self.jobs),
        }
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {**counts, "prompt_tokens_details": details}

    def _choice(self, updates: list[Update], is_chunk: bool, is_first: bool = True) -> dict[str, Any]:
        last, scored = updates[-1], [update.scored for update in updates if update.scored]
        logprobs = self._logprobs(scored, last.index) if self.has_logprobs else None
        text = self._text("".join(update.text for update in updates), is_chunk, is_first)
        return {"index": last.index, **text, "logprobs": logprobs, "finish_reason": last.finish_reason}

    def _text(self, text: str, is_chunk: bool, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, scored: list[Scored], index: int) -> dict[str, Any]:
        *offsets, self._offsets[index] = accumulate((len(own.token) for own in scored), initial=self._offsets[index])
        return {
            "tokens": [own.token for own in scored],
            "token_logprobs": [own.logprob for own in scored],
            "top_logprobs": [dict(reversed(own.top)) for own in scored],  # of tokens spelt alike, the likeliest stays
            "text_offset": offsets,
        }


class ChatExchange(Exchange):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str, is_chunk: bool, is_first: bool) -> dict[str, Any]:
        return {"delta" if is_chunk else "message": {**({"role": "assistant"} if is_first else {}), "content": text}}

    def _logprobs(self, scored: list[Scored], index: int) -> dict[str, Any]:
        entries = [
            {**_entry(own.token, own.logprob), "top_logprobs": [_entry(*top) for top in own.top]} for own in scored
        ]
        return {"content": entries}


def _entry(token: str, logprob: float) -> dict[str, Any]:
    return {"token": token, "logprob": logprob, "bytes": None if BROKEN in token else list(token.encode())}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
