"""The endpoints for files."""

from typing import Literal

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.datastructures import UploadFile

from .errors import Refusal
from .exchange import Json

PURPOSES = ("user_data", "assistants")

router = APIRouter()


@router.post("/v1/files")
async def add_file(request: Request) -> Json:
    tenant = request.state.tenant
    async with request.form(max_files=1, max_fields=8) as form:
        file, purpose = form.get("file"), form.get("purpose", PURPOSES[0])
        if unknown := form.keys() - {"file", "purpose"}:
            raise Refusal(400, f"{min(unknown)[:100]!a} is not supported.", "unsupported_parameter")
        if not isinstance(file, UploadFile):
            raise Refusal(400, "Send the document as the multipart file named file.", "invalid_value", "file")
        if purpose not in PURPOSES:
            raise Refusal(400, f"purpose must be {' or '.join(PURPOSES)}.", "invalid_value", "purpose")
        given = file.file, file.filename or "", purpose
        return await to_thread.run_sync(
            tenant.library.add, *given, abandon_on_cancel=True, limiter=tenant.upload_threads
        )


@router.get("/v1/files")
def list_files(
    request: Request,
    purpose: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
    limit: int = 10_000,
) -> Json:
    if limit < 1:
        raise Refusal(400, "limit must be at least 1.", "invalid_value", "limit")
    files = request.state.tenant.library.files(after, is_ascending=order == "asc")
    files = [file for file in files if purpose in (None, file["purpose"])]
    return {"object": "list", "data": files[:limit], "has_more": len(files) > limit}


@router.get("/v1/files/{file_id}")
def one_file(request: Request, file_id: str) -> Json:
    return request.state.tenant.library.file(file_id)


@router.get("/v1/files/{file_id}/content")
def file_text(request: Request, file_id: str) -> Response:
    return PlainTextResponse(request.state.tenant.library.text(file_id), headers={"X-Content-Type-Options": "nosniff"})


@router.delete("/v1/files/{file_id}")
def remove_file(request: Request, file_id: str) -> Json:
    request.state.tenant.library.remove(file_id)
    return {"id": file_id, "object": "file", "deleted": True}
