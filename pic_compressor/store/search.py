"""Finds the segments that answer a question, and says how sure that is."""

import json
import logging
import math
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .database import Database
from .documents import Segment, adjacent_segments, read_segments
from .encoders import load_ranker
from .index import Index, Snapshot, word_shares
from .origins import parse_origin, still_holds
from .terms import count_terms

Filter = Mapping[str, Any]

# A segment's evidence is its cosine with the question, plus WORD_WEIGHT * max(word share - CHANCE_SHARE, 0).
# If the ranker reads it, RANKER_WEIGHT * (logit - EVEN_LOGIT) takes the place of the words.
# Chosen on SQuAD's training articles, as `python -m benchmarks.pic.store --parts tuning` shows them.
WORD_WEIGHT, CHANCE_SHARE = 0.5, 0.25
RANKER_WEIGHT, EVEN_LOGIT = 0.04, -8.0
ENOUGH = {"english": 0.40, "multilingual": 0.56, "none": 0.47}  # the evidence that scores 0.5; for "none", a word share
SPREAD = 0.1  # the evidence that multiplies the odds by e
# The ranker is slow. It reads the few segments close to the best, unless the best is sure and leads, or is hopeless.
RANKED, CLOSE = 5, 0.25
SURE, LEAD, HOPELESS = 0.65, 0.15, 0.25
SURE_WORDS, WORD_LEAD = 0.5, 0.2  # past both, words alone found the right paragraph for 98% of SQuAD's questions
SENTENCE_END = r"[.!?。！？][\"'”’)\]」』）]*"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A segment that was read: `text` is characters `start` to `end` of its document.

    Attributes:
        score: from 0 to 1, how well it matches the question.
        out_of_reach: marks the copy of an indexed file that cannot be opened now, and so may be out of date.
        page, heading: where it stands, if its document has them.
        metadata: its document's.
    """

    document_id: str
    start: int
    end: int
    text: str
    score: float
    out_of_reach: bool = False
    page: int | None = None
    heading: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Hit:
    """What a `Retriever` found: characters `start` to `end` of a document, or all of it, with a score from 0 to 1."""

    document_id: str
    score: float
    start: int = 0
    end: int | None = None


class Retriever(Protocol):
    """Takes the place of the store's own search. The store still filters, checks and reads what is found.

    Example:
        >>> class Titles:
        ...     def search(self, question, limit):
        ...         return [Hit(name, 1.0) for name in ("ferry", "mill") if name in question]
        >>> store = MemoryStore("pic-store", model, retriever=Titles())
    """

    def search(self, question: str, limit: int) -> Iterable[Hit]: ...


@dataclass(frozen=True)
class Match:
    segment: Segment
    source: Source
    evidence: float  # orders the matches of one question
    word_share: float = 1.0


class Searcher:
    def __init__(self, database: Database, index: Index, retriever: Retriever | None, rerank: bool) -> None:
        self.database, self.index, self.retriever, self.rerank = database, index, retriever, rerank
        self._metadata: tuple[int, list[tuple[dict[str, Any], list[int]]]] = -1, []  # a revision, and its documents

    def find(self, question: str, limit: int, where: Filter | None, within: str | None = None) -> list[Match]:
        """The best `limit` segments of the documents that pass `where`, or of the document `within`."""
        embedder = self.index.embedder if self.retriever is None and self.index.reads(question) else "none"
        if embedder != "none":
            self.index.fill(wait=0)
        meaning = None if embedder == "none" else self.index.embed(question)
        with self.database.reading() as connection:
            snapshot = self.index.snapshot(connection, meaning is not None)
            evidence = words = word_shares(connection, snapshot, question)
            allowed = self._allowed(connection, snapshot, where, within)
        if self.retriever is not None:
            scores = self._own_scores(self.retriever, question, limit, snapshot, allowed)
            hit = [row for row in np.lexsort((-words, -scores)).tolist() if scores[row] >= 0]
            found = [(snapshot.ids[row], scores[row], scores[row], 1.0) for row in hit]
            return list(islice(self._current(iter(found), limit), limit))
        if meaning is None or snapshot.vectors is None:
            allowed &= words > 0
        else:
            evidence = snapshot.vectors @ meaning + _word_evidence(words)
        rows = _best_first(np.flatnonzero(allowed), evidence)
        scored = ((snapshot.ids[r], evidence[r], _score(evidence[r], embedder), words[r]) for r in rows)
        is_ranked = self.rerank and embedder == "english"
        wanted = max(limit, RANKED * is_ranked)
        matches = list(islice(self._current(scored, wanted), wanted))
        return (self._rank(question, matches) if is_ranked and matches else matches)[:limit]

    def _allowed(
        self, connection: sqlite3.Connection, snapshot: Snapshot, where: Filter | None, name: str | None
    ) -> np.ndarray:
        allowed, (revision, groups) = np.ones(len(snapshot.ids), bool), self._metadata
        if where and revision != snapshot.revision:
            rows = connection.execute("SELECT json, json_group_array(document) FROM metadata GROUP BY json")
            groups = [(json.loads(metadata), json.loads(ids)) for metadata, ids in rows]
            self._metadata = snapshot.revision, groups
        if where:
            allowed &= np.isin(snapshot.documents, [id for own, ids in groups if _passes(own, where) for id in ids])
        if name is not None:
            named = connection.execute("SELECT id FROM documents WHERE name = ?", [name]).fetchall()
            allowed &= np.isin(snapshot.documents, named)
        return allowed

    def _own_scores(
        self, retriever: Retriever, question: str, limit: int, snapshot: Snapshot, allowed: np.ndarray
    ) -> np.ndarray:
        """Each segment's best hit, or -1. More hits are asked for while the filter leaves too few."""
        query = """SELECT s.id FROM documents d JOIN segments s ON document = d.id
            WHERE name = ? AND end > ? AND start < ?"""
        asked = limit
        while True:
            hits, scores = list(retriever.search(question, asked)), np.full(len(snapshot.ids), -1.0)
            with self.database.reading() as connection:
                for hit in hits:
                    span = hit.start, math.inf if hit.end is None else hit.end
                    inside = np.isin(snapshot.ids, connection.execute(query, [hit.document_id, *span]).fetchall())
                    scores[inside & allowed] = np.maximum(scores[inside & allowed], max(hit.score, 0))
            if len(hits) < asked or (scores >= 0).sum() >= min(limit, allowed.sum()) or asked >= len(snapshot.ids):
                return scores
            asked *= 4

    def _rank(self, question: str, matches: list[Match]) -> list[Match]:
        best = matches[0].evidence
        close = [match for match in matches[:RANKED] if match.evidence >= best - CLOSE]
        if best < HOPELESS or (best >= SURE and all(match.evidence < best - LEAD for match in matches[1:])):
            return matches
        logits = load_ranker(self.index.device)(question, [match.segment.searched for match in close])
        cosines = np.array([match.evidence - _word_evidence(match.word_share) for match in close])
        read = (cosines + RANKER_WEIGHT * (logits - EVEN_LOGIT)).tolist()
        unread = [min(match.evidence, *read) - LEAD for match in matches[len(close) :]]  # these stay behind
        ranked = [
            replace(match, evidence=evidence, source=replace(match.source, score=_score(evidence, "english")))
            for match, evidence in zip(matches, read + unread, strict=True)
        ]
        return sorted(ranked, key=lambda match: -match.evidence)

    def _current(self, found: Iterator[tuple[Any, Any, Any, Any]], batch: int) -> Iterator[Match]:
        """Ids, with their evidence, score and word share, less what their files no longer say."""
        outdated: set[str] = set()
        while scored := {int(id): rest for id, *rest in islice(found, batch)}:
            with self.database.reading() as connection:
                segments = read_segments(connection, list(scored))
            for segment in segments:
                evidence, score, word_share = scored[segment.id]
                if source := _source(segment, float(score)):
                    yield Match(segment, source, float(evidence), float(word_share))
                elif (name := segment.document_id) not in outdated:
                    outdated.add(name)
                    logger.warning(
                        "%r has changed since it was indexed, so its old text was not read. Index it again.", name
                    )

    def with_neighbours(self, question: str, matches: list[Match]) -> list[Match]:
        """Adds what lies between two matches, and what the best one runs on into, with that match's score."""
        found = {match.segment.id: match for match in matches}
        with self.database.reading() as connection:
            sides = [adjacent_segments(connection, match.segment) for match in matches]
        befores = {before.id for before, _ in sides if before}
        for match, (before, after) in zip(matches, sides, strict=True):
            wanted = [after] if after and after.id in befores else []
            wanted += _straddled(question, before, match.segment, after) if match is matches[0] else []
            for segment in wanted:
                if segment.id not in found and (source := _source(segment, match.source.score)):
                    found[segment.id] = Match(segment, source, match.evidence)
        return list(found.values())


