"""Lays chats and plain prompts out, and knows their size before anything is compressed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ..model.decoder.window import check_sizes
from ..model.inputs.segments import Tokens, check_ratio, count_slots
from ..model.inputs.vision import Picture
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .contents import ContentCache, Piece, split

Item = str | Piece | Memory


@dataclass(frozen=True)
class Prompt:
    parts: list[list[int] | Piece | Memory]

    @property
    def compressed_tokens(self) -> int:
        return sum(part.num_tokens for part in self.parts if not isinstance(part, list))

    @property
    def ids(self) -> list[int]:
        """Those that are read as text."""
        return [token for part in self.parts if isinstance(part, list) for token in part]

    @property
    def num_tokens(self) -> int:
        return self.compressed_tokens + len(self.ids)

    def room(self, window: int, wanted: int | None) -> int:
        """How many tokens a reply may have: those `wanted`, or else the rest of the window. Too many are refused."""
        sizes = [(len(part), part.num_tokens) for part in self.parts if not isinstance(part, list)]
        check_sizes(window, sizes, len(self.ids) + (wanted or 1))
        return wanted or window - sum(map(len, self.parts))


class Prompter:
    """Makes prompts for `model`. A `ratio` of None is the checkpoint's, and 1 leaves everything as text."""

    def __init__(self, model: PicCompressorModel) -> None:
        self.model, self.layout = model, model.layout
        bos = model.tokenizer.bos_token_id
        self.opening = [bos] if model.tokenizer("a")["input_ids"][0] == bos else []

    def chat(self, messages: Sequence[Mapping[str, Any]], cache: ContentCache, ratio: float | None = None) -> Prompt:
        """A message's content is a text, or a list of texts, pictures and memories. Tool calls are transformers'."""
        pieces: list[Piece] = []

        def marked(item: Item) -> str | Memory | Tokens:
            if not isinstance(item, Piece):
                return item
            pieces.append(item)
            return Tokens(item.text, [-len(pieces)], [0])  # no token has a negative id

        laid_out = []
        for number, message in enumerate(map(self._readable, messages), 1):
            items = self._items(message["content"], cache, ratio, number == len(messages), message["role"] == "system")
            laid_out.append({**message, "content": list(map(marked, items))})
        try:
            parts: list[Any] = self.layout.chat(laid_out, add_generation_prompt=True)
        except TemplateError as error:
            raise ValueError(f"The chat template refuses these messages: {error}") from error
        return Prompt([pieces[-p[0] - 1] if isinstance(p, list) and p[0] < 0 else p for p in parts if len(p)])

    def text(self, text: str, cache: ContentCache, ratio: float | None = None) -> Prompt:
        """A text to continue, with no chat template. Memories need the template's opening before them, though."""
        items = self._items([text], cache, ratio, is_last=True, is_system=False)
        if not items:
            raise ValueError("The prompt is empty.")
        if not isinstance(items[-1], str):
            items.append("\n")  # a reply follows a token
        opening = self.opening if all(isinstance(item, str) for item in items) else self.layout.sink
        return Prompt([opening, *(self.layout.ids(item) if isinstance(item, str) else item for item in items)])

    def _items(
        self, content: list[Any], cache: ContentCache, ratio: float | None, is_last: bool, is_system: bool
    ) -> list[Item]:
        parts: list[str | Picture | Memory] = []
        for number, part in enumerate(content, 1):
            parts += cache.with_passages(part) if isinstance(part, str) and ratio is None else [part]
            is_parted = isinstance(part, Picture) or (isinstance(part, str) and part[-1:].isspace())
            if number < len(content) and not is_parted:
                parts.append("\n")
        ratio = 1 if is_system else check_ratio(self.model.config.ratio if ratio is None else ratio)
        last = max((at for at, part in enumerate(parts) if not isinstance(part, str) or part.strip()), default=0)
        items: list[Item] = []
        for at, part in enumerate(parts):
            if isinstance(part, Picture):
                items.append(Piece(part.digest, len(part.ids), count_slots(len(part.ids), ratio, None), part))
            else:
                items += split(self.model, part, ratio, is_last and at == last) if isinstance(part, str) else [part]
        return [item for item in items if len(item)]

    def _readable(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """The content as a list. Where the template would drop tool calls, they are spelt out in it."""
        own, content = dict(message), message.get("content") or []
        own["content"] = list(content) if isinstance(content, list) else [content]
        if own.get("tool_calls") and not self._shows_tool_calls:
            own["content"] += [json.dumps(call["function"], ensure_ascii=False) for call in own.pop("tool_calls")]
        return own

    @cached_property
    def _shows_tool_calls(self) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        try:
            self.layout.chat([{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}])
        except (ValueError, TemplateError):
            return False
        return True
