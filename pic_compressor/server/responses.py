"""OpenAI's `/v1/responses`, as a chat."""

import json
from collections.abc import AsyncIterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from . import schemas
from .bodies import Items, Shape, as_text_parts
from .errors import Refusal
from .exchange import Exchange, Json, Section, Work, event
from .history import History, Stored
from .metrics import Metrics
from .schemas import Called, ChatBody, Message, ToolCall

ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class TextPart(Shape):
    type: Literal["text", "input_text", "output_text"]
    text: str

    def for_chat(self) -> schemas.Part:
        return schemas.TextPart(text=self.text)


class ImagePart(Shape):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"

    def for_chat(self) -> schemas.Part:
        return schemas.ImagePart(image_url=schemas.ImageUrl(url=self.image_url, detail=self.detail))


class FilePart(schemas.File):
    type: Literal["input_file"]

    def for_chat(self) -> schemas.Part:
        return schemas.FilePart(file=self)


Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]
Content = Annotated[Items[Part], BeforeValidator(as_text_parts)]


class MessageItem(Shape):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Called):
    type: Literal["function_call"]
    call_id: str


class ResultItem(Shape):
    type: Literal["function_call_output"]
    call_id: str
    output: Content = []


class ReasoningItem(Shape):
    type: Literal["reasoning"]


def _as_items(given: Any) -> Any:
    """A message need not name its type."""
    if isinstance(given, list):
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in given]
    return [{"type": "message", "role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[MessageItem | CallItem | ResultItem | ReasoningItem, Field(discriminator="type")]
ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Item])


class Tool(schemas.Function):
    type: Literal["function"]


class Format(schemas.JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Shape):
    format: Format = Format()


class ResponseBody(schemas.Options):
    input: Annotated[Items[Item], Field(max_length=schemas.MAX_MESSAGES), BeforeValidator(_as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: schemas.Count | None = None
    tools: Annotated[Items[Tool], Field(max_length=schemas.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | schemas.Name = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    store: bool = True
    metadata: Annotated[dict[str, str], Field(fail_fast=True, max_length=64)] = {}
    grounded: bool | None = None
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0

    def chat(self, earlier: list[Item]) -> ChatBody:
        """The chat that goes on from the `earlier` items."""
        messages = _messages([*earlier, *self.input])
        if self.instructions:
            messages.insert(0, Message(role="system", content=[schemas.TextPart(text=self.instructions)]))
        if not messages:
            raise Refusal(400, "input holds no message.", "invalid_value", "input")
        choice = self.tool_choice
        return ChatBody.model_construct(
            **self.options,
            messages=messages,
            max_tokens=self.max_output_tokens,
            grounded=self.grounded,
            tools=[schemas.Tool(function=tool) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else schemas.NamedTool(function=choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=schemas.ResponseFormat(type=self.text.format.type, json_schema=self.text.format),
        )


def _messages(items: list[Item]) -> list[Message]:
    """A reply's text and calls are one message. Its thoughts are left out, as templates would leave them."""
    messages: list[Message] = []
    for item in items:
        if isinstance(item, CallItem):
            if not messages or messages[-1].role != "assistant":
                messages.append(Message(role="assistant"))
            messages[-1].tool_calls.append(ToolCall(id=item.call_id, function=item))
        elif isinstance(item, ResultItem):
            parts = [part.for_chat() for part in item.output]
            messages.append(Message(role="tool", tool_call_id=item.call_id, content=parts))
        elif isinstance(item, MessageItem):
            messages.append(Message.model_construct(role=item.role, content=[part.for_chat() for part in item.content]))
    return messages


class ResponseExchange(Exchange):
    prefix = "resp_"

    def __init__(
        self, work: Work, name: str, metrics: Metrics, body: ResponseBody, previous: Stored | None, history: History
    ) -> None:
        super().__init__(work, name, metrics)
        self.body, self.previous, self.history = body, previous, history
        self._numbers = count()

    async def whole(self) -> Json:
        async for _ in self.changes():
            pass
        return self._finished()

    async def events(self) -> AsyncIterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))
        async for change, section, text in self.changes():
            item, name = self._item(section, is_open=change != "close"), TEXT_EVENTS[section.kind]
            place: Json = {"item_id": item["id"], "output_index": section.index}
            place |= {} if section.call else {"content_index": 0}
            logprobs: Json = {"logprobs": []} if section.kind == "text" else {}
            if change == "open":
                yield self._event("output_item.added", output_index=section.index, item=item)
                if not section.call:
                    yield self._event("content_part.added", **place, part=_part(section))
            elif change == "add":
                yield self._event(f"{name}.delta", **place, **logprobs, delta=text)
            else:
                said = {"arguments": section.text, "name": item["name"]} if section.call else {"text": section.text}
                yield self._event(f"{name}.done", **place, **logprobs, **said)
                if not section.call:
                    yield self._event("content_part.done", **place, part=_part(section))
                yield self._event("output_item.done", output_index=section.index, item=item)
        response = self._finished()
        yield self._event(response["status"], response=response)

    def error_event(self, refusal: Refusal) -> str:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": str(refusal)}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _item(self, section: Section, is_open: bool = False) -> Json:
        is_cut = self.last.finish_reason == "length" and section is self.sections[-1]
        item: Json = {"id": f"{ITEM_PREFIXES[section.kind]}_{self.id.removeprefix(self.prefix)}{section.index}"}
        item["status"] = "in_progress" if is_open else "incomplete" if is_cut else "completed"
        if call := section.call:
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": section.text}
        item["content"] = [] if is_open else [_part(section)]
        kind = (
            {"type": "message", "role": "assistant"} if section.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | kind

    def _response(self, status: str) -> Json:
        body, sampling = self.body, self.jobs[0].sampling
        echoed = {
            "instructions",
            "previous_response_id",
            "max_output_tokens",
            "parallel_tool_calls",
            "metadata",
            "store",
        }
        choice = body.tool_choice
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(section) for section in self.sections],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p or 1.0,
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name},
            "tools": [tool.model_dump() | {"strict": None} for tool in body.tools],
            **body.model_dump(include=echoed),
            **self.evidence,
        }

    def _finished(self) -> Json:
        response, usage = (
            self._response("incomplete" if self.last.finish_reason == "length" else "completed"),
            self.usage,
        )
        details = {"cached_tokens": usage.cached, "cache_write_tokens": 0, "compressed_tokens": usage.compressed}
        thoughts = sum(section.updates for section in self.sections if section.kind == "reasoning")
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": details,
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": thoughts},
            "total_tokens": usage.prompt + usage.completion,
        }
        if self.body.store:
            new = [*self.body.input, *ITEMS.validate_python(response["output"])]
            earlier, earlier_bytes = (self.previous.items, self.previous.item_bytes) if self.previous else ([], 0)
            item_bytes = earlier_bytes + len(ITEMS.dump_json(new))
            kept = {name: x for name, x in response.items() if name not in self.evidence}  # it must not outlive a file
            self.history.add(Stored(kept, earlier + new, item_bytes, item_bytes + len(json.dumps(kept))))
        return response


def _part(section: Section) -> Json:
    if section.kind == "reasoning":
        return {"type": "reasoning_text", "text": section.text}
    return {"type": "output_text", "text": section.text, "annotations": [], "logprobs": []}