def words_decide(best: Sequence[Source]) -> bool:
    """Whether the first two sources of a search by words alone leave no need to embed anything."""
    first, second = ([source.score for source in best] + [0, 0])[:2]
    leads = first * (1 - second) >= math.exp(WORD_LEAD / SPREAD) * second * (1 - first)
    return leads and first >= _score(SURE_WORDS, "none")


def _word_evidence(shares: Any) -> Any:
    return WORD_WEIGHT * np.maximum(shares - CHANCE_SHARE, 0)


def _score(evidence: float, embedder: str) -> float:
    return 1 / (1 + math.exp((ENOUGH[embedder] - evidence) / SPREAD))


def _best_first(rows: np.ndarray, evidence: np.ndarray, few: int = 256) -> Iterator[int]:
    """`rows` by falling evidence. All but the first `few` are sorted only if they are reached."""
    own = evidence[rows]
    is_early = own >= (np.partition(own, -few)[-few] if len(rows) > few else -math.inf)
    for part in (is_early, ~is_early):
        yield from rows[part][np.argsort(-own[part], kind="stable")].tolist()


def _passes(metadata: dict[str, Any], where: Filter) -> bool:
    """Every key must match. A list, on either side, stands for any of its items; a function is a test of the value."""

    def items(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]

    def matches(value: Any, wanted: Any) -> bool:
        return wanted(value) if callable(wanted) else any(item in items(wanted) for item in items(value))

    return all(key in metadata and matches(metadata[key], wanted) for key, wanted in where.items())


