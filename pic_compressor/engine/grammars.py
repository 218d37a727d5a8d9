"""Holds a reply to a JSON schema or to a tool's call, with llguidance."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.modeling_pic import PicCompressorModel

# With free whitespace, a small model may write nothing else.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}

Schema = Mapping[str, Any]


class InvalidSchema(ValueError):
    pass


@dataclass
class Grammar:
    """Where a reply stands in its grammar. If `way_out` is its first token, it goes on freely: that opens a call.

    `schema` says the same as one JSON schema, for an engine that chooses the tokens itself.
    """

    matcher: Any
    schema: Schema
    way_out: int | None = None

    def copy(self) -> "Grammar":
        return replace(self, matcher=self.matcher.deep_copy())

    def mask(self, logits: Tensor) -> Tensor:
        is_refused = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0
        if self.matcher.is_error():
            raise InvalidSchema("The schema is too complex to follow.")
        if self.way_out is not None:
            is_refused[self.way_out] = False
        return logits.masked_fill(torch.from_numpy(is_refused), -torch.inf)

    def take(self, token: int) -> bool:
        """Whether the grammar still holds."""
        is_out, self.way_out = token == self.way_out, None
        if not is_out:
            self.matcher.consume_token(token)
        return not is_out


class Grammars:
    def __init__(self, model: PicCompressorModel) -> None:
        self.model = model

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        size = max(self.model.config.vocab_size, len(self.model.tokenizer))
        return from_tokenizer(self.model.tokenizer, size, sorted(self.model.stop_ids))

    def compile(self, schema: Schema | None, functions: Sequence[Schema], way_out: int | None = None) -> Grammar:
        """A value that follows `schema`, or a call of one of `functions` as `{"name": ..., "arguments": ...}`."""
        from llguidance import LLMatcher

        rules = {} if schema is None else {"value": _json_rule(schema)}
        for number, function in enumerate(functions):
            opening = json.dumps(f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": ')
            rules[f"call_{number}"] = f'{opening} arguments_{number} "}}"'
        start = " | ".join(rules)
        for number, function in enumerate(functions):
            rules[f"arguments_{number}"] = _json_rule(_arguments(function))
        lark = "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items())
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            raise InvalidSchema(f"The schema cannot be followed: {matcher.get_error().strip().splitlines()[0][:300]}")
        return Grammar(matcher, _one_schema(schema, functions), way_out)


def _arguments(function: Schema) -> Schema:
    parameters = function.get("parameters") or {}
    # Unless the schema invites them, a small model adds arguments that the function does not take.
    closed = {} if {"$ref", "allOf", "anyOf", "oneOf"} & parameters.keys() else {"additionalProperties": False}
    return {"type": "object", **closed, **parameters}


def _one_schema(schema: Schema | None, functions: Sequence[Schema]) -> Schema:
    if schema is not None and not functions:
        return schema
    parts = {} if schema is None else {"value": schema}
    choices: list[Schema] = [{"$ref": f"#/$defs/{name}"} for name in parts]
    for number, function in enumerate(functions):
        parts[f"arguments{number}"] = _arguments(function)
        fields = {"name": {"const": function["name"]}, "arguments": {"$ref": f"#/$defs/arguments{number}"}}
        choices.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    return {"anyOf": choices, "$defs": {name: _moved(part, f"#/$defs/{name}") for name, part in parts.items()}}


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references still hold once it stands at `root` within another."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {name: _moved(value, root) for name, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return moved


def _json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": JSON_OPTIONS})
