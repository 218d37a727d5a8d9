"""What a store's documents have for a conversation: a finished answer, something to read, or nothing.

`Chat`, the commands, the server and the frameworks all come here, so they answer and decline alike.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from ..model.memory.memory import Memory
from ..store import Answer, MemoryStore, Source
from ..store.answers.answer import NO_MATCH
from ..store.answers.answerer import Request
from ..store.answers.confidence import NAME
from ..store.answers.questions import Question
from ..store.terms import count_terms
from .messages import OWN_DOCUMENTS, SUMMARY, WHOLE_DOCUMENT, follow_up, is_question, refers_back, wants_whole_document
from .summaries import INSTRUCTION, digest

MAX_QUESTION = 600  # characters. A longer message brings its own material, and only its end is searched for
TURNS_BACK = 8  # how far a run of follow-ups is traced to its subject
OWN_SUBJECT = 3  # so many terms may name a new subject, even beside a pronoun
SAME_SUBJECT = 0.9  # the score from which a message is surely about the documents, whatever it names
WHICH = "Which document do you mean?"
NAMES_OFFERED = 10


@dataclass(frozen=True)
class Consultation:
    """With an `answer`, that is the reply, and `context` holds its quote. Without, the reply is to be written freely,
    after `context`. That is empty if the conversation is not about the documents."""

    answer: Answer | None = None
    context: list[str | Memory] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)


def consult(
    store: MemoryStore,
    messages: Sequence[Mapping[str, str]],
    insist: bool = False,
    read: str | None = None,
    max_summary_tokens: int | None = None,
    *,
    max_new_tokens: int = 32,
    room: int | None = None,
) -> Consultation:
    """What `store` has for the user's last message.

    Args:
        messages: the conversation, each with its `role` and its `content` as text.
        insist: take every question to be about the documents. Otherwise one on another subject is left alone.
        read, max_new_tokens: as in `MemoryStore.ask`.
        max_summary_tokens: the longest document that is read whole.
        room: the most positions that are read for an answer.

    Example:
        >>> consult(store, [{"role": "user", "content": "When was the ferry built?"}]).answer.text
        '1987'
    """
    turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not turns or not (message := messages[turns[-1]]["content"])[-MAX_QUESTION:].strip():
        return Consultation()
    request = Request(Question(message), store.min_score, store.min_confidence, max_new_tokens, read, room=room)
    return Consultant(store, messages[: turns[-1]], request, insist, max_summary_tokens).consult(message)


@dataclass(frozen=True)
class Consultant:
    """One call of `consult`. `earlier` are the messages before the user's last."""

    store: MemoryStore
    earlier: Sequence[Mapping[str, str]]
    request: Request
    insist: bool
    max_summary_tokens: int | None

    def consult(self, message: str) -> Consultation:
        if len(message) > MAX_QUESTION:
            return self._material(message[-MAX_QUESTION:])
        was_asked_which = bool(self.earlier) and self.earlier[-1]["content"].startswith(WHICH)
        if (was_asked_which or SUMMARY.search(message)) and (named := self._named(message)):
            return self._whole(named, [INSTRUCTION] * was_asked_which)
        if wants_whole_document(message):
            return self._whole(self._meant(message), [])
        if not is_question(message) or SUMMARY.search(message):
            return self._material(message)
        return self._answer(message)

    def _answer(self, message: str) -> Consultation:
        subject, document = self._subject() if refers_back(message) else ("", None)
        has_own_subject = len(count_terms(message)) >= OWN_SUBJECT
        if subject and not document and not has_own_subject:
            return Consultation(Answer(NO_MATCH, confidence=0.0, declined=True) if self.insist else None)
        request = replace(self.request, question=follow_up(message, subject), within=document, min_score=0)
        answer = self.store.answerer.answer(request if document else self.request)
        if document and answer.declined and has_own_subject:
            answer = max(answer, self.store.answerer.answer(self.request), key=lambda answer: answer.confidence or 0)
        if not answer.declined:
            return Consultation(answer, [answer.quote.text] if answer.quote else [], answer.sources)
        is_meant = (document or self._is_about_documents(message, answer.score)) and not self._was_told(message)
        return Consultation(answer if self.insist or is_meant else None)

    def _material(self, message: str) -> Consultation:
        """What to read for a message that is no question, such as "Write to the landlord about the rent"."""
        subject, document = self._subject() if refers_back(message) else ("", None)
        searched = follow_up(message, subject).searched if document else message
        best = self.store.search(searched, 1)
        score = best[0].score if best else 0.0
        is_named = bool(OWN_DOCUMENTS.search(message))
        if score >= self.store.min_score and (self.insist or document or is_named or score >= SAME_SUBJECT):
            return Consultation(None, *self.store.retrieve(searched, self.request.read, within=document))
        is_lacking = SUMMARY.search(message) and (self.insist or is_named) and len(message) < MAX_QUESTION
        return Consultation(Answer(NO_MATCH, [], score, confidence=0.0, declined=True) if is_lacking else None)

    def _is_about_documents(self, message: str, score: float) -> bool:
        """A weak match counts only for a question without a name: "When is the rent due?" has no answer elsewhere."""
        is_matched = score >= (SAME_SUBJECT if NAME.search(message) else self.store.min_score)
        return is_matched or bool(OWN_DOCUMENTS.search(message))

    def _was_told(self, message: str) -> bool:
        """Whether the system prompt or the user has spoken of its subject, so that the answer may lie there."""
        asked = count_terms(message).keys()
        told = [turn["content"] for turn in self.earlier[-2 * TURNS_BACK :] if turn["role"] == "user"]
        told = [text for text in told if len(text) > MAX_QUESTION or not is_question(text)]
        told += [turn["content"] for turn in self.earlier[:1] if turn["role"] == "system"]
        return any(2 * len(asked & count_terms(text).keys()) > len(asked) for text in told)

    def _subject(self) -> tuple[str, str | None]:
        """The message that a follow-up goes on from, and the document that it was about."""
        if not (subject := last_subject(self.earlier)):
            return "", None
        if SUMMARY.search(subject) and len(meant := self._named(subject) or list(self.store)) == 1:
            return "", meant[0]
        for source in self.store.search(subject, 1):
            if source.score >= self.store.min_score and (
                self.insist or self._is_about_documents(subject, source.score)
            ):
                return subject, source.document_id
        return subject, None

    def _named(self, message: str) -> list[str]:
        """The documents whose file names `message` has: with their suffixes if any is, or else the longest."""
        said, names = f" {_words(message)} ", {}
        for name in self.store:
            spellings = (_words(PurePath(name).name), _words(PurePath(name).stem))
            names[name] = max(len(words) * (f" {words} " in said and bool(count_terms(words))) for words in spellings)
        longest = max(names.values(), default=0)
        return [name for name, length in names.items() if length == longest > 0]

    def _meant(self, message: str) -> list[str]:
        """The documents that "this" may be. In a conversation about something else, it is none of them."""
        subject, document = self._subject()
        if document:
            return [document]
        return list(self.store) if self.insist or not subject or WHOLE_DOCUMENT.search(message) else []

    def _whole(self, names: list[str], instructions: list[str]) -> Consultation:
        if not names:
            return Consultation()
        if len(names) > 1:
            more = f", and {len(names) - NAMES_OFFERED:,} more" * (len(names) > NAMES_OFFERED)
            offered = ", ".join(PurePath(name).name for name in names[:NAMES_OFFERED])
            return Consultation(Answer(f"{WHICH} There are {offered}{more}.", declined=True))
        source, model = self.store.whole(names[0]), self.store.model
        if source is None:
            return Consultation(Answer(f"{PurePath(names[0]).name} has changed. Index it again.", declined=True))
        if self.max_summary_tokens and len(model.layout.ids(source.text)) > self.max_summary_tokens:
            refusal = f"{PurePath(names[0]).name} is too long to read whole here. Ask about a part of it, or summarise"
            return Consultation(Answer(f"{refusal} it with `pic-compressor summarize`.", declined=True))
        return Consultation(None, [digest(model, source.text), *instructions], [source])


def last_subject(messages: Sequence[Mapping[str, str]]) -> str:
    """The user's latest request that names its own subject, or failing that the latest such message."""
    said = [turn["content"][-MAX_QUESTION:] for turn in messages if turn["role"] == "user"][-TURNS_BACK:]
    named = [message for message in reversed(said) if message.strip() and not refers_back(message)]
    requests = (message for message in named if is_question(message) or SUMMARY.search(message))
    return next(requests, named[0] if named else "")


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))
