"""Answers before they are given or withheld: from a table's rows, from the reader, or from the ranking alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...model.memory.memory import Memory
from ...model.modeling_pic import PicCompressorModel
from ...tables import Lookup
from ..search import Match
from ..sources import Source
from .answer import Quote
from .blocks import quote_at
from .confidence import Signs, confidence, quote_signs, reader_signs
from .questions import BARE_YES_OR_NO, PLURAL, Form, Question
from .ranking import Passage, Ranking, in_document_order
from .spans import locate, read_span

SENTENCE_TOKENS = 12  # enough to tell which sentence the reader has begun to copy
SURE_OF_WORDS = 0.2  # a span that is less probable is given with the rest of its sentence
RANKED_BLOCKS = 3  # whose sentences are ranked


@dataclass(frozen=True)
class Candidate:
    """Its confidence comes from its `signs`. A free reply has none, and one without `text` only has a quote to show."""

    text: str
    quote: Quote | None
    sources: list[Source]
    signs: Signs
    is_cut: bool = False

    @property
    def confidence(self) -> float:
        return confidence(self.signs) if self.text and self.signs else 0.0


def from_passage(question: Question, passage: Passage, text: str) -> Candidate:
    block = passage.block
    signs = quote_signs(question, block.titled(block.reading), block.match.segment, passage.logit)
    return Candidate(text, block.quote(), [block.match.source], signs)


def from_rows(
    model: PicCompressorModel, question: Question, match: Match, lookup: Lookup, max_new_tokens: int
) -> Candidate:
    """The reader is needed only where the question names rows, but none of their columns."""
    score = max(match.source.score, lookup.score)
    if not lookup.rows:
        return Candidate("", None, [replace(match.source, score=score)], {})
    first, rows = lookup.rows[0], lookup.reading
    quote = quote_at(match, first.start, max(first.end, lookup.rows[-1].end), lookup.quote)
    source = replace(
        match.source,
        start=first.start,
        end=first.end,
        text=match.segment.document.text[first.start : first.end],
        score=score,
        page=quote.page,
        slide=quote.slide,
        heading=quote.heading,
    )
    looked_up = Candidate(lookup.answer or "", quote, [source], {"explained": lookup.score})
    if lookup.answer is not None or lookup.operation:
        return looked_up
    if question.form is not Form.SPAN:
        return replace(looked_up, text=rows)
    span = read_span(model, question.text, [rows], [rows], max_new_tokens)
    start, end = locate(span, rows, span.is_cut) or (0, 0)
    signs = quote_signs(question, f"{match.segment.title}\n{rows}", match.segment, None)
    return Candidate(rows[start:end], quote, [source], signs | reader_signs(model, question, span), span.is_cut)


def read_passages(
    model: PicCompressorModel,
    ranking: Ranking,
    context: Sequence[str | Memory],
    passages: list[Passage],
    read: list[Match],
    max_new_tokens: int,
    close: list[Passage] | None = None,
) -> Candidate:
    """The reader's answer from `context`, which holds the segments `read`, in the best of `passages` that has it.

    The cross-encoder picks the sentence that settles a question better than a small reader does, so it picks one among
    the `close` passages. The reader's own pick, and its wish to decline, then count towards the confidence.
    """
    question, wants_sentence = ranking.question, ranking.question.form is Form.SENTENCE
    limit = min(max_new_tokens, SENTENCE_TOKENS) if wants_sentence else max_new_tokens
    span = read_span(model, question.text, context, [passage.block.reading for passage in passages], limit)
    passage, text, sentence = _find_again(span, span.is_cut, passages)
    if wants_sentence:
        ranked = ranking.sentences([each.block for each in (close or passages)[:RANKED_BLOCKS]])[0]
        signs = reader_signs(model, question, span, agrees=sentence == ranked.text)
        text = sentence
        if ranking.device is not None or not sentence:
            passage, text = next(each for each in passages if each.block is ranked.block), ranked.text
    else:
        signs = reader_signs(model, question, span)
        is_doubtful = math.exp(span.log_probability) < SURE_OF_WORDS and not span.is_cut
        is_one_of_many = PLURAL.search(question.text) and passage.block.prose_end < passage.block.end
        if not passage.block.row and (is_doubtful or is_one_of_many or BARE_YES_OR_NO.fullmatch(text)):
            text = sentence
    candidate = from_passage(question, passage, text)
    sources = candidate.sources + [match.source for match in read if match is not passage.block.match]
    return Candidate(text, candidate.quote, sources, candidate.signs | signs, span.is_cut and not wants_sentence)


def _find_again(span: str, is_cut: bool, passages: list[Passage]) -> tuple[Passage, str, str]:
    """The first of `passages` that has `span`, its words for it, and their sentence. Both are empty if none has it."""
    for passage in passages:
        block = passage.block
        if found := locate(span, passage.text, is_cut):
            sentence = next(edges for edges in block.sentences() if block.row or block.start + found[0] < edges[1])
            return passage, passage.text[slice(*found)], Passage(block, *sentence).text
    return passages[0], "", ""


def without_reader(ranking: Ranking, ranked: list[Passage], close: list[Passage]) -> Candidate:
    """A whole paragraph, an example, or for a list a sentence from each paragraph that bears on it."""
    question = ranking.question
    if question.form is Form.LIST and len(close) > 1:
        sentences = ranking.sentences([passage.block for passage in close])
        chosen = [next(each for each in sentences if each.block is passage.block) for passage in close]
        listed = from_passage(question, close[0], "\n".join(sentence.text for sentence in in_document_order(chosen)))
        return replace(listed, sources=list(dict.fromkeys(passage.block.match.source for passage in close)))
    best = from_passage(question, ranked[0], ranked[0].text)
    nearby = [passage for passage in ranked if passage in close or passage.block.match is ranked[0].block.match]
    if question.form is Form.EXAMPLE and (examples := [passage for passage in nearby if passage.block.has_code]):
        return replace(from_passage(question, examples[0], examples[0].text), signs=best.signs)
    return best
