"""Lays text, questions and chat messages out as token ids, with each memory where it stands."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby, takewhile
from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..memory.memory import Memory
from .pixels import is_image
from .segments import Tokens
from .tokenizing import Encoder
from .vision import Picture, Vision

Content = str | Tokens | Memory
Text = list[int] | Tensor  # ids, or their embeddings
Part = Text | Memory  # of a prompt, as the decoder reads it

MAX_CHARACTERS = 5_000_000
INSTRUCTION = "\nAnswer with a few words from the text."
QUESTION_LEAD = "\nQuestion:"
ANSWER_LEAD = "Short answer:"
PLAIN_TEMPLATE = "{{ bos_token or eos_token }}{% for message in messages %}{{ message['content'] }}\n\n{% endfor %}"
# Templates such as Llama 3's write today's date. Memories are written after the sink, which must not change daily.
FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}"
THOUGHT_TAGS = ("<think>", "</think>")  # in a reply they are markup: templates drop earlier thoughts by them
THOUGHT_END = "\n</think>\n\n"
MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"}


class Layout:
    """`sink` is the template's opening, up to the user's first word; `turn_end` runs from their last to the reply.

    Some templates make every reply begin with a thought. `thought_end` then closes it, and ends `turn_end` too.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, system_prompt: str | None = None, vision: Vision | None = None
    ) -> None:
        self.tokenizer, self._encoder, self.vision = tokenizer, Encoder(tokenizer), vision
        self._marks = re.compile(rf"{self._encoder.secret}m(\d+)x")
        template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        render = partial(self._render, chat_template=FIXED_DATE * ("strftime_now" in template) + template)
        turn = [{"role": "user", "content": self._mark(0)}]
        opening, *_, ending = render(turn, add_generation_prompt=True)
        other_opening = opening
        with suppress(TemplateError):  # not every template has the role
            other_opening = render([{"role": "system", "content": self._escaped(system_prompt or "?")}, *turn])[0]
        openings = [self._encoder.markup(text, is_opening=True)[::-1] for text in (opening, other_opening)]
        self._user_opening = [
            first for first, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*openings, strict=False))
        ][::-1]
        if system_prompt and "system" in opening.lower():  # the template has written one of its own
            opening = other_opening
        closing = THOUGHT_END if ending.rfind("<think>") > ending.rfind("</think>") else ""
        self.sink = self._encoder.markup(opening, is_opening=True)
        self.turn_end, self.thought_end = self._encoder.markup(ending + closing), self._encoder.markup(closing)
        if not self.sink:
            raise ValueError("The chat template puts nothing before the first message, so there is no attention sink.")

    @property
    def identity(self) -> str:
        """Equal for tokenizers that give the same ids."""
        return self._encoder.identity

    @staticmethod
    def check_text(text: str, name: object = "The text") -> str:
        if not isinstance(text, str):
            raise TypeError(f"Expected text, not {type(text).__name__}.")
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
        text.encode()  # names a lone surrogate, where the tokenizer would raise an opaque TypeError
        return text

    def tokenize(self, text: Any) -> Tokens:
        """A text, or an image."""
        if is_image(text):
            if self.vision is None:
                raise ValueError("This decoder reads no images. Use IMAGE_CHECKPOINT, or a vision-language model.")
            return self.vision.picture(text)
        return text if isinstance(text, Tokens) else Tokens(text, *self._encoder.text(self.check_text(text)))

    def ids(self, text: str | Tokens) -> list[int]:
        return self.tokenize(text).ids

    def opening_ids(self, text: str) -> list[int]:
        """A text that starts a plain prompt, before which a SentencePiece tokenizer puts a space."""
        return self._encoder.text(self.check_text(text), is_opening=True)[0]

    def text(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids)

    def continuation(self, ids: Sequence[int]) -> str:
        """What the ids add to a text before them. `text` would lose a SentencePiece tokenizer's first space."""
        before = self.ids("a")
        return self.text([*before, *ids])[len(self.text(before)) :]

    def question(self, question: str) -> list[int]:
        """What follows the context, the prompt and `QUESTION_LEAD`, up to where the answer starts."""
        if not question.strip():
            raise ValueError("The question is empty.")
        return self.ids(" " + question.strip()) + self.turn_end

    def before_memory(self, ids: list[int]) -> tuple[int, list[int]]:
        """Where a bare memory goes among a prompt's ids, and what of the sink must be added before it.

        A chat has its own opening, and the memory starts its first user's turn. Any other prompt follows the memory.
        """
        if ids[:1] != self.sink[:1]:
            return 0, self.sink
        size = len(self._user_opening)
        ends = (at for at in range(size, len(ids) + 1) if ids[at - size : at] == self._user_opening)
        if size and (end := next(ends, 0)):
            return end, []
        return (1, self.sink[1:]) if ids[0] == self.tokenizer.bos_token_id else (0, self.sink)

    def context(self, content: Any) -> list[Part]:
        """The sink, then the content. A blank line parts neighbouring texts."""
        items = self._joined(content, "\n\n")
        return [self.sink, *map(self._part, items)]

    def _part(self, item: Content) -> Part:
        return item if isinstance(item, Memory) else item.embeddings if isinstance(item, Picture) else self.ids(item)

    def chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> list[Part]:
        """The conversation in the tokenizer's own template. Text that no memory parts is encoded as one."""
        self._check_messages(messages, template_options)
        marked: list[Tokens | Memory] = []

        def spell(item: Content, role: str) -> str:
            if isinstance(item, str):
                return self._encoder.escape(item, THOUGHT_TAGS if role == "assistant" else ())
            marked.append(item)
            return self._mark(len(marked) - 1)

        spelt = [self._escaped({key: value for key, value in m.items() if key != "content"}) for m in messages]
        for escaped, message in zip(spelt, messages, strict=True):
            items = self._joined(message.get("content"), "")
            escaped["content"] = "".join(spell(item, message["role"]) for item in items)
        template = template_options.pop("chat_template", None)
        pieces = self._render(spelt, template, **self._escaped(template_options))
        if len(set(pieces[1::2])) < len(marked):
            raise ValueError("The chat template drops a part of a message that holds a memory.")
        return [
            self._part(marked[int(piece)]) if at % 2 else self._encoder.markup(piece, is_opening=not at)
            for at, piece in enumerate(pieces)
        ]

    def turns(self, messages: Sequence[Mapping[str, str]]) -> Tokens:
        """Whole exchanges as they follow the sink: from the first user's first word to where the next one's will be."""
        marked = [{"role": m["role"], "content": self._mark(i)} for i, m in enumerate([*messages, {"role": "user"}])]
        joined = Tokens("", [], [])
        for message, markup in zip(messages, self._render(marked)[2::2], strict=False):
            ids = self._encoder.markup(markup)
            sizes = (len(self._encoder.decode([id], keep_special=True)) for id in ids[:-1])
            starts = [min(start, len(markup)) for start in accumulate(sizes, initial=0)][: len(ids)]
            for piece in (self.tokenize(message["content"]), Tokens(markup, ids, starts)):
                joined.ids += piece.ids
                joined.starts += [len(joined.text) + start for start in piece.starts]
                joined.text += piece.text
        return joined

    def _joined(self, content: Any, gap: str) -> list[Content]:
        """A content's items, with neighbouring texts as one."""
        joined: list[Content] = []
        for is_text, run in groupby(self.items(content), key=lambda item: isinstance(item, str)):
            items: list[Any] = list(run)
            joined += [gap.join(items)] if is_text else items
        return joined

    def items(self, content: Any) -> list[Content]:
        """Content is a text, an image, a memory, or a list of these or of `{"type": ...}` parts."""
        if isinstance(content, Mapping) and content.get("type") in ("text", "image", "memory"):
            if content["type"] == "image" and not is_image(content.get("image")):
                raise TypeError("An image part takes a PIL image as its 'image'. Paths and addresses are not opened.")
            return self.items(content[content["type"]])
        if is_image(content):
            return [self.tokenize(content)]
        if isinstance(content, list | tuple):
            return [item for part in content for item in self.items(part)]
        if isinstance(content, Memory | Tokens):
            return [content]
        return [] if content is None else [self.check_text(content)]

    def _check_messages(self, messages: Sequence[Mapping[str, Any]], template_options: dict[str, Any]) -> None:
        """Templates pass over what they do not know. A trial with marks for texts shows what this one would lose."""
        if not messages:
            raise ValueError("There are no messages.")
        trial: list[dict[str, Any]] = []
        losses: list[str] = []
        for message in messages:
            is_message = isinstance(message, Mapping) and ("content" in message or message.get("tool_calls"))
            if not is_message or not str(message.get("role")).isalpha():
                raise ValueError("Each message needs a one-word 'role' and a 'content'.")
            if extra := message.keys() - MESSAGE_KEYS:
                raise ValueError(f"A message's {min(extra)!r} is not one of {', '.join(sorted(MESSAGE_KEYS))}.")
            marked = {**message, "content": ""}
            if message.get("content"):
                marked["content"] = self._mark(len(losses))
                losses.append(f"messages of the role {message['role']!r}")
            if calls := message.get("tool_calls"):
                marked["tool_calls"] = []
                for call in calls:
                    function = {**call.get("function", call), "name": self._mark(len(losses))}
                    marked["tool_calls"].append({**call, "function": function} if "function" in call else function)
                    losses.append("tool_calls")
            trial.append(marked)
        if missing := set(range(len(losses))) - set(map(int, self._render(trial, **template_options)[1::2])):
            raise ValueError(f"The chat template drops {losses[min(missing)]}.")

    def _escaped(self, value: Any) -> Any:
        """Every text within, such as a tool's arguments or description."""
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._escaped, value))
        return self._encoder.escape(self.check_text(value)) if isinstance(value, str) else value

    def _mark(self, number: int) -> str:
        return f"{self._encoder.secret}m{number}x"

    def _render(self, messages: list[dict[str, Any]], chat_template: str | None = None, **options: Any) -> list[str]:
        """Markup and the numbers of marks, in turn."""
        template = chat_template or (None if self.tokenizer.chat_template else PLAIN_TEMPLATE)
        if self.vision:
            messages = [{**message, "content": self._as_parts(message)} for message in messages]
        rendered = self.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **{"enable_thinking": False, **options}
        )
        return self._marks.split(rendered.replace(self.vision.processor.image_token, "") if self.vision else rendered)

    def _as_parts(self, message: dict[str, Any]) -> list[dict[str, str]]:
        """A vision model's template spaces a turn differently if an image opens it, and a memory counts as one."""
        opens = message["role"] == "user" and self._marks.match(message["content"])
        return [*([{"type": "image"}] if opens else []), {"type": "text", "text": message["content"]}]
