"""Finds the exchanges of a chat that a question is about, by their words. Of a fact, the latest telling wins."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

from ..model.modeling_pic import PicCompressorModel
from ..store import Answer
from ..store.answers.spans import locate, read_span
from ..store.index import MIN_SEGMENTS
from ..store.terms import count_terms
from .messages import CHANGE, PERSONAL, PRONOUN, is_question

RECALLED = 3
MIN_SHARE = 0.4  # of the question's terms, each weighed by its rarity
RIVAL_SHARE = 0.9
POSSESSION = re.compile(r"\b(?:my|our) (?:new |old )?(\w+)", re.IGNORECASE)
LIKELY = 0.3  # below this probability of its answer, a later statement is taken to be about something else

Messages = Sequence[dict[str, str]]


class Recall:
    def __init__(self, model: PicCompressorModel) -> None:
        self.model = model
        self._terms = lru_cache(maxsize=None)(lambda text: frozenset(count_terms(text)))

    def find(self, messages: Messages, question: str, told_only: bool) -> list[int]:
        """Where the best exchanges start, the latest last. With `told_only`, only what the user has stated counts."""
        asked, shared = self._terms(question), {}
        for at in range(0, len(messages), 2):
            message, reply = messages[at]["content"], messages[at + 1]["content"]
            if not told_only:
                shared[at] = asked & (self._terms(message) | self._terms(reply))
            elif not is_question(message):
                shared[at] = asked & self._terms(message)
        total = max(len(shared), MIN_SEGMENTS)
        having = {term: sum(term in terms for terms in shared.values()) for term in asked}
        rarity = {term: math.log(1 + total / max(count, 1)) for term, count in having.items()}
        scores = {at: sum(map(rarity.__getitem__, terms)) for at, terms in shared.items() if terms}
        enough = max(MIN_SHARE * sum(rarity.values()), RIVAL_SHARE * max(scores.values(), default=0))
        return [at for at, score in scores.items() if score >= enough][-RECALLED:]

    def covers(self, statement: str, question: str) -> bool:
        return self._terms(question) <= self._terms(statement)

    def latest(self, messages: Messages, question: str, told: int, max_new_tokens: int) -> tuple[int, Answer]:
        """The exchange that has the last word on the fact stated at `told`, and that fact in the user's words."""
        for at, is_certain in [*reversed(self._corrections(messages, question, told)[-RECALLED:]), (told, True)]:
            statement = messages[at]["content"]
            span = read_span(self.model, question, [statement], [statement], max_new_tokens)
            is_new = self._terms(span).isdisjoint(self._terms(question))
            if is_certain or (is_new and math.exp(span.log_probability) >= LIKELY):
                break
        start, end = locate(span, statement, span.is_cut) or (0, len(statement))
        return at, Answer(statement[start:end], is_cut=span.is_cut)

    def _corrections(self, messages: Messages, question: str, told: int) -> list[tuple[int, bool]]:
        """The later statements that may change the one at `told`, each with whether it surely does.

        "Sorry, it is Max" does, straight after it. Of "I have moved to Porto", only a reader that can decline can tell.
        """
        subject = self._terms(question) | self._terms(messages[told]["content"])
        corrections, last = [], told
        for at in range(told + 2, len(messages), 2):
            statement = messages[at]["content"]
            possessions = self._terms(" ".join(POSSESSION.findall(statement)))
            if is_question(statement) or not CHANGE.search(statement) or (possessions and not possessions & subject):
                continue
            is_next = at == last + 2 or messages[at - 2]["content"] == question
            is_certain = is_next and bool(PRONOUN.search(statement) or re.search(r"\bmeant\b", statement))
            is_personal = PERSONAL.search(question) and PERSONAL.search(statement)
            if is_certain or self._terms(statement) & subject or (is_personal and self.model.answer_adapter):
                corrections.append((last := at, is_certain))
        return corrections
