"""Finds the part of a chat's document that a message is about."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..model.focus import is_long
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore, Source
from ..store.terms import count_terms
from .messages import ABOUT_ALL, is_question, refers_back

NAME = "document"  # the id of a chat's one text
TURNS_BACK = 8  # how far a run of follow-ups is traced to its subject
OWN_SUBJECT = 3  # so many terms may name a new subject, even beside a pronoun


@dataclass(frozen=True)
class Ground:
    """What to read for a message. `is_lacking` marks a question on which the document has nothing."""

    context: list[str | Memory] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    is_lacking: bool = False


class Grounding:
    """Nothing that it gives takes more than `room` positions."""

    def __init__(
        self, model: PicCompressorModel, document: str | Memory | MemoryStore | None, ratio: float, room: int
    ) -> None:
        self.model, self.document, self.room = model, document, room
        self.store = document if isinstance(document, MemoryStore) else None
        self.whole = Ground()  # for a message that matches no part
        if isinstance(document, Memory):
            document.check_decoder(model.decoder_name, model.fingerprint)
            self.whole = Ground([model.compress(document, slots=room)])
        elif isinstance(document, str):
            self.store = MemoryStore(None, model, ratio, compress=False)
            self.store.add(NAME, document)
            if len(model.source_layout.ids(document)) <= ratio * room:
                self.whole = Ground([model.compress(document, ratio)], [Source(NAME, 0, len(document), document, 1.0)])

    def find(self, message: str, messages: Sequence[dict[str, str]]) -> Ground:
        if self.whole.context and ABOUT_ALL.search(message):
            return self.whole
        subject = _subject(messages) if refers_back(message) else None
        if self.store is None:
            return self._focus(f"{subject or ''} {message}") if is_question(message) else self.whole
        context, sources = self._follow(self.store, message, subject) if subject else self.store.retrieve(message)
        if sources:
            return Ground(self._fit(context), sources)
        if is_question(message) and count_terms(message):
            return Ground(is_lacking=True)
        return Ground(self.whole.context)

    def _focus(self, question: str) -> Ground:
        """A bare memory has no text to search or to quote, but the decoder can find its way in a long one."""
        if not isinstance(self.document, Memory) or not is_long(self.model.config.focus_heads, [self.document]):
            return self.whole
        found = self.model.focus(question, self.document)
        sources = [Source(NAME, span.start, span.end, "", 1.0) for span in found.spans]
        return Ground(self._fit([part for part in found.context if isinstance(part, Memory)]), sources)

    def _follow(self, store: MemoryStore, message: str, subject: str) -> tuple[list[str | Memory], list[Source]]:
        """Searches the document that answered `subject`, for both messages together."""
        before = store.retrieve(subject, "text")[1]
        found = store.retrieve(f"{subject} {message}", within=before[0].document_id) if before else ([], [])
        terms = count_terms(message).keys()
        if len(terms) >= OWN_SUBJECT and not any(terms & count_terms(source.text).keys() for source in found[1]):
            return store.retrieve(message)
        return found if found[1] or not before else store.retrieve(subject)

    def _fit(self, context: list[str | Memory]) -> list[str | Memory]:
        sizes = [len(self.model.layout.ids(part + "\n\n") if isinstance(part, str) else part) for part in context]
        if sum(sizes) <= self.room:
            return context
        memories = [self.model.compress(part) if isinstance(part, str) else part for part in context]
        return [self.model.compress(Memory.join(memories), slots=self.room)]


def _subject(messages: Sequence[dict[str, str]]) -> str | None:
    """The latest question that names its own subject, or failing that the latest such message."""
    said = [message["content"] for message in messages[-2::-2][:TURNS_BACK]]
    named = [message for message in said if message.strip() and not refers_back(message)]
    return next(filter(is_question, named), named[0] if named else None)