def _source(segment: Segment, score: float) -> Source | None:
    """None if the segment's file no longer holds it."""
    name, out_of_reach = segment.document_id, False
    try:
        if origin := parse_origin(name, segment.stamp):
            parts = segment.text, segment.header, segment.heading
            if not all(still_holds(Path(name), origin, part) for part in parts if part):
                return None
    except OSError:
        out_of_reach = True
    place = segment.page, segment.heading or None
    return Source(name, segment.start, segment.end, segment.text, score, out_of_reach, *place, segment.metadata)


def _straddled(question: str, before: Segment | None, segment: Segment, after: Segment | None) -> list[Segment]:
    """The neighbours that go on from the sentence or line which matches best, where that stands at an edge."""
    asked = count_terms(question).keys()
    pieces = [piece for piece in re.split(rf"{SENTENCE_END}(?:\s|(?<![.!?]))|\n", segment.text) if piece.strip()]
    shared = [len(asked & count_terms(piece).keys()) for piece in pieces]
    if not any(shared):
        return []
    is_cut = before and before.heading == segment.heading and not re.search(rf"({SENTENCE_END}|\n)\s*$", before.text)
    runs_on = after and after.heading == segment.heading and not re.search(rf"{SENTENCE_END}\s*\n\s*\n$", segment.text)
    sides = (before, is_cut and shared[0] == max(shared)), (after, runs_on and shared[-1] == max(shared))
    return [side for side, is_wanted in sides if side and is_wanted and not side.header]
