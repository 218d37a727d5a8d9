"""Finds the segments that answer a question, and says how sure that is."""

import json
import math
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ..model.inputs.layout import Layout
from .documents import Segment, adjacent_segments, read_segments
from .encoders import load_ranker
from .freshness import Freshness, Reread
from .index import Index, Snapshot, word_shares
from .sources import Retriever, Source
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
# A weaker hit is read only if its evidence is this share of the best one's: to a small decoder, more is a distraction.
RIVAL_SHARE = 0.9
SENTENCE_END = r"[.!?。！？][\"'”’)\]」』）]*"


@dataclass(frozen=True)
class Match:
    segment: Segment
    source: Source
    evidence: float  # orders the matches of one question
    word_share: float = 1.0


class Searcher:
    """`embeds` lets a search make the vectors that are missing."""

    def __init__(
        self, index: Index, freshness: Freshness, retriever: Retriever | None, *, rerank: bool, embeds: bool
    ) -> None:
        self.database, self.index, self.freshness = index.database, index, freshness
        self.retriever, self.rerank, self.embeds = retriever, rerank, embeds
        self._metadata: tuple[int, list[tuple[dict[str, Any], list[int]]]] = -1, []  # a revision, and its documents

    def find(
        self, question: str, limit: int, where: Filter | None, within: str | None = None, apart: bool = False
    ) -> list[Match]:
        """The best `limit` segments of the documents that pass `where`, or of the document `within`.

        `apart`, each is the best of another document, and the ranker is not asked.
        """
        Layout.check_text(question)
        if not question.strip() or limit < 1:
            raise ValueError("The question is empty." if limit >= 1 else f"At least 1 hit is needed, not {limit}.")
        if not isinstance(where, Mapping | None):
            raise TypeError(f"where maps keys of the metadata to values, and cannot be a {type(where).__name__}.")
        while True:
            with suppress(Reread):
                return self._find(question, limit, where, within, apart)

    def _find(self, question: str, limit: int, where: Filter | None, within: str | None, apart: bool) -> list[Match]:
        embedder = self.index.embedder if self.retriever is None and self.index.reads(question) else "none"
        if embedder != "none" and self.embeds:
            self.index.fill(wait=0)
        meaning = None if embedder == "none" else self.index.embed(question)
        with self.database.reading() as connection:
            snapshot = self.index.snapshot(connection, meaning is not None)
            evidence = words = word_shares(connection, snapshot, question)
            allowed = self._allowed(connection, snapshot, where, within)
        if self.retriever is not None:
            scores = self._retriever_scores(self.retriever, question, limit, snapshot, allowed)
            hit = [row for row in np.lexsort((-words, -scores)).tolist() if scores[row] >= 0]
            found = [(snapshot.ids[row], scores[row], scores[row], 1.0) for row in hit]
            return list(islice(self._current(iter(found), limit), limit))
        if meaning is None or snapshot.vectors is None:
            allowed &= words > 0
        else:
            evidence = snapshot.vectors @ meaning + _word_evidence(words)
            evidence[snapshot.unembedded] = words[snapshot.unembedded] - ENOUGH["none"] + ENOUGH[embedder]
        rows = _best_first(np.flatnonzero(allowed), evidence)
        rows = _first_of_each(rows, snapshot.documents) if apart else rows
        scored = ((snapshot.ids[r], evidence[r], _score(evidence[r], embedder), words[r]) for r in rows)
        is_ranked = self.rerank and embedder == "english" and not apart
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
            passing = [id for metadata, ids in groups if _passes(metadata, where) for id in ids]
            allowed &= np.isin(snapshot.documents, passing)
        if name is not None:
            named = connection.execute("SELECT id FROM documents WHERE name = ?", [name]).fetchall()
            allowed &= np.isin(snapshot.documents, named)
        return allowed

    def _retriever_scores(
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
        """Ids, with their evidence, score and word share, less those that their files have outdated."""
        while scored := {int(id): rest for id, *rest in islice(found, batch)}:
            with self.database.reading() as connection:
                segments = read_segments(connection, list(scored))
            for segment in segments:
                evidence, score, word_share = scored[segment.id]
                if (state := self.freshness.check(segment.document_id, segment.stamp)) != "outdated":
                    source = source_of(segment, float(score), out_of_reach=state == "out of reach")
                    yield Match(segment, source, float(evidence), float(word_share))

    def with_neighbours(self, question: str, matches: list[Match]) -> list[Match]:
        """The best match and its close rivals, what lies between two of them, and what the best one runs on into."""
        matches = [matches[0], *(match for match in matches[1:] if match.evidence >= RIVAL_SHARE * matches[0].evidence)]
        found = {match.segment.id: match for match in matches}
        with self.database.reading() as connection:
            sides = [adjacent_segments(connection, match.segment) for match in matches]
        befores = {before.id for before, _ in sides if before}
        for match, (before, after) in zip(matches, sides, strict=True):
            wanted = [after] if after and after.id in befores else []
            wanted += _straddled(question, before, match.segment, after) if match is matches[0] else []
            for segment in wanted:
                source = source_of(segment, match.source.score, match.source.out_of_reach)
                found.setdefault(segment.id, Match(segment, source, match.evidence))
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
    values = evidence[rows]
    is_early = values >= (np.partition(values, -few)[-few] if len(rows) > few else -math.inf)
    for part in (is_early, ~is_early):
        yield from rows[part][np.argsort(-values[part], kind="stable")].tolist()


def _first_of_each(rows: Iterator[int], documents: np.ndarray) -> Iterator[int]:
    seen = set()
    for row in rows:
        if documents[row] not in seen:
            seen.add(documents[row])
            yield row


def _passes(metadata: dict[str, Any], where: Filter) -> bool:
    """Every key must match. A list, on either side, stands for any of its items; a function is a test of the value."""

    def items(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]

    def matches(value: Any, wanted: Any) -> bool:
        return wanted(value) if callable(wanted) else any(item in items(wanted) for item in items(value))

    return all(key in metadata and matches(metadata[key], wanted) for key, wanted in where.items())


def source_of(segment: Segment, score: float, out_of_reach: bool) -> Source:
    page, slide = (None, segment.page) if segment.document.unit == "slide" else (segment.page, None)
    passage = segment.document_id, segment.start, segment.end, segment.text
    return Source(*passage, score, out_of_reach, page, segment.heading or None, segment.metadata, slide)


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
