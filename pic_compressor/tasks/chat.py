"""A conversation in a fixed number of positions: recent turns as text, older ones as memory."""

import os
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from ..files import Document
from ..model.inputs.pixels import is_image
from ..model.inputs.segments import Tokens, check_ratio, count_slots
from ..model.memory.memory import Memory, same_decoder
from ..model.modeling_pic import PicCompressorModel
from ..store import Answer, MemoryStore, Source
from ..store.settings import maker_of
from .chat_file import ChatFiles
from .consulting import MAX_QUESTION, Consultation
from .grounding import FACT_TOKENS, Grounding
from .messages import CHANGE, is_question, refers_back, wants_a_fact, wants_own_fact
from .recall import Recall
from .replies import stream_reply, without_thought, write_reply

DEFAULT_BUDGET = 2048
MIN_BUDGET = 128
# Shares of the budget. What they leave is for the system prompt, the new message and the reply.
MEMORY_SHARE = 1 / 2  # older turns and the document together
DOCUMENT_SHARE = 1 / 4
RECENT_SHARE = 1 / 8
DRAFT_MESSAGES = 8


class Chat:
    """The decoder never reads more than `budget` positions, reply included, however long the conversation grows.

    Args:
        model: the compressor, with the decoder that replies.
        system: the system prompt, which stays text.
        document: what the conversation is about. A question about a text or a store is answered with a quote, or
            declined. What `load_document` gives also has its pages. A PIL image is compressed.
        budget: by default 2,048, or the decoder's window if that is less.
        ratio: at which turns are first compressed. Once their share is full, the memory is compressed again.

    Attributes:
        messages: every turn, as text.
        memory: the first `folded` of them.
        answer: the last reply, with its `quote` and `confidence`, and whether it was `declined` or `is_cut`.

    Example:
        >>> chat = Chat(model, system="Be brief.", document="The night ferry reaches Bergen at dawn.")
        >>> reply = chat.send("Where does the ferry go?")
        >>> chat.save("talk.chat")
    """

    def __init__(
        self,
        model: PicCompressorModel,
        system: str | None = None,
        document: str | Document | Memory | MemoryStore | None = None,
        budget: int | None = None,
        ratio: float | None = None,
    ) -> None:
        self.model, self.system = model, system
        self.budget = min(DEFAULT_BUDGET, model.window) if budget is None else budget
        self.ratio = check_ratio(model.config.ratio if ratio is None else ratio)
        if not MIN_BUDGET <= self.budget <= model.window:
            raise ValueError(f"budget must be from {MIN_BUDGET} to the decoder's {model.window:,}, not {self.budget}.")
        document = model.compress(cast(Tokens, document), ratio) if is_image(document) else document
        self.document = document.text if isinstance(document, Document) else document
        self.messages: list[dict[str, str]] = []
        self.memory: Memory | None = None
        self.folded = 0
        self._document_room = 0 if document is None else int(DOCUMENT_SHARE * self.budget)
        self.answer: Answer | None = None
        self._grounding = Grounding(model, document, self.ratio, self._document_room)
        self._recall, self._files = Recall(model), ChatFiles()

    @property
    def sources(self) -> list[Source]:
        """What was read of the document for the last reply."""
        return self.answer.sources if self.answer else []

    def add(self, message: str, reply: str) -> None:
        """Record an exchange that has taken place, and compress the turns that are no longer recent."""
        for text in (message, reply):
            self.model.layout.check_text(text)
        reply = without_thought(self.model, reply)
        self.messages += [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]
        if self._recent_tokens(self.folded) > RECENT_SHARE * self.budget:
            # Well below the limit, so that turns are compressed in runs that give each other context.
            start = len(self.messages)
            while start > self.folded and self._recent_tokens(start - 2) <= RECENT_SHARE * self.budget / 3:
                start -= 2
            if start == len(self.messages) and self._recent_tokens(start - 2) <= RECENT_SHARE * self.budget:
                start -= 2
            self._fold(start)

    def _recent_tokens(self, start: int) -> int:
        return len(self.model.layout.turns(self.messages[start:]).ids)

    def _fold(self, end: int) -> None:
        """Turn the messages up to `end` into memory. Earlier ones are not read again."""
        if end > self.folded:
            turns, room = self.model.source_layout.turns(self.messages[self.folded : end]), self._memory_room
            (new,) = self.model.compressor.compress([turns], [min(count_slots(len(turns.ids), self.ratio, None), room)])
            joined = new if self.memory is None else self.memory + new
            self.memory, self.folded = self.model.compress(joined, slots=room), end

    @property
    def _memory_room(self) -> int:
        return int(MEMORY_SHARE * self.budget) - self._document_room

    def context(self, message: str, max_new_tokens: int | None = None) -> list[dict[str, Any]]:
        """The messages from which the decoder would write a free reply to `message`, as `prepare_inputs` takes them."""
        limit = self._new_tokens(max_new_tokens)
        return self._context(message, *self._consult(message, limit), limit)

    def _consult(self, message: str, limit: int) -> tuple[Consultation, list[int]]:
        """What the document or the user has said on `message`, and where the exchanges that it asks about start."""
        self.model.layout.check_text(message)
        if not message.strip():
            raise ValueError("The message is empty.")
        if not is_question(message) or refers_back(message):
            return self._grounding.find(message, self.messages, limit), []
        told = self._recall.find(self.messages, message, told_only=True)
        statement = self.messages[told[-1]]["content"] if told else ""
        is_stated = bool(told) and wants_a_fact(message) and self._recall.covers(statement, message)
        # "My" is the user's, whatever a document says of others; and the user may bring a document up to date.
        is_overruled = bool(told) and (wants_own_fact(message) or (is_stated and bool(CHANGE.search(statement))))
        found = Consultation() if is_overruled else self._grounding.find(message, self.messages, limit)
        if found.answer and not (is_stated and found.answer.declined):
            return found, []
        if not (is_overruled or is_stated):
            return found, self._recall.find(self.messages, message, told_only=self.document is not None)
        if len(statement) > min(MAX_QUESTION, self.budget):  # it may not fit beside the question
            return Consultation(), told
        at, answer = self._recall.latest(self.messages, message, told[-1], min(limit, FACT_TOKENS))
        return Consultation(None if self.system else answer), [at]  # a span follows no system prompt

    def _context(self, message: str, found: Consultation, recalled: list[int], limit: int) -> list[dict[str, Any]]:
        about = [item for part in found.context for item in (part, "\n\n")]
        # Other turns only mislead a small decoder on a question that the document answers, or the user's own words.
        is_found = bool(found.sources) and is_question(message) and not refers_back(message)
        is_told = wants_own_fact(message) and not any(is_question(self.messages[at]["content"]) for at in recalled)
        is_alone = is_told if recalled else is_found
        for first in range(len(recalled) + 1):  # what does not fit is left to the memory
            turns = self._lay_out([*about, message], recalled[first:], is_alone)
            if (excess := self._positions(turns) + limit - self.budget) <= 0:
                return turns
        # A message too long to stand whole keeps its end, where the request usually is; the rest becomes memory.
        tokens = self.model.layout.tokenize(message)
        fits = len(tokens.ids) - excess
        if fits < 4:
            raise ValueError(
                f"The system prompt and the reply leave no room for a message in a budget of {self.budget:,}. "
                "Raise the budget, or lower max_new_tokens."
            )
        cut = tokens.starts[-(fits // 4)]
        head = [self.model.compress(message[:cut], slots=fits // 2)] if message[:cut].strip() else []
        return self._lay_out([*about, *head, message[cut:]], [], is_alone)

    def _new_tokens(self, given: int | None) -> int:
        if given is not None and given < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {given}.")
        return given or int(RECENT_SHARE * self.budget)

    def _lay_out(self, content: list[str | Memory], recalled: list[int], is_alone: bool) -> list[dict[str, Any]]:
        """Exchanges recalled from the memory stand before the recent ones, which they must not displace."""
        again = [message for at in recalled if is_alone or at < self.folded for message in self.messages[at : at + 2]]
        earlier = again if is_alone else again + self.messages[self.folded :]
        turns: list[dict[str, Any]] = [*earlier, {"role": "user", "content": content}]
        if self.memory is not None and not is_alone:  # it holds whole turns, and ends where a user starts to speak
            turns[0] = {"role": "user", "content": [self.memory, turns[0]["content"]]}
        return [*([{"role": "system", "content": self.system}] if self.system else []), *turns]

    def _positions(self, messages: list[dict[str, Any]]) -> int:
        layout = self.model.layout
        return sum(map(len, layout.chat(messages, add_generation_prompt=True))) + len(layout.thought_end)

    def _reply(self, message: str, max_new_tokens: int | None, options: dict[str, Any]) -> Answer:
        limit = self._new_tokens(max_new_tokens)
        found, recalled = self._consult(message, limit)
        if found.answer:
            return found.answer
        options = {"draft": self._compressed_texts(found), **options}
        reply = write_reply(self.model, self._context(message, found, recalled, limit), limit, options)
        return replace(reply, sources=found.sources)

    def _compressed_texts(self, found: Consultation) -> list[str]:
        """What a reply is likeliest to copy of the memories that it reads."""
        texts = [message["content"] for message in self.messages[: self.folded][-DRAFT_MESSAGES:]]
        if any(isinstance(part, Memory) for part in found.context):
            whole = [self.document] if isinstance(self.document, str) else []
            texts += [source.text for source in found.sources] or whole
        return texts

    def send(self, message: str, max_new_tokens: int | None = None, **options: Any) -> str:
        """Reply to `message`, and record the exchange. `answer` then has the reply's quote, and whether it was cut.

        Args:
            max_new_tokens: the longest reply; by default an eighth of the budget.
            options: go to `generate`, for a free reply. It is greedy unless they say otherwise, as `temperature` does.

        Example:
            >>> chat.send("My dog is called Pepper.", max_new_tokens=12)
        """
        self.answer = self._reply(message, max_new_tokens, options)
        self.add(message, self.answer.text)
        return self.answer.text

    def stream(self, message: str, max_new_tokens: int | None = None, **options: Any) -> Generator[str, None, None]:
        """`send`, a piece at a time. An exchange that is broken off is not recorded.

        Example:
            >>> for piece in chat.stream("What is my dog called?"):
            ...     print(piece, end="")
        """
        self.answer = answer = yield from stream_reply(
            self.model, partial(self._reply, message, max_new_tokens), options
        )
        self.add(message, answer.text)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole conversation, with its memory and document. Of a store, only its path is kept.

        Raises:
            ValueError: if `path` is no saved chat, or another chat has saved turns there that this one lacks.
        """
        state = {name: getattr(self, name) for name in ("system", "budget", "ratio", "messages", "folded", "memory")}
        self._files.write(Path(path), state | {"document": self._grounding.document} | maker_of(self.model))

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: PicCompressorModel) -> "Chat":
        """Resume the conversation in `path`. For another decoder or carrier, its turns are compressed again.

        Example:
            >>> chat = Chat.load("talk.chat", model)
        """
        files = ChatFiles()
        state = files.read(Path(path), model)
        chat = cls(model, state["system"], state["document"], min(state["budget"], model.window), state["ratio"])
        chat._files, messages = files, state["messages"]
        is_same = same_decoder(state["fingerprint"], model.fingerprint) and state["carrier"] == model.config.carrier
        has_thoughts = any(without_thought(model, reply["content"]) != reply["content"] for reply in messages[1::2])
        if is_same and not has_thoughts:
            chat.messages, chat.memory, chat.folded = messages, state["memory"], state["folded"]
        else:
            for message, reply in zip(messages[::2], messages[1::2], strict=True):
                chat.add(message["content"], reply["content"])
        return chat
