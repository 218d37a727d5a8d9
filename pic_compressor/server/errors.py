"""Errors, in the shape of the API that was called."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from ..engine.grammars import InvalidSchema
from ..engine.planning import PromptTooLong
from ..integrations.engines.connection import EngineError, EngineTimeout
from ..integrations.engines.replica import RequestRefused

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = TYPES | {404: "not_found_error", 413: "request_too_large"}

logger = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        """Of an unexpected error, it logs where it was raised, and not its message, which may quote a user's text."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, PromptTooLong):
            return cls(400, str(error), "context_length_exceeded", "messages")
        if isinstance(error, InvalidSchema):
            return cls(400, str(error), "invalid_json_schema")
        if isinstance(error, RequestRefused):
            return cls(400, str(error), "invalid_value")
        if isinstance(error, EngineError):  # clients are not told its address
            status, code = (504, "engine_timeout") if isinstance(error, EngineTimeout) else (502, "engine_error")
            return cls(status, f"The engine {error.reason}.{error.detail}", code)
        logger.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return cls(500, f"The server failed with {type(error).__name__}. Its log says where.")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.anthropic_body if path.startswith("/v1/messages") else self.body, self.status, headers)


@contextmanager
def refusing(param: str | None = None) -> Iterator[None]:
    """The model says what is wrong with an input by a `ValueError`."""
    try:
        yield
    except (PromptTooLong, InvalidSchema) as error:
        raise Refusal.of(error) from None
    except ValueError as error:
        raise Refusal(400, str(error), "invalid_value", param) from None
