"""Turns text and chat messages into token ids. Only the chat template can produce a special token."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from .memory import Memory
from .reader import Part
from .segments import Tokens

MAX_CHARACTERS = 5_000_000
INSTRUCTION = "\nAnswer with a few words from the text."
QUESTION_LEAD = "\nQuestion:"
ANSWER_LEAD = "Short answer:"
PLAIN_TEMPLATE = "{{ bos_token or eos_token }}{% for message in messages %}{{ message['content'] }}\n\n{% endfor %}"
PLACEHOLDER = re.compile(r"\ue000(\d+)\ue001")


class Layout:
    """Holds private copies of the tokenizer, whose own calls change its settings and so cannot be shared by threads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        spec: dict[str, Any] = {**json.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}
        self._markup = Tokenizer.from_str(json.dumps(spec))
        vocabulary = sorted(self._markup.get_vocab().items())
        rules = [spec["model"].get("merges"), spec["normalizer"], spec["pre_tokenizer"]]
        self.identity = hashlib.sha256(json.dumps([vocabulary, rules], sort_keys=True).encode()).hexdigest()
        # Control tokens such as Qwen's <tool_call> are not all marked special.
        for token in spec["added_tokens"]:
            token["special"] |= bool(re.fullmatch(r"<.+>|\[.+\]", token["content"]))
        self._plain = Tokenizer.from_str(json.dumps({**spec, "post_processor": None}))
        self._plain.encode_special_tokens = True

        user_turn = self._render([{"role": "user", "content": "\ue0000\ue001"}], add_generation_prompt=True)
        self.sink, self.turn_end = (self._markup_ids(markup) for markup in user_turn[::2])
        if not self.sink:
            raise ValueError("The chat template puts nothing before the first message, so there is no attention sink.")

    @staticmethod
    def check_text(text: str, name: object = "The text") -> str:
        if not isinstance(text, str):
            raise TypeError(f"Expected text, not {type(text).__name__}.")
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
        text.encode()  # names a lone surrogate, where the tokenizer would raise an opaque TypeError
        return text

    def tokenize(self, text: str | Tokens) -> Tokens:
        if isinstance(text, Tokens):
            return text
        self.check_text(text)
        encoding = self._plain.encode(text, add_special_tokens=False)
        return Tokens(text, encoding.ids, [start for start, _ in encoding.offsets])

    def ids(self, text: str | Tokens) -> list[int]:
        return self.tokenize(text).ids

    def text(self, ids: Sequence[int]) -> str:
        return self._markup.decode(list(ids))

    def question(self, question: str) -> list[int]:
        """What follows the context, the prompt and `QUESTION_LEAD`, up to where the answer starts."""
        if not question.strip():
            raise ValueError("The question is empty.")
        return self.ids(" " + question.strip()) + self.turn_end

    def parts(self, content: Any) -> list[Part]:
        """A message's content: text, a memory, or a list of these or of `{"type": ...}` parts."""
        if isinstance(content, Memory):
            return [content]
        if isinstance(content, Mapping) and content.get("type") in ("text", "memory"):
            return self.parts(content[content["type"]])
        if isinstance(content, list | tuple):
            return [part for item in content for part in self.parts(item)]
        return [] if content is None else [self.ids(content)]

    def chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> list[Part]:
        """The conversation in the tokenizer's own template, with each memory where it stands."""
        if not messages:
            raise ValueError("There are no messages.")
        for message in messages:
            if not isinstance(message, Mapping) or "content" not in message or not str(message.get("role")).isalpha():
                raise ValueError("Each message needs a one-word 'role' and a 'content'.")
            if extra := message.keys() - {"role", "content"}:
                raise ValueError(f"A message's {min(extra)!r} is not supported: only its role and content are read.")
        marked = [{"role": m["role"], "content": f"\ue000{i}\ue001"} for i, m in enumerate(messages)]
        pieces = self._render(marked, **template_options)
        if missing := set(range(len(messages))) - {int(index) for index in pieces[1::2]}:
            raise ValueError(f"The chat template drops messages of the role {messages[min(missing)]['role']!r}.")
        parts: list[Part] = []
        for i, piece in enumerate(pieces):
            parts += self.parts(messages[int(piece)]["content"]) if i % 2 else [self._markup_ids(piece)]
        return parts

    def turns(self, messages: Sequence[Mapping[str, str]]) -> Tokens:
        """Whole exchanges as they follow the sink: from the first user's first word to where the next one's will be."""
        contents = [message["content"] for message in messages]
        marked = [
            {"role": m["role"], "content": f"\ue000{i}\ue001"} for i, m in enumerate([*messages, {"role": "user"}])
        ]
        joined = Tokens("", [], [])
        for content, markup in zip(contents, self._render(marked)[2::2], strict=False):
            encoding = self._markup.encode(markup, add_special_tokens=False)
            for own in (self.tokenize(content), Tokens(markup, encoding.ids, [at for at, _ in encoding.offsets])):
                joined.ids += own.ids
                joined.starts += [len(joined.text) + start for start in own.starts]
                joined.text += own.text
        return joined

    def _render(self, messages: list[dict[str, str]], **options: Any) -> list[str]:
        """Markup and message indices, in turn."""
        template = None if self.tokenizer.chat_template else PLAIN_TEMPLATE
        rendered = self.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **{"enable_thinking": False, **options}
        )
        return PLACEHOLDER.split(rendered)

    def _markup_ids(self, markup: str) -> list[int]:
        return self._markup.encode(markup, add_special_tokens=False).ids
