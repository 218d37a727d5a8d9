"""Documents as rows: cutting them into segments, keeping what an edit leaves alone, and finding them by BM25."""

import json
import math
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass

from .terms import count_terms

Cutter = Callable[[str], list[tuple[int, int, int]]]  # a text -> each segment's start, end and slots
SATURATION, LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b


@dataclass(frozen=True)
class Segment:
    id: int
    document_id: str
    start: int
    end: int
    slots: int
    text: str


def read_text(connection: sqlite3.Connection, name: str) -> str | None:
    row = connection.execute("SELECT text FROM documents JOIN texts ON document = id WHERE name = ?", [name]).fetchone()
    return row and row[0]


def read_segments(connection: sqlite3.Connection, ids: list[int]) -> list[Segment]:
    """Those of `ids` that still exist, in that order."""
    query = """SELECT s.id, name, start, end, slots FROM json_each(?) wanted
        JOIN segments s ON s.id = wanted.value JOIN documents d ON d.id = document ORDER BY wanted.key"""
    rows = connection.execute(query, [json.dumps(ids)]).fetchall()
    texts = {name: read_text(connection, name) or "" for name in {row[1] for row in rows}}
    return [Segment(id, name, start, end, slots, texts[name][start:end]) for id, name, start, end, slots in rows]


def segments_of(connection: sqlite3.Connection, name: str) -> list[Segment]:
    query = "SELECT s.id FROM documents d JOIN segments s ON document = d.id WHERE name = ? ORDER BY start"
    return read_segments(connection, [id for (id,) in connection.execute(query, [name])])


def recut(old: list[Segment], text: str, cut: Cutter) -> list[tuple[int, int, int]]:
    """Segments for an edited text. The unchanged ones at its start and end keep their edges, and so their memories."""
    head, tail, start, end = [], [], 0, len(text)
    # One old segment is always cut again, so that words added at an edge join their sentence.
    for segment in old[:-1]:
        if not text.startswith(segment.text, start):
            break
        head.append((start, start := start + len(segment.text), segment.slots))
    for segment in old[: len(head) : -1]:
        if not text.endswith(segment.text, start, end):
            break
        tail.append((end - len(segment.text), end, segment.slots))
        end -= len(segment.text)
    while start < end and not text[start:end].strip():  # blanks alone make no segment
        if tail:
            end = tail.pop()[1]
        else:
            start = head.pop()[0]
    middle = cut(text[start:end]) if start < end else []
    return [*head, *((start + first, start + last, slots) for first, last, slots in middle), *reversed(tail)]


def write_document(connection: sqlite3.Connection, name: str, text: str, stamp: str | None, cut: Cutter) -> None:
    """Add or replace a document. A segment whose text it had before keeps its row."""
    old = segments_of(connection, name)
    query = "INSERT INTO documents (name, stamp) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET stamp = excluded.stamp"
    connection.execute(query, [name, stamp])
    (document,) = connection.execute("SELECT id FROM documents WHERE name = ?", [name]).fetchone()
    connection.execute("INSERT OR REPLACE INTO texts (document, text) VALUES (?, ?)", [document, text])
    unused: dict[str, list[int]] = {}
    for segment in reversed(old):
        unused.setdefault(segment.text, []).append(segment.id)
    for start, end, slots in recut(old, text, cut):
        if same := unused.get(text[start:end]):
            connection.execute("UPDATE segments SET start = ?, end = ? WHERE id = ?", [start, end, same.pop()])
            continue
        terms = count_terms(text[start:end])
        query = "INSERT INTO segments (document, start, end, slots, terms) VALUES (?, ?, ?, ?, ?)"
        id = connection.execute(query, [document, start, end, slots, terms.total()]).lastrowid
        connection.executemany("INSERT INTO postings VALUES (?, ?, ?)", [(t, id, n) for t, n in terms.items()])
    connection.executemany("DELETE FROM segments WHERE id = ?", [(id,) for ids in unused.values() for id in ids])
    totals = "SELECT count(*), sum(terms) FROM segments WHERE document = :id"
    connection.execute(f"UPDATE documents SET (segments, terms) = ({totals}) WHERE id = :id", {"id": document})


def rank(connection: sqlite3.Connection, question: str, limit: int) -> dict[int, float]:
    """The best segments' ids with their scores. A segment that shares no term with the question is not among them."""
    segments, terms = connection.execute("SELECT total(segments), total(terms) FROM documents").fetchone()
    rarity = {}
    for term in count_terms(question):
        if found := connection.execute("SELECT count(*) FROM postings WHERE term = ?", [term]).fetchone()[0]:
            rarity[term] = math.log(1 + (segments - found + 0.5) / (found + 0.5))
    query = """SELECT segment, sum(asked.value * count * (:k + 1) / (count + :k * (1 - :b + :b * terms / :mean))) score
        FROM json_each(:rarity) asked CROSS JOIN postings ON term = CAST(asked.key AS INTEGER)
        JOIN segments s ON s.id = segment GROUP BY segment ORDER BY score DESC, segment LIMIT :limit"""
    values = {"k": SATURATION, "b": LENGTH_WEIGHT, "mean": terms / max(segments, 1), "limit": limit}
    return dict(connection.execute(query, {**values, "rarity": json.dumps(rarity)}))
