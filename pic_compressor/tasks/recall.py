"""Finds the earlier exchanges of a chat that a question is about, by their words."""

import math
from collections.abc import Sequence
from functools import lru_cache

from ..store.index import MIN_SEGMENTS
from ..store.terms import count_terms
from .messages import is_question

RECALLED = 3
MIN_SHARE = 0.4  # of the question's terms, each weighed by its rarity
RIVAL_SHARE = 0.9


class Recall:
    def __init__(self) -> None:
        self._terms = lru_cache(maxsize=None)(lambda text: frozenset(count_terms(text)))

    def find(self, messages: Sequence[dict[str, str]], question: str, told_only: bool) -> list[int]:
        """Where the best exchanges start, the latest last. With `told_only`, only what the user has stated counts."""
        asked, shared = self._terms(question), {}
        for at in range(0, len(messages), 2):
            message, reply = messages[at]["content"], messages[at + 1]["content"]
            if not told_only:
                shared[at] = asked & (self._terms(message) | self._terms(reply))
            elif not is_question(message):
                shared[at] = asked & self._terms(message)
        total = max(len(shared), MIN_SEGMENTS)
        rarity = {term: math.log(1 + total / max(sum(term in own for own in shared.values()), 1)) for term in asked}
        scores = {at: sum(map(rarity.__getitem__, own)) for at, own in shared.items() if own}
        enough = max(MIN_SHARE * sum(rarity.values()), RIVAL_SHARE * max(scores.values(), default=0))
        return [at for at, score in scores.items() if score >= enough][-RECALLED:]
