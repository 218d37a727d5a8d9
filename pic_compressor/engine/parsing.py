"""Tells a reply's thoughts and tool calls from its text, as it is written, with transformers' response parser."""

import json
import secrets
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser

THOUGHT_FIELDS = ("reasoning_content", "thinking")
CALL_FIELDS = ("tool_calls", "json_call")
TEXT_ALONE: dict[str, Any] = {"content": {"content": "text"}}
# For a model that comes with no response template.
USUAL_FIELDS = TEXT_ALONE | {
    "reasoning_content": {"open_pattern": r"\A\s*<think>", "close": "</think>"},
    "tool_calls": {
        "open_pattern": r"\s*(?:<tool_call>|\[TOOL_CALLS\])",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
    },
}


def _call_id() -> str:
    """Mistral's templates take nine letters and digits, and nothing else."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=_call_id)

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Syntax:
    """How one request's replies are parsed.

    Attributes:
        fields: those of a response template.
        delimiters: the spellings of the special tokens that they look for.
        tools: those that may be called, and `is_parallel` if more than one may be.
        opening: what the prompt has begun of the reply, such as a thought.
    """

    fields: Mapping[str, Any]
    delimiters: Mapping[int, str]
    tools: Sequence[Mapping[str, Any]] = ()
    is_parallel: bool = True
    opening: str = ""


def json_call_field(names: Sequence[str]) -> dict[str, Any]:
    """A reply that is nothing but a call in JSON, as a grammar forces it and as Llama 3 writes it."""
    name = "|".join(regex.escape(json.dumps(name, ensure_ascii=False)) for name in names)
    return {
        "open_pattern": rf'\A\s*\{{\s*"name"\s*:\s*(?P<name>{name})\s*,\s*"(?:arguments|parameters)"\s*:',
        "transform": {"name": "{name}", "rest": "{content}"},
    }


@dataclass
class Said:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Parser:
    """What looks like a call and is none, or was cut short, is given as text, so that nothing is lost."""

    def __init__(self, syntax: Syntax) -> None:
        template = {"start_anchor": "unused", "fields": dict(syntax.fields)}
        self._parser: Any = ResponseParser(template, prefix="", tools=list(syntax.tools))
        self._parser.feed(syntax.opening)
        self._names, self._is_parallel = {tool["function"]["name"] for tool in syntax.tools}, syntax.is_parallel
        self._unreleased = ""
        self._is_in_call = self._drops_space = False
        self.has_called = False

    @property
    def may_call(self) -> bool:
        return self._is_parallel or not self.has_called

    def feed(self, text: str, finish_reason: str | None) -> Said:
        if self._parser is None:
            return Said(text)
        said = Said()
        self._unreleased += text
        try:
            self._release(self._parser.feed(text), said)
            if finish_reason == "length" and self._is_in_call:
                raise ValueError("The call is cut short.")
            if finish_reason:
                self._release(self._parser.finalize()[1], said)
        except (ValueError, KeyError, TypeError, RuntimeError):
            said.text, self._parser = said.text + self._unreleased, None
        return said

    def _release(self, events: list[dict[str, Any]], said: Said) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name in CALL_FIELDS:
                self._is_in_call = kind != "region_close"
                if self._is_in_call:
                    continue
                said.calls += list(self._calls(event["value"]))[: None if self._is_parallel else 1]
                self.has_called = self._drops_space = True
            elif kind == "region_chunk":
                text = event["text"].lstrip() if self._drops_space else event["text"]
                self._drops_space &= not text
                if name in THOUGHT_FIELDS:
                    said.reasoning += text
                else:
                    said.text += text
            else:
                self._drops_space |= name in THOUGHT_FIELDS
                continue
            self._unreleased = ""

    def _calls(self, value: Any) -> Iterator[ToolCall]:
        for call in value if isinstance(value, list) else [value]:
            function: Any = {**call}.get("function", call)
            if "rest" in function:
                function = json.loads(f'{{"name": {function["name"]}, "arguments": {function["rest"]}')
            arguments = function.get("arguments", function.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if function["name"] not in self._names or not isinstance(arguments, dict):
                raise ValueError("This is no call of a tool that was offered.")
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON holds
            yield ToolCall(function["name"], arguments)
