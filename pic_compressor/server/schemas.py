"""The bodies of OpenAI's chats, completions and embeddings. The other APIs' chats are translated into its messages."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from transformers import GenerationConfig

from ..engine.sampling import Sampling
from .bodies import Body, Items, Shape, as_list, as_text_parts
from .errors import Refusal

MAX_MESSAGES = 4096
MAX_TOOLS = 512
DEFAULT_TOP_K = 50  # that of transformers' own sampling

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Top = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Stops = Annotated[Items[Stop], Field(max_length=16), BeforeValidator(as_list)]
Bias = Annotated[float, Field(ge=-100, le=100)]


class TextPart(Shape):
    type: Literal["text"] = "text"
    text: str


class File(Shape):
    """An uploaded file, or one that comes along in base64."""

    file_id: str | None = None
    file_data: str | None = None
    filename: str = "file"


class FilePart(Shape):
    type: Literal["file"] = "file"
    file: File


class ImageUrl(Shape):
    url: str
    detail: str = "auto"


class ImagePart(Shape):
    type: Literal["image_url"] = "image_url"
    image_url: ImageUrl


Part = Annotated[TextPart | FilePart | ImagePart, Field(discriminator="type")]


class Called(Shape):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part], BeforeValidator(as_text_parts)] = []
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.content and self.role not in ("assistant", "tool"):
            raise ValueError("a message needs content")
        return self


class Function(Shape):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Shape):
    type: Literal["function"] = "function"
    function: Function


class Name(Shape):
    name: str


class NamedTool(Shape):
    type: Literal["function"] = "function"
    function: Name


class JsonSchema(Shape):
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    @property
    def value(self) -> dict[str, Any]:
        return {"type": "object"} if self.schema_ is None else self.schema_


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()


TEXT_FORMAT = ResponseFormat(type="text")


class StreamOptions(Shape):
    include_usage: bool = False


class Options(Body):
    """What every kind of reply takes."""

    ratio: Annotated[float, Field(ge=1)] | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    seed: int | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Options.model_fields}


class OpenAiOptions(Options):
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    n: Count = 1
    stop: Stops = []
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[dict[Annotated[int, Field(strict=False)], Bias], Field(fail_fast=True)] = {}

    def sampling(self, config: GenerationConfig, **settled: Any) -> Sampling:
        """What the request leaves out is as the model's `config` has it, or else as the API has it."""
        given: dict[str, Any] = {option.name: getattr(self, option.name, None) for option in fields(Sampling)} | settled
        given["top_p"] = None if self.top_p == 1 else self.top_p
        defaults = {"temperature": 1.0, "top_k": DEFAULT_TOP_K}
        for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
            choices = given[name], getattr(config, name, None), defaults.get(name)
            given[name] = next((choice for choice in choices if choice is not None), None)
        given["top_k"] = max(given["top_k"], 0)  # vLLM's clients send -1 for none
        return Sampling(**given)


class ChatBody(OpenAiOptions):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top | None = None
    grounded: bool | None = None
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = TEXT_FORMAT
    modalities: Items[Literal["text"]] = []
    continue_final_message: bool = False

    def sampling(self, config: GenerationConfig, **settled: Any) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "invalid_value", "top_logprobs")
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        top = (self.top_logprobs or 0) if self.logprobs else None
        return super().sampling(config, max_tokens=min(limits, default=None), top_logprobs=top)


class CompletionBody(OpenAiOptions):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count | None = 16
    logprobs: Top | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def sampling(self, config: GenerationConfig, **settled: Any) -> Sampling:
        return super().sampling(config, top_logprobs=self.logprobs)


class EmbeddingBody(Body):
    input: Annotated[Items[Any], Field(min_length=1, max_length=2048), BeforeValidator(as_list)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
