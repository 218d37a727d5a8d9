"""Consults a chat's document, whether that is a store, a text or a bare memory."""

from collections.abc import Sequence
from dataclasses import replace

from ..files import Document
from ..model.focus import is_long
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore, Source
from ..store.answers.questions import Form, Question
from ..store.reading import fit
from .consulting import Consultation, consult, last_subject
from .messages import SUMMARY, is_question, refers_back
from .unquoted import answer_unquoted

NAME = "document"  # the id of a chat's one text
FACT_TOKENS = 32


class Grounding:
    """Nothing that it reads or gives takes more than `room` positions."""

    def __init__(
        self, model: PicCompressorModel, document: str | Document | Memory | MemoryStore | None, ratio: float, room: int
    ) -> None:
        document = Document(document, unit="line") if isinstance(document, str) else document
        self.model, self.document, self.room = model, document, room
        self.store = document if isinstance(document, MemoryStore) else None
        self.whole: list[str | Memory] = []  # for a message that matches no part
        if isinstance(document, Memory):
            document.check_decoder(model.decoder_name, model.fingerprint)
            self.whole = [model.compress(document, slots=room)]
        elif isinstance(document, Document):
            self.store = MemoryStore(None, model, ratio, compress=False)
            self.store.add(NAME, document)
            if len(model.source_layout.ids(document.text)) <= ratio * room:
                self.whole = [model.compress(document.text, ratio)]

    def find(self, message: str, messages: Sequence[dict[str, str]], max_new_tokens: int) -> Consultation:
        if self.store is None:
            return self._from_memory(message, messages, max_new_tokens)
        turns, limit = [*messages, {"role": "user", "content": message}], min(max_new_tokens, FACT_TOKENS)
        found = consult(self.store, turns, insist=True, max_new_tokens=limit, room=self.room)
        return replace(found, context=fit(self.model, found.context or self.whole, self.room))

    def _from_memory(self, message: str, messages: Sequence[dict[str, str]], max_new_tokens: int) -> Consultation:
        """A bare memory has no text to search or to quote, but the decoder can find its way in a long one."""
        if not isinstance(self.document, Memory) or not is_question(message) or SUMMARY.search(message):
            return Consultation(context=self.whole)
        context, sources = self.whole, []
        if is_long(self.model.config.focus_heads, [self.document]):
            subject = last_subject(messages) if refers_back(message) else ""
            found = self.model.focus(f"{subject} {message}", self.document)
            context = fit(self.model, [part for part in found.context if isinstance(part, Memory)], self.room)
            sources = [Source(NAME, span.start, span.end, "", 1.0) for span in found.spans]
        if Question(message).form not in (Form.SPAN, Form.SENTENCE):
            return Consultation(None, context, sources)
        answer = answer_unquoted(self.model, message, context, max_new_tokens, focus=False)
        answer = answer if answer.declined else replace(answer, sources=sources)
        return Consultation(answer, context, answer.sources)
