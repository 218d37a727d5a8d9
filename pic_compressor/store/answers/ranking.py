"""Orders blocks, or their sentences, by how well they answer a question."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from ..encoders import load_ranker
from ..search import RANKER_WEIGHT, Match
from ..terms import count_terms
from .blocks import Block
from .questions import Question

ALL_TERMS = 12.0  # in the ranker's logits, what it is worth to have all of the question's terms
SEARCH_SHARE = 0.3  # how much a segment's own evidence counts towards its blocks


@dataclass(frozen=True)
class Passage:
    """Characters `start` to `end` of a block's document. `logit` is the cross-encoder's, if it has read them."""

    block: Block
    start: int
    end: int
    score: float = 0.0
    logit: float | None = None

    @property
    def text(self) -> str:
        """Of a table's row, each cell after its column's name."""
        return self.block.reading if self.block.row else self.block.part(self.start, self.end)

    def is_in(self, match: Match) -> bool:
        """Whether that segment has a part of it."""
        segment = match.segment
        is_same_document = segment.document_id == self.block.match.segment.document_id
        return is_same_document and self.start < segment.end and segment.start < self.end


@dataclass(frozen=True)
class Ranking:
    """By the cross-encoder on `device`, or by shared terms if that is None."""

    question: Question
    device: torch.device | None

    def blocks(self, blocks: Sequence[Block]) -> list[Passage]:
        whole = [Passage(block, block.start, block.end) for block in blocks]
        return self._rank(whole, [block.reading for block in blocks])

    def sentences(self, blocks: Sequence[Block]) -> list[Passage]:
        sentences = [Passage(block, *edges) for block in blocks for edges in block.sentences()]
        return self._rank(sentences, [" ".join(sentence.text.split()) for sentence in sentences])

    def _rank(self, passages: list[Passage], texts: list[str]) -> list[Passage]:
        titled = [passage.block.titled(text) for passage, text in zip(passages, texts, strict=True)]
        # A follow-up is also ranked without its topic, which would draw it to the last answer again.
        wordings = dict.fromkeys([self.question.searched, self.question.text])
        scored = []
        for passage, *scores in zip(passages, *(self._scores(wording, titled) for wording in wordings), strict=True):
            score = fmean(scores) + SEARCH_SHARE * passage.block.match.evidence / RANKER_WEIGHT
            scored.append(replace(passage, score=score, logit=None if self.device is None else max(scores)))
        return sorted(scored, key=lambda passage: -passage.score)

    def _scores(self, question: str, texts: list[str]) -> list[float]:
        if self.device is not None:
            return load_ranker(self.device)(question, texts).tolist()
        asked = count_terms(question).keys()
        return [ALL_TERMS * len(asked & count_terms(text).keys()) / max(len(asked), 1) for text in texts]


def in_document_order(passages: Sequence[Passage]) -> list[Passage]:
    return sorted(passages, key=lambda passage: (passage.block.match.segment.document_id, passage.start))
