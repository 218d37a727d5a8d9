"""The one way to answer a question from documents.

1. A question that names rows of a table is answered from those rows.
2. Otherwise the blocks of the best segments are ranked, and the reader reads the few best.
3. It may write only words that those blocks hold. A yes or no, a how and a why get their whole sentence.
4. If a memory leaves doubt, the text is read. An answer that is still unlikely to be right is withheld.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from _brillm_pic.progress import working

from ...model.memory.memory import Memory
from ...tables import Lookup, look_up
from ..encoders import is_english
from ..reading import check_read, default_read, fit, lay_out
from ..search import Filter, Match, Searcher
from ..segment_memories import SegmentMemories
from .answer import NO_MATCH, NOT_SURE, Answer
from .blocks import find_blocks
from .candidates import Candidate, from_passage, from_rows, read_passages, without_reader
from .questions import ACROSS, Form, Question
from .ranking import Passage, Ranking, in_document_order

TABLE_DOCUMENTS = 8  # in which rows are looked up
SEGMENTS, LIST_SEGMENTS = 4, 12  # whose blocks are ranked
READ_BLOCKS = 3
MARGIN = 2.5  # a block is read if its score is within this of the best
SURE = 0.8  # past this confidence, there is no second try


@dataclass(frozen=True)
class Request:
    """The arguments of `MemoryStore.ask`, and two more.

    Attributes:
        context: read in place of the segments that are found.
        room: the most positions that what is found may take; by default half of the decoder's window.
    """

    question: Question
    min_score: float
    min_confidence: float
    max_new_tokens: int = 32
    read: str | None = None
    hits: int | None = None
    instruction: str | None = None
    where: Filter | None = None
    within: str | None = None
    context: Sequence[str | Memory] | None = None
    room: int | None = None


class Answerer:
    def __init__(self, searcher: Searcher, segment_memories: SegmentMemories) -> None:
        self.searcher, self.segment_memories, self.model = searcher, segment_memories, segment_memories.model

    def answer(self, request: Request) -> Answer:
        self.model.layout.check_text(request.question.text)
        check_read(request.read)
        if request.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {request.max_new_tokens}.")
        with working("Searching"):
            best = self.best(request)
        if best is None:
            return Answer(NO_MATCH, confidence=0.0, declined=True)
        score = best.sources[0].score
        if not best.text or (best.signs and best.confidence < request.min_confidence):
            message = NOT_SURE if best.quote and score >= request.min_score else NO_MATCH
            return Answer(message, [], score, best.quote, best.confidence, declined=True)
        confidence = best.confidence if best.signs else None
        return Answer(best.text, best.sources, score, best.quote, confidence, is_cut=best.is_cut)

    def best(self, request: Request) -> Candidate | None:
        """The likeliest answer, however unlikely."""
        table, rows = self._look_up(request), None
        if table:
            match, lookup = table
            rows = from_rows(self.model, request.question, match, lookup, request.max_new_tokens)
            if lookup.rows and request.instruction is not None:
                return self._free_reply(request, [lookup.reading], rows)
            if lookup.rows and (lookup.is_certain or rows.confidence >= SURE):
                return rows
        prose = self._from_prose(request, reads_rows=table is None)
        found = filter(None, (rows, prose))
        return max(found, key=lambda candidate: (bool(candidate.text), candidate.confidence), default=None)

    def _look_up(self, request: Request) -> tuple[Match, Lookup] | None:
        """What the table that best explains the question has on it. A follow-up's topic may name the row."""
        question = request.question
        if request.hits is not None:
            return None
        matches = self.searcher.find(question.searched, TABLE_DOCUMENTS, request.where, request.within, apart=True)
        for wording in dict.fromkeys([question.searched, question.text]):
            found = [(match, look_up(match.segment.document.text, wording, match.segment.title)) for match in matches]
            if tables := [(match, lookup) for match, lookup in found if lookup]:
                return max(tables, key=lambda table: (table[1].score, bool(table[1].rows)))
        return None

    def _from_prose(self, request: Request, reads_rows: bool) -> Candidate | None:
        """Without `reads_rows`, a lookup has had its say on the rows of tables, and the others would only mislead."""
        question = request.question
        limit = (LIST_SEGMENTS if question.form is Form.LIST else SEGMENTS) if request.hits is None else request.hits
        if not (matches := self.searcher.find(question.searched, limit, request.where, request.within)):
            return None
        is_found = matches[0].source.score >= request.min_score
        rivals = matches if request.hits else self.searcher.with_neighbours(question.searched, matches)
        matches = [*matches, *(match for match in rivals if match not in matches)] if is_found else matches[:1]
        if not (blocks := [block for block in find_blocks(matches) if reads_rows or not block.row]):
            return Candidate("", None, [matches[0].source], {})
        is_ranked = self.searcher.rerank and is_english(question.searched, [block.text for block in blocks])
        ranking = Ranking(question, self.model.device if is_ranked else None)
        ranked = ranking.blocks(blocks)
        close = [passage for passage in ranked if passage.score >= ranked[0].score - MARGIN]
        if not is_found:
            return from_passage(question, ranked[0], "")
        if request.instruction is not None:
            closest = replace(from_passage(question, ranked[0], ""), sources=[match.source for match in rivals])
            return self._free_reply(request, request.context or self._lay_out(request, rivals, request.read), closest)
        if question.form not in (Form.SPAN, Form.SENTENCE):
            has_more = question.form is Form.LIST and len(matches) >= limit and _holds_any(matches[limit - 1], close)
            return replace(without_reader(ranking, ranked, close), is_cut=has_more)
        if _spans_passages(question, close) and not (request.context or request.hits):
            return self._from_prose(replace(request, question=replace(question, wanted=Form.LIST)), reads_rows)
        if request.context or request.hits:
            context = request.context or self._lay_out(request, matches, request.read)
            return read_passages(self.model, ranking, context, ranked, matches, request.max_new_tokens)
        return self._read_closest(request, ranking, ranked, close[:READ_BLOCKS], matches)

    def _read_closest(
        self, request: Request, ranking: Ranking, ranked: list[Passage], close: list[Passage], matches: list[Match]
    ) -> Candidate:
        """A memory stands for a whole segment, so the reader may find a span in any block of that."""
        held = [match for match in matches if _holds_any(match, close)]
        has_rows, texts = any(passage.block.row for passage in close), [match.segment.text for match in held]
        read = request.read or ("text" if has_rows else default_read(self.model, texts))
        if read != "text":
            within = [passage for passage in ranked if any(map(passage.is_in, held))]
            context = self._lay_out(request, held, read)
            candidate = read_passages(self.model, ranking, context, within, held, request.max_new_tokens, close)
            if request.read or candidate.confidence >= SURE:
                return candidate
        context = self._fit(request, [passage.block.reading for passage in in_document_order(close)])
        return read_passages(self.model, ranking, context, close, held, request.max_new_tokens)

    def _lay_out(self, request: Request, matches: list[Match], read: str | None) -> list[str | Memory]:
        segments = [match.segment for match in matches]
        context = lay_out(
            self.segment_memories, segments, request.question.searched, read, in_runs=request.hits is None
        )
        return context if request.hits else self._fit(request, context)

    def _fit(self, request: Request, context: Sequence[str | Memory]) -> list[str | Memory]:
        return fit(self.model, context, request.room or self.model.window // 2)

    def _free_reply(self, request: Request, context: Sequence[str | Memory], closest: Candidate) -> Candidate:
        question, texts = request.question.text, [source.text for source in closest.sources]
        with working("Writing a reply"):
            reply = self.model.ask(
                question, context, request.max_new_tokens, request.instruction, focus=False, draft=texts
            )
        return replace(closest, text=str(reply), signs={}, is_cut=reply.is_cut)


def _holds_any(match: Match, passages: list[Passage]) -> bool:
    return any(passage.is_in(match) for passage in passages)


def _spans_passages(question: Question, close: list[Passage]) -> bool:
    """Whether it asks for the first, the last or a count of what several passages tell, and none of them says which.

    A small reader cannot compare them, and would pick one at random, so they are all given.
    """
    across = ACROSS.search(question.text)
    return bool(across and len(close) > 1 and not any(across[0].lower() in passage.text.lower() for passage in close))
