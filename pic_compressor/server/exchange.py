"""One request's jobs, from their submission to their last update. A subclass gives them one API's shapes."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ..engine.base import BaseEngine
from ..engine.jobs import Job
from ..engine.parsing import ToolCall
from ..engine.replies import Update
from .errors import Refusal
from .metrics import Metrics

Json = dict[str, Any]


@dataclass(frozen=True)
class Work:
    """A request's jobs, and the fields that its response gains from the documents, such as `sources`."""

    jobs: Sequence[Job]
    evidence: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    compressed: int
    completion: int


@dataclass
class Section:
    """A run of a reply's thoughts or text, or one of its calls."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    text: str = ""
    call: ToolCall | None = None
    updates: int = 0  # that added to it, each of which is a token


class Exchange(ABC):
    prefix: str  # of its id

    def __init__(self, work: Work, name: str, metrics: Metrics) -> None:
        self.jobs, self.evidence, self.name, self.metrics = work.jobs, work.evidence, name, metrics
        self.id, self.created = self.prefix + secrets.token_hex(12), int(time.time())
        self.count = sum(job.sampling.n for job in self.jobs)
        self.sections: list[Section] = []
        self.last = Update(0)
        self._queue: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self._early: Update | None = None  # the first, if it was awaited before the response began

    @abstractmethod
    async def whole(self) -> Json: ...

    @abstractmethod
    def events(self) -> AsyncIterator[str]: ...

    @abstractmethod
    def error_event(self, refusal: Refusal) -> str: ...

    async def respond(self, engine: BaseEngine, receive: Receive, stream: bool, arrived: float) -> Response:
        """The clock for the first token runs from `arrived`."""
        loop, self._arrived = asyncio.get_running_loop(), arrived

        def emit(first: int, update: Update | Exception) -> None:
            numbered = replace(update, index=first + update.index) if isinstance(update, Update) else update
            loop.call_soon_threadsafe(self._queue.put_nowait, numbered)

        self._watcher = asyncio.create_task(self._watch(receive))
        for number, job in enumerate(self.jobs):
            job.emit = partial(emit, number * job.sampling.n)
            engine.submit(job)
        if not stream:
            return JSONResponse(await self.whole())
        if engine.is_remote:  # once the stream has begun, its status could no longer say that the engine is down
            self._early = await self._next_update()
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(self._guarded_events(), headers=headers, media_type="text/event-stream")

    async def _guarded_events(self) -> AsyncIterator[str]:
        try:
            async for text in self.events():
                yield text
        except ClientDisconnect:
            pass
        except Refusal as refusal:
            yield self.error_event(refusal)

    async def _watch(self, receive: Receive) -> None:
        """The server reports a disconnection when the client hangs up, and also when the response is complete."""
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            for job in self.jobs:
                job.cancel()
            self._queue.put_nowait(ClientDisconnect())

    async def _next_update(self) -> Update:
        update, self._early = self._early or await self._queue.get(), None
        if isinstance(update, Exception):
            raise update if isinstance(update, ClientDisconnect) else Refusal.of(update)
        return update

    async def updates(self) -> AsyncIterator[Update]:
        unfinished, is_first = self.count, True
        while unfinished:
            update = await self._next_update()
            if is_first:
                self.metrics.first_token.observe(time.monotonic() - self._arrived)
            unfinished, is_first, self.last = unfinished - (update.finish_reason is not None), False, update
            yield update
        for kind, count in vars(self.usage).items():
            self.metrics.tokens.labels(kind).inc(count)

    async def changes(self) -> AsyncIterator[tuple[Literal["open", "add", "close"], Section, str]]:
        """A lone reply as `sections`, each of which opens, has text added, and closes. There is at least one."""
        sections = self.sections
        async for update in self.updates():
            parts: list[Any] = [("reasoning", update.reasoning, None), ("text", update.text, None)]
            parts += [("call", call.arguments_json, call) for call in update.calls]
            parts = [part for part in parts if part[1]]
            if update.finish_reason and not parts and not sections:
                parts = [("text", "", None)]
            for kind, text, call in parts:
                if not sections or call or sections[-1].kind != kind:
                    if sections:
                        yield "close", sections[-1], ""
                    sections.append(Section(kind, len(sections), call=call))
                    yield "open", sections[-1], ""
                sections[-1].text += text
                sections[-1].updates += 1
                yield "add", sections[-1], text
        yield "close", sections[-1], ""

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt=sum(job.prompt.num_tokens for job in self.jobs),
            cached=sum(job.cached_tokens for job in self.jobs),
            compressed=sum(job.compressed_tokens for job in self.jobs),
            completion=sum(job.new_tokens for job in self.jobs),
        )


def event(data: Json) -> str:
    """A server-sent event, which is named for its data's type, if that has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
