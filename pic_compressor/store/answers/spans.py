"""Holds the reader to the source's own words, whether it reads them as text or as a memory."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import regex
import torch
from torch import Tensor
from transformers import LogitsProcessor

from _brillm_pic.progress import working

from ...model.answer_text import AnswerText
from ...model.memory.memory import Memory
from ...model.modeling_pic import PicCompressorModel
from ..terms import UNSPACED

IN_WORD = rf"[[\p{{L}}\p{{N}}\p{{M}}_]--[{UNSPACED}]]"
# Where a span may start or end: not within a word, nor within a number such as 4.80.
EDGE = rf"(?!(?<={IN_WORD}){IN_WORD}|(?<=\d)[.,]\d|(?<=\d[.,])\d)"
EDGES = regex.compile(EDGE, regex.VERSION1)
UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
TRIED_TOKENS = 400  # at each step, the likeliest first


def fold(text: str) -> str:
    return re.sub(r"\s+", " ", text).lower()


class SpanConstraint(LogitsProcessor):
    """Takes the likeliest token with which the answer is still a run of whole words in one of `passages`."""

    def __init__(self, model: PicCompressorModel, passages: Sequence[str]) -> None:
        self.encode, self.decode, self.stop_ids = cache(model.layout.ids), model.layout.text, model.stop_ids
        self.source = "\n".join(fold(passage).strip() for passage in passages)  # no folded answer holds a line break
        self.edges = {edge.start() for edge in EDGES.finditer(self.source)}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = torch.full_like(scores, -torch.inf)
        for row, ids in enumerate(input_ids.tolist()):
            allowed[row, self._next(ids, scores[row].topk(min(TRIED_TOKENS, scores.shape[1])).indices.tolist())] = 0
        return allowed

    def _next(self, ids: list[int], likeliest: list[int]) -> int:
        written = fold(self.decode(ids))
        span = written.lstrip().rstrip(UNFINISHED)
        starts = [start for start in self.edges if self.source.startswith(span, start)]
        ends = {start + len(span) for start in starts}
        may_end = bool(span) and not ends.isdisjoint(self.edges)
        openings = self._openings(ids, {self.source[end : end + 1] for end in ends})
        for token in likeliest:
            if token in openings or (may_end and token in self.stop_ids):
                return token
            longer = fold(self.decode([*ids, token]))
            if longer != written and any(self.source.startswith(longer.lstrip(), start) for start in starts):
                return token
            if may_end and token == likeliest[0] and not re.search(rf"[\w{UNFINISHED}]", longer[len(written) :]):
                break  # a reader without an adapter closes its answer with a full stop, a quote or a line break
        return min(self.stop_ids)

    def _openings(self, ids: list[int], characters: set[str]) -> set[int]:
        """The tokens that begin, or go on with, one of the `characters` that take several."""
        whole = len(ids)
        while whole and self.decode(ids[:whole]).endswith(UNFINISHED):
            whole -= 1
        begun, spellings = ids[whole:], [self.encode(character) for character in characters if not character.isascii()]
        return {tokens[len(begun)] for tokens in spellings if tokens[:-1][: len(begun)] == begun and tokens}


def read_span(
    model: PicCompressorModel,
    question: str,
    context: Sequence[str | Memory],
    passages: Sequence[str],
    max_new_tokens: int,
) -> AnswerText:
    """The reader's answer from `context`, which stands for `passages`. It always answers, and says how surely."""
    options: dict[str, Any] = {"logits_processor": [SpanConstraint(model, passages)], "draft": passages}
    with working("Reading the passages"):
        return model.ask(question, context, max_new_tokens, focus=False, decline=False, **options)


def locate(answer: str, text: str, is_cut: bool = False) -> tuple[int, int] | None:
    """Where `text` has the words of `answer`, whatever their case and spacing. A cut answer may end within a word."""
    if not (words := answer.rstrip(UNFINISHED).strip(" \n.,;:").split()):
        return None
    pattern = EDGE + r"\s+".join(map(regex.escape, words)) + ("" if is_cut else EDGE)
    found = regex.search(pattern, text, regex.VERSION1 | regex.IGNORECASE)
    return found.span() if found else None
