"""The endpoints."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from ..engine.contents import ContentCache
from ..engine.jobs import Job
from ..engine.prompts import Prompter
from ..engine.scheduler import Engine
from ..model.modeling_pic import PicCompressorModel
from .errors import Refusal
from .exchange import ChatExchange, Exchange
from .guard import Guard
from .library import Library, store_folders
from .metrics import Metrics
from .schemas import ChatRequest, CompletionRequest
from .schemas import Request as Asked
from .settings import Settings
from .tenants import Sources, Tenant, refusing

PURPOSES = ("user_data", "assistants")

router = APIRouter()


def create_app(model: PicCompressorModel, settings: Settings | None = None) -> FastAPI:
    """The ASGI application that `serve` runs.

    Args:
        model: the compressor, with the decoder that replies.
        settings: keys, a store and limits.

    Example:
        >>> uvicorn.run(create_app(model), access_log=False)
    """
    settings = settings or Settings()
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    state, folders, prompter = app.state, store_folders(settings.store, settings.api_keys), Prompter(model)
    share = settings.cache_bytes / len(folders)
    state.tenants = [Tenant(prompter, settings, ContentCache(share), Library(own, model, share)) for own in folders]
    state.engine = Engine(model, settings.max_batch)
    state.metrics = Metrics(state.engine, [tenant.cache for tenant in state.tenants])
    name = Path(model.decoder_name).name
    state.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pic-compressor"}
    app.include_router(router)
    app.add_middleware(Guard, settings=settings, metrics=state.metrics)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _in_openai_shape)
    return app


async def _in_openai_shape(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail).response()
    first = error.errors()[0]
    return Refusal(400, f"{first['loc'][-1]}: {first['msg']}.", "invalid_value", first["loc"][-1]).response()


def _tenant(request: Request) -> Tenant:
    return request.app.state.tenants[request.state.tenant]


@router.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [request.app.state.card]}


@router.get("/v1/models/{name:path}")
async def one_model(request: Request, name: str) -> dict[str, Any]:
    if name != request.app.state.card["id"]:
        raise Refusal(404, "There is no model of that name.", "model_not_found", "model")
    return request.app.state.card


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    return await _reply(request, ChatRequest, _tenant(request).chat, ChatExchange)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await _reply(request, CompletionRequest, _tenant(request).completion, Exchange)


async def _reply(request: Request, schema: type[Asked], lay_out: Callable, kind: type[Exchange]) -> Response:
    state, arrived, body = request.app.state, time.monotonic(), await request.body()

    def prepare() -> tuple[Asked, list[Job], Sources]:
        asked = schema.parse(body)
        sampling = asked.sampling()
        prompts, sources = lay_out(asked)
        jobs = [Job(prompt, sampling, _tenant(request).cache) for prompt in prompts]
        with refusing("invalid_value"):
            for job in jobs:
                state.engine.check(job)
        return asked, jobs, sources

    asked, jobs, sources = await run_in_threadpool(prepare)
    exchange = kind(jobs, sources, state.card["id"], state.metrics, arrived)
    exchange.start(state.engine, request.receive)
    if not asked.stream:
        return JSONResponse(await exchange.whole())
    events, unbuffered = exchange.events(asked.stream_options.include_usage), {"X-Accel-Buffering": "no"}
    return StreamingResponse(
        events, headers={"Cache-Control": "no-cache", **unbuffered}, media_type="text/event-stream"
    )


@router.post("/v1/files")
async def add_file(request: Request) -> dict[str, Any]:
    async with request.form(max_files=1, max_fields=8) as form:
        file, purpose = form.get("file"), form.get("purpose", PURPOSES[0])
        if unknown := form.keys() - {"file", "purpose"}:
            raise Refusal(400, f"{min(unknown)[:100]!a} is not supported.", "unsupported_parameter")
        if not isinstance(file, UploadFile):
            raise Refusal(400, "Send the document as the multipart file named file.", "invalid_value", "file")
        if purpose not in PURPOSES:
            raise Refusal(400, f"purpose must be {' or '.join(PURPOSES)}.", "invalid_value", "purpose")
        return await run_in_threadpool(_tenant(request).library.add, file.file, file.filename or "", str(purpose))


@router.get("/v1/files")
def list_files(
    request: Request,
    purpose: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
    limit: int = 10_000,
) -> dict[str, Any]:
    files = [file for file in _tenant(request).library.files() if purpose in (None, file["purpose"])]
    files = files if order == "asc" else files[::-1]
    ids = [file["id"] for file in files]
    if limit < 1 or after not in (None, *ids):
        raise Refusal(400, "limit must be at least 1, and after a listed file's id.", "invalid_value")
    files = files[ids.index(after) + 1 if after else 0 :]
    return {"object": "list", "data": files[:limit], "has_more": len(files) > limit}


@router.get("/v1/files/{file_id}")
def one_file(request: Request, file_id: str) -> dict[str, Any]:
    return _tenant(request).library.file(file_id)


@router.get("/v1/files/{file_id}/content")
def file_text(request: Request, file_id: str) -> Response:
    return PlainTextResponse(_tenant(request).library.text(file_id), headers={"X-Content-Type-Options": "nosniff"})


@router.delete("/v1/files/{file_id}")
def remove_file(request: Request, file_id: str) -> dict[str, Any]:
    _tenant(request).library.remove(file_id)
    return {"id": file_id, "object": "file", "deleted": True}
