"""The requests that are understood. Any other field, or value, is refused by name."""

import codecs
import json
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError, field_validator, model_validator

from ..engine.replies import Sampling
from .errors import Refusal

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Top = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what is unset."""
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class TextPart(Strict):
    type: Literal["text"]
    text: str


class FileId(Strict):
    file_id: str


class FilePart(Strict):
    type: Literal["file"]
    file: FileId


class ImageUrl(Strict):
    url: str
    detail: Literal["auto", "high", "low"] = "auto"


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


class Function(Strict):
    name: str
    arguments: Json[dict[str, Any]]


class ToolCall(Strict):
    id: str
    type: Literal["function"] = "function"
    function: Function


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[TextPart | FilePart | ImagePart, Field(discriminator="type")]] = []
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.content and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        return self


class StreamOptions(Strict):
    include_usage: bool = False


class Request(Strict):
    model: str | None = None  # there is one, whatever a client calls it
    user: str | None = None  # only a label
    ratio: Annotated[float, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    n: Count = 1
    stop: Annotated[list[Stop], Field(max_length=16)] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Share | None = None
    seed: int | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:200]
            if first["type"] == "extra_forbidden":
                raise Refusal(400, f"{json.dumps(param)} is not supported.", "unsupported_parameter", param) from None
            raise Refusal(
                400, f"{param or 'The body'}: {first['msg'][:300]}.", "invalid_value", param or None
            ) from None

    def sampling(self, **own: Any) -> Sampling:
        """Greedy, unless there is a temperature or another option that makes sense only with one."""
        samples = self.n > 1 or any(value is not None for value in (self.top_p, self.top_k, self.min_p))
        given: dict[str, Any] = {option.name: getattr(self, option.name, None) for option in fields(Sampling)}
        given["temperature"] = float(samples) if self.temperature is None else self.temperature
        return Sampling(**given | own)


class TextFormat(Strict):
    type: Literal["text"]


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top | None = None
    grounded: bool | None = None
    tools: list[Any] = []
    tool_choice: Literal["none", "auto"] = "auto"
    response_format: TextFormat | None = None
    store: Literal[False] = False

    def sampling(self, **own: Any) -> Sampling:
        if self.tools and self.tool_choice != "none":
            message = "This server reads tool messages, but makes no tool calls. Leave tools out."
            raise Refusal(400, message, "unsupported_parameter", "tools")
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "invalid_value", "top_logprobs")
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        top = (self.top_logprobs or 0) if self.logprobs else None
        return super().sampling(max_tokens=min(limits, default=None), top_logprobs=top)


class CompletionRequest(Request):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: Count | None = 16
    logprobs: Top | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def sampling(self, **own: Any) -> Sampling:
        return super().sampling(top_logprobs=self.logprobs)
