"""Anthropic's `/v1/messages`, as a chat."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from . import schemas
from .bodies import Items, Shape, as_text_parts
from .errors import Refusal
from .exchange import Exchange, Json, Section, event
from .schemas import Called, ChatBody, Message, TextPart, ToolCall

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
DELTAS = {"reasoning": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}


class Source(Shape):
    type: Literal["base64", "text", "file"]
    data: str = ""
    file_id: str | None = None


class Attachment(Shape):
    type: Literal["image", "document"]
    source: Source

    def for_chat(self) -> schemas.Part:
        source = self.source
        if self.type == "image":
            return schemas.ImagePart(image_url=schemas.ImageUrl(url=f"data:;base64,{source.data}"))
        if source.type == "text":
            return TextPart(text=source.data)
        return schemas.FilePart(file=schemas.File(file_id=source.file_id, file_data=source.data or None))


class ToolUse(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResult(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[TextPart | Attachment, Field(discriminator="type")]], BeforeValidator(as_text_parts)
    ] = []
    is_error: bool = False


class Thinking(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


Block = Annotated[TextPart | Attachment | ToolUse | ToolResult | Thinking, Field(discriminator="type")]


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], BeforeValidator(as_text_parts)]

    def for_chat(self) -> list[Message]:
        """Tools' results, which open a user's turn, are messages of their own."""
        blocks = self.content
        messages = [
            Message(role="tool", tool_call_id=block.tool_use_id, content=_parts(block.content, block.is_error))
            for block in blocks
            if isinstance(block, ToolResult)
        ]
        calls = [
            ToolCall(id=block.id, function=Called(name=block.name, arguments=block.input))
            for block in blocks
            if isinstance(block, ToolUse)
        ]
        thoughts = "".join(block.thinking for block in blocks if isinstance(block, Thinking)) or None
        if (parts := _parts(blocks)) or not messages:
            fields: Json = {"content": parts, "tool_calls": calls, "reasoning_content": thoughts}
            messages.append(Message.model_construct(role=self.role, **fields))
        return messages


def _parts(blocks: list[Any], is_error: bool = False) -> list[schemas.Part]:
    shown = (block for block in blocks if isinstance(block, TextPart | Attachment))
    parts = [block if isinstance(block, TextPart) else block.for_chat() for block in shown]
    return [TextPart(text="Error: "), *parts] if is_error else parts


class Tool(Shape):
    type: Literal["custom"] = "custom"
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    input_schema: dict[str, Any]

    def for_chat(self) -> schemas.Tool:
        function = schemas.Function(name=self.name, description=self.description, parameters=self.input_schema)
        return schemas.Tool(function=function)


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Shape):
    format: schemas.JsonSchema | None = None


class MessagesBody(schemas.Options):
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=schemas.MAX_MESSAGES)]
    system: Annotated[Items[TextPart], BeforeValidator(as_text_parts)] = []
    max_tokens: schemas.Count | None = None
    stop_sequences: schemas.Stops = []
    tools: Annotated[Items[Tool], Field(max_length=schemas.MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: schemas.JsonSchema | None = None
    grounded: bool | None = None

    def chat(self) -> ChatBody:
        messages = [Message(role="system", content=list(self.system))] if self.system else []
        messages += [message for turn in self.messages for message in turn.for_chat()]
        choice, schema = self.tool_choice, self.output_config.format or self.output_format
        wanted = schemas.ResponseFormat(type="json_schema", json_schema=schema) if schema else schemas.TEXT_FORMAT
        return ChatBody.model_construct(
            **self.options,
            messages=messages,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            grounded=self.grounded,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=TOOL_CHOICES.get(choice.type) or schemas.NamedTool(function=schemas.Name(name=choice.name)),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=wanted,
            continue_final_message=messages[-1].role == "assistant",
        )


class MessageExchange(Exchange):
    prefix = "msg_"

    async def whole(self) -> Json:
        async for _ in self.changes():
            pass
        return self._message([_block(section) for section in self.sections]) | self._ending()

    async def events(self) -> AsyncIterator[str]:
        async for change, section, text in self.changes():
            if change == "open":
                if not section.index:  # only now is it known what came from the cache
                    yield event({"type": "message_start", "message": self._message([])})
                yield event({"type": "content_block_start", "index": section.index, "content_block": _block(section)})
            elif change == "add":
                kind, name = DELTAS.get(section.kind, ("input_json_delta", "partial_json"))
                yield event(
                    {"type": "content_block_delta", "index": section.index, "delta": {"type": kind, name: text}}
                )
            else:
                yield event({"type": "content_block_stop", "index": section.index})
        yield event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield event({"type": "message_stop"})

    def error_event(self, refusal: Refusal) -> str:
        return event(refusal.anthropic_body)

    def _message(self, content: list[Json]) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.name, "content": content}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": self._usage(), **self.evidence}

    def _ending(self) -> Json:
        stop = self.last.stop if self.last.finish_reason == "stop" else None
        reason = "stop_sequence" if stop else STOP_REASONS[self.last.finish_reason or "stop"]
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "compressed_input_tokens": usage.compressed,
            "output_tokens": usage.completion,
        }


def _block(section: Section) -> Json:
    if call := section.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments if section.text else {}}
    if section.kind == "reasoning":
        return {"type": "thinking", "thinking": section.text, "signature": ""}
    return {"type": "text", "text": section.text}
