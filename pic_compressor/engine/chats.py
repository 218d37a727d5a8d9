"""The one request for a chat's reply, which every API and framework is translated into, and its job."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from types import SimpleNamespace
from typing import Any, Literal

from jinja2 import TemplateError
from transformers.cli.serving.utils import get_response_template

from ..model.modeling_pic import PicCompressorModel
from .contents import ContentCache
from .grammars import Grammars, Schema
from .jobs import Job
from .parsing import CALL_FIELDS, TEXT_ALONE, USUAL_FIELDS, Syntax, json_call_field
from .prompts import Message, Prompter
from .replies import Form
from .sampling import Sampling

QUESTION = {"role": "user", "content": "?"}
TRIAL_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": {"properties": {}}}}
TRIAL_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
CALL_OPENING = "<tool_call>"


@dataclass(frozen=True)
class ChatRequest:
    """Messages and tools are transformers'. A content is a text, or a list of texts, pictures and memories.

    Attributes:
        tool_choice: under "required", the reply is one valid call of one of `tools`, or of the `named_tool`.
        schema: the JSON schema that a reply's text must follow.
        reply_start: the reply's first words, which the model goes on from.
    """

    messages: Sequence[Message]
    sampling: Sampling = field(default_factory=Sampling)
    ratio: float | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    parallel_tool_calls: bool = True
    schema: Schema | None = None
    reply_start: str = ""


class Chats:
    """Makes jobs in `model`'s own chat template, as far as that knows tools."""

    def __init__(self, model: PicCompressorModel) -> None:
        self.model, self.layout = model, model.layout
        self.prompter, self.grammars = Prompter(model), Grammars(model)
        tokenizer = model.tokenizer
        # Transformers 5.24 takes a model here, and later releases take its config.
        config = model.decoder.config
        template = get_response_template(tokenizer, SimpleNamespace(config=config, model_type=config.model_type))
        self._fields = template["fields"] if template else USUAL_FIELDS
        self._thinks = bool(getattr(tokenizer, "response_template", None)) or "think" in str(tokenizer.chat_template)
        spelt = json.dumps(self._fields, ensure_ascii=False).replace("\\", "")
        added = tokenizer.added_tokens_decoder.items()
        self._delimiters = {id: token.content for id, token in added if token.special and token.content in spelt}
        self._call_opening = tokenizer.get_added_vocab().get(CALL_OPENING)

    def may_call(self, request: ChatRequest) -> bool:
        """Whether the reply could be a tool call."""
        is_free = request.tool_choice == "auto" and self._shows_tools
        return bool(request.tools) and (is_free or request.tool_choice == "required")

    def job(self, request: ChatRequest, cache: ContentCache) -> Job:
        tools, is_forced = _callable_tools(request), request.tool_choice == "required"
        tools = tools if self.may_call(request) else []
        functions = [tool["function"] for tool in tools]
        grammar, note = None, ""
        if is_forced:
            grammar = self.grammars.compile(None, functions)
            if not self._shows_tools:
                note = "Call one of these functions, in JSON:\n" + "\n".join(map(_as_json, functions))
        elif request.schema is not None:
            grammar = self.grammars.compile(request.schema, functions, self._call_opening if tools else None)
            # The grammar gives the keys, and a small model would copy a schema's words. Only descriptions add to it.
            spelt = _as_json(request.schema)
            note = f"Reply in JSON of this schema: {spelt}" if '"description": "' in spelt else "Reply in JSON."
        is_thinking = bool(self.layout.thought_end) and not (grammar or request.reply_start)
        reply_start = [] if is_thinking else list(self.layout.thought_end)
        if is_forced and self._shows_tools and self._call_opening is not None:
            reply_start += [self._call_opening, *self.layout.ids("\n")]
        reply_start += self.layout.ids(request.reply_start)
        # Tools that may not be called now stay in the prompt, so that it keeps its beginning from turn to turn.
        options = {"tools": list(request.tools)} if request.tools and self._shows_tools else {}
        messages = self._readable(request.messages)
        prompt = self.prompter.chat(messages, cache, request.ratio, note=note, reply_start=reply_start, **options)
        syntax = None
        if tools or (self._thinks and not grammar):
            fields = {name: spec for name, spec in self._fields.items() if tools or name not in CALL_FIELDS}
            if grammar:
                fields = TEXT_ALONE | {name: spec for name, spec in fields.items() if name in CALL_FIELDS}
                fields = TEXT_ALONE if is_forced else fields
            if tools:
                fields = fields | {"json_call": json_call_field([function["name"] for function in functions])}
            syntax = Syntax(fields, self._delimiters, tools, request.parallel_tool_calls, "<think>" * is_thinking)
        return Job(prompt, request.sampling, cache, Form(bool(request.reply_start), syntax, grammar))

    def _readable(self, messages: Sequence[Message]) -> list[Message]:
        """Neighbouring system messages as one. Where the template would drop tools' messages, they are spelt out."""
        readable: list[Message] = []
        for role, run in groupby(messages, key=lambda message: message["role"]):
            if role == "system" or (role == "tool" and not self._shows_results):
                content = [part for message in run for part in _parts(message)]
                readable.append({"role": "user" if role == "tool" else role, "content": content})
                continue
            for message in map(dict, run):
                if message.get("tool_calls") and not self._shows_calls:
                    calls = [_as_json(call["function"]) for call in message.pop("tool_calls")]
                    message["content"] = [*_parts(message), *calls]
                readable.append(message)
        return readable

    @cached_property
    def _shows_tools(self) -> bool:
        return self._trial([QUESTION], tools=[TRIAL_TOOL]) not in (None, self._trial([QUESTION]))

    @cached_property
    def _shows_calls(self) -> bool:
        return self._trial([QUESTION, {"role": "assistant", "tool_calls": [TRIAL_CALL]}]) is not None

    @cached_property
    def _shows_results(self) -> bool:
        call = {"role": "assistant"} | ({"tool_calls": [TRIAL_CALL]} if self._shows_calls else {"content": "f"})
        return self._trial([QUESTION, call, {"role": "tool", "tool_call_id": "123456789", "content": "?"}]) is not None

    def _trial(self, messages: list[Any], **options: Any) -> Any:
        with suppress(ValueError, TemplateError):
            return self.layout.chat(messages, **options)
        return None


def _callable_tools(request: ChatRequest) -> list[Mapping[str, Any]]:
    tools = [tool for tool in request.tools if request.named_tool in (None, tool["function"]["name"])]
    if request.tool_choice == "required" and not tools:
        wanted = f"the tool {request.named_tool[:100]!a}" if request.named_tool else "a tool"
        raise ValueError(f"tool_choice asks for {wanted}, and tools holds none.")
    return tools


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or []
    return list(content) if isinstance(content, list) else [content]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
