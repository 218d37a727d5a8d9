"""The application, and its endpoints for replies."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from anyio import to_thread
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ..engine.base import BaseEngine
from ..engine.chats import Chats
from ..engine.contents import ContentCache
from ..engine.scheduler import Engine
from ..integrations.engines.fleet import Fleet
from ..integrations.engines.folder import PrefixFolder
from ..integrations.engines.remote import RemoteEngine
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore
from . import uploads
from .completions import ChatExchange, CompletionExchange
from .errors import Refusal
from .exchange import Exchange, Json
from .guard import Guard
from .keys import key_name, made_key, store_folders
from .messages import MessageExchange, MessagesBody
from .responses import ResponseBody, ResponseExchange
from .schemas import ChatBody, CompletionBody, EmbeddingBody
from .settings import Settings
from .tenants import Tenant

Result = TypeVar("Result")

router = APIRouter()


def create_app(model: PicCompressorModel, settings: Settings | None = None) -> FastAPI:
    """The ASGI application that `serve` runs.

    Args:
        model: the compressor, with the decoder that replies.
        settings: keys, a store and limits. A store without keys gets one, in its file `keys/api-key`.

    Example:
        >>> uvicorn.run(create_app(model), access_log=False)
    """
    settings = settings or Settings()
    share = settings.cache_bytes / max(len(settings.api_keys), 1)

    def open_store(folder: Path | None) -> MemoryStore:
        """A segment is compressed when it is first read, and embedded by the library's indexer."""
        return MemoryStore(folder, model, budget=None if folder else share, compress=False, embed=False)

    folders: list[Any] = [None] * max(len(settings.api_keys), 1)
    if settings.store is not None and settings.api_keys:
        folders = store_folders(settings.store, settings.api_keys, lambda folder: len(open_store(folder)))
    elif settings.store is not None:
        folders, settings = [Path(settings.store)], replace(settings, api_keys=[made_key(settings.store)])

    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=_indexing)
    state, chats = app.state, Chats(model)
    state.settings, state.tenants = settings, []
    for folder, engine in zip(folders, _engines(model, settings), strict=True):
        state.tenants.append(Tenant(chats, engine, settings, ContentCache(share), open_store(folder)))
    state.name = Path(model.decoder_name).name
    now = datetime.now(UTC)
    state.card = {"id": state.name, "object": "model", "created": int(now.timestamp()), "owned_by": "pic-compressor"}
    state.card |= {"type": "model", "display_name": state.name, "created_at": now.isoformat()}  # Anthropic's fields
    app.include_router(router)
    app.include_router(uploads.router)
    app.add_middleware(Guard, settings=settings, tenants=state.tenants)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _in_api_shape)
    return app


def _engines(model: PicCompressorModel, settings: Settings) -> Sequence[BaseEngine]:
    """One for each key. They are one and the same, or else share the other engine's servers."""
    keys = settings.api_keys or [""]
    if settings.engine is None:
        return [Engine(model, settings.max_batch)] * len(keys)
    path, share = Path(settings.engine_folder), settings.engine_folder_bytes / len(keys)
    fleet = Fleet(model, settings.engine, settings.engine_urls, path, settings.engine_key, settings.engine_timeout)
    fleet.connect()
    return [RemoteEngine(model, settings.max_batch, fleet, PrefixFolder(path, key_name(key), share)) for key in keys]


@asynccontextmanager
async def _indexing(app: FastAPI) -> AsyncIterator[None]:
    """Goes on with what an earlier run left unindexed."""
    for tenant in app.state.tenants:
        tenant.library.refresh()
    yield
    for tenant in app.state.tenants:
        await to_thread.run_sync(tenant.library.indexer.stop)


async def _in_api_shape(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail).response(request.url.path)
    name, reason = error.errors()[0]["loc"][-1], error.errors()[0]["msg"]
    return Refusal(400, f"{name}: {reason}.", "invalid_value", name).response(request.url.path)


async def _prepared(request: Request, prepare: Callable[[Tenant, bytes], Result]) -> Result:
    """What `prepare` makes of the body, in one of the key's own threads."""
    tenant, body = request.state.tenant, await request.body()
    return await to_thread.run_sync(prepare, tenant, body, abandon_on_cancel=True, limiter=tenant.threads)


async def _reply(request: Request, prepare: Callable[[Tenant, bytes], tuple[Exchange, bool]]) -> Response:
    """`prepare` gives the exchange, and whether it streams."""
    arrived = time.monotonic()
    exchange, stream = await _prepared(request, prepare)
    return await exchange.respond(request.state.tenant.engine, request.receive, stream, arrived)


@router.get("/health")
async def health() -> Json:
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.state.tenant.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: Request) -> Json:
    return {"object": "list", "data": [request.app.state.card], "has_more": False}


@router.get("/v1/models/{name:path}")
async def one_model(request: Request, name: str) -> Json:
    if name != request.app.state.name:
        raise Refusal(404, "There is no model of that name.", "model_not_found", "model")
    return request.app.state.card


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    def prepare(tenant: Tenant, data: bytes) -> tuple[Exchange, bool]:
        body, name = ChatBody.parse(data), request.app.state.name
        return ChatExchange(tenant.chat(body), name, tenant.metrics, body.stream_options.include_usage), body.stream

    return await _reply(request, prepare)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    def prepare(tenant: Tenant, data: bytes) -> tuple[Exchange, bool]:
        body, name = CompletionBody.parse(data), request.app.state.name
        work = tenant.completion(body)
        return CompletionExchange(work, name, tenant.metrics, body.stream_options.include_usage), body.stream

    return await _reply(request, prepare)


@router.post("/v1/responses")
async def responses(request: Request) -> Response:
    def prepare(tenant: Tenant, data: bytes) -> tuple[Exchange, bool]:
        body, name, history = ResponseBody.parse(data), request.app.state.name, tenant.history
        previous = history.get(body.previous_response_id, "previous_response_id") if body.previous_response_id else None
        work = tenant.chat(body.chat(previous.items if previous else []))
        return ResponseExchange(work, name, tenant.metrics, body, previous, history), body.stream

    return await _reply(request, prepare)


@router.get("/v1/responses/{response_id}")
async def one_response(request: Request, response_id: str) -> Response:
    return JSONResponse(request.state.tenant.history.get(response_id).response)


@router.delete("/v1/responses/{response_id}")
async def remove_response(request: Request, response_id: str) -> Json:
    request.state.tenant.history.remove(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    def prepare(tenant: Tenant, data: bytes) -> tuple[Exchange, bool]:
        body = MessagesBody.parse(data)
        return MessageExchange(tenant.chat(body.chat()), request.app.state.name, tenant.metrics), body.stream

    return await _reply(request, prepare)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Json:
    count = await _prepared(request, lambda tenant, data: tenant.count_tokens(MessagesBody.parse(data).chat()))
    return {"input_tokens": count}


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    return await _prepared(request, lambda tenant, data: JSONResponse(tenant.embed(EmbeddingBody.parse(data))))
