"""Reads a request's JSON. However it is built, that takes little time and memory, and ends at the first fault."""

import codecs
import json
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from .errors import Refusal

# Python takes up to 60 times the bytes of a small JSON value. The longest prompt of token ids is within these limits.
MAX_VALUES = 250_000
MAX_CONTAINERS = 50_000

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]


def check_values(*texts: bytes) -> None:
    """Counts the values in JSON texts without building them."""
    values = containers = 0
    for text in texts:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        if (strings := text.count(b'"') // 2) + values <= MAX_VALUES:
            text = b"".join(text.split(b'"')[::2])
        values += max(strings, text.count(b",") + text.count(b":"))
        containers += text.count(b"{") + text.count(b"[")
        if values > MAX_VALUES or containers > MAX_CONTAINERS:
            limits = f"{MAX_VALUES:,} JSON values, or {MAX_CONTAINERS:,} objects and arrays"
            raise Refusal(400, f"The body holds more than the limit of {limits}.", "invalid_value")


class Shape(BaseModel):
    """An object within a body. Clients send back whatever they have stored with it, so further fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what is unset."""
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Body(Shape):
    """A whole body. A field that is neither its own nor `ignored`, as it could not change the reply, is refused."""

    ignored: ClassVar[frozenset[str]] = frozenset(
        """
        model metadata user safety_identifier user_profile_id workspace_id client_metadata
        prompt_cache_key prompt_cache_options prompt_cache_retention cache_control cache_prompt prediction
        service_tier speed inference_geo storage_routing diagnostics billing_policy server_timeout_minutes
        reasoning_effort reasoning thinking verbosity include truncation context_management max_tool_calls
        store stream_options betas anthropic_beta anthropic_version
        """.split()  # noqa: SIM905
    )

    @classmethod
    def parse(cls, body: bytes) -> Self:
        body = body.removeprefix(codecs.BOM_UTF8)
        check_values(body)
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"Invalid JSON: {error}.", "invalid_value") from None
        for name, value in given.items() if isinstance(given, dict) else ():
            if value is not None and name not in cls.model_fields and name not in cls.ignored:
                raise Refusal(400, f"{json.dumps(name[:200])} is not supported.", "unsupported_parameter", name[:200])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            deepest = max(error.errors(include_input=False, include_context=False), key=lambda e: len(e["loc"]))
            param = ".".join(str(step)[:50] for step in deepest["loc"])[:200]
            message = f"{param or 'The body'}: {deepest['msg'][:300]}."
            raise Refusal(400, message, "invalid_value", param or None) from None


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def as_text_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given
