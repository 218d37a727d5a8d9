"""Documents as rows: cutting them into segments, and keeping what an edit leaves alone."""

import json
import re
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ..formats.document import Document
from .outline import Outline
from .terms import count_terms
from .vectors import write_vectors

Cutter = Callable[[str], list[tuple[int, int, int]]]  # a text -> each segment's start, end and slots

PHRASE = re.compile(r"(?:\b[^\W\d]+,? ){5}[^\W\d]|[^\W\d]{20}")  # six words in a row, or a script without spaces


@dataclass(frozen=True)
class Segment:
    id: int
    document_id: str
    start: int
    end: int
    slots: int
    page: int | None  # or slide
    text: str
    heading: str
    header: str  # of the table in whose rows it starts
    stamp: str | None
    metadata: dict[str, Any]
    document: Document = field(repr=False, compare=False)

    @property
    def title(self) -> str:
        """A file's name often gives the subject that its rows or lines leave out."""
        file = PurePath(self.document_id)
        return file.stem.replace("_", " ") if file.suffix or file.is_absolute() else ""

    @property
    def searched(self) -> str:
        """The text by which it is found."""
        leads = self.title, self.heading, self.header
        return "\n".join([*(lead for lead in leads if lead not in self.text), self.text])

    @property
    def embedded(self) -> str:
        """Rows of numbers and names mean what their header does, so a table of any length is embedded once."""
        is_bare = self.header and not PHRASE.search(self.text)
        return "\n".join(filter(None, (self.title, self.heading, self.header))) if is_bare else self.searched


def read_stored(connection: sqlite3.Connection, name: str) -> Document:
    """One that is not stored has no text."""
    query = "SELECT text, pages, unit FROM documents JOIN texts ON document = id WHERE name = ?"
    text, pages, unit = connection.execute(query, [name]).fetchone() or ("", "[]", None)
    return Document(text, pages=json.loads(pages), unit=unit)


def read_metadata(connection: sqlite3.Connection, name: str) -> dict[str, Any]:
    query = "SELECT json FROM documents JOIN metadata ON document = id WHERE name = ?"
    row = connection.execute(query, [name]).fetchone()
    return json.loads(row[0]) if row else {}


def read_segments(connection: sqlite3.Connection, ids: list[int]) -> list[Segment]:
    """Those of `ids` that still exist, in that order."""
    query = """SELECT s.id, name, start, end, slots, page, stamp, heading_start, heading_end, header_start, header_end
        FROM json_each(?) wanted JOIN segments s ON s.id = wanted.value JOIN documents d ON d.id = document
        ORDER BY wanted.key"""
    rows = connection.execute(query, [json.dumps(ids)]).fetchall()
    names = {row[1] for row in rows}
    documents = {name: (read_stored(connection, name), read_metadata(connection, name)) for name in names}
    segments = []
    for id, name, start, end, slots, page, stamp, *spans in rows:
        document, metadata = documents[name]
        text = document.text
        heading, header = text[spans[0] : spans[1]].strip(), text[spans[2] : spans[3]]
        texts = text[start:end], heading, header
        segments.append(Segment(id, name, start, end, slots, page, *texts, stamp, metadata, document))
    return segments


def adjacent_segments(connection: sqlite3.Connection, segment: Segment) -> tuple[Segment | None, Segment | None]:
    """The one before it and the one after."""
    query = """SELECT other.id FROM segments own JOIN segments other USING (document)
        WHERE own.id = ? AND (other.end = own.start OR other.start = own.end)"""
    found = read_segments(connection, [id for (id,) in connection.execute(query, [segment.id])])
    sides = {other.start < segment.start: other for other in found}
    return sides.get(True), sides.get(False)


def segments_of(connection: sqlite3.Connection, name: str) -> list[Segment]:
    query = "SELECT s.id FROM documents d JOIN segments s ON document = d.id WHERE name = ? ORDER BY start"
    return read_segments(connection, [id for (id,) in connection.execute(query, [name])])


def recut(old: list[Segment], outline: Outline, cut: Cutter) -> list[tuple[int, int, int]]:
    """Segments for an edited text. The unchanged ones at its start and end keep their edges, and so their memories."""
    text = outline.text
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
    sections = outline.sections(start, end) if start < end else []
    middle = [(at + first, at + last, slots) for at, to in sections for first, last, slots in cut(text[at:to])]
    return [*head, *middle, *reversed(tail)]


def write_document(connection: sqlite3.Connection, name: str, source: Document, stamp: str | None, cut: Cutter) -> None:
    """Add or replace a document. A segment whose text it had before keeps its row."""
    old, text = segments_of(connection, name), source.text
    query = """INSERT INTO documents (name, stamp, pages, unit) VALUES (?, ?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET stamp = excluded.stamp, pages = excluded.pages, unit = excluded.unit"""
    connection.execute(query, [name, stamp, json.dumps(source.pages), source.unit])
    (document,) = connection.execute("SELECT id FROM documents WHERE name = ?", [name]).fetchone()
    connection.execute("INSERT OR REPLACE INTO texts (document, text) VALUES (?, ?)", [document, text])
    unused: dict[str, list[int]] = {}
    for segment in reversed(old):
        unused.setdefault(segment.text, []).append(segment.id)
    outline = Outline(name, source)
    for start, end, slots in recut(old, outline, cut):
        if same := unused.get(text[start:end]):
            id: Any = same.pop()
        else:
            query = "INSERT INTO segments (document, start, end, slots, terms) VALUES (?, ?, ?, ?, 0)"
            id = connection.execute(query, [document, start, end, slots]).lastrowid
        place_segment(connection, id, start, end, outline)
    delete_segments(connection, [id for ids in unused.values() for id in ids])
    searched = {segment.id: segment.searched for segment in old}  # a new heading or header changes this alone
    changed = [segment for segment in segments_of(connection, name) if searched.get(segment.id) != segment.searched]
    write_vectors(connection, {segment.id: None for segment in changed if segment.id in searched})
    for segment in changed:
        index_terms(connection, segment)


def write_metadata(connection: sqlite3.Connection, name: str, encoded: str) -> None:
    (document,) = connection.execute("SELECT id FROM documents WHERE name = ?", [name]).fetchone()
    connection.execute("DELETE FROM metadata WHERE document = ?", [document])
    if encoded != "{}":
        connection.execute("INSERT INTO metadata (document, json) VALUES (?, ?)", [document, encoded])


def place_segment(connection: sqlite3.Connection, id: int, start: int, end: int, outline: Outline) -> None:
    page, heading, header = outline.place(start, end)
    query = """UPDATE segments SET (start, end, page, heading_start, heading_end, header_start, header_end)
        = (?, ?, ?, ?, ?, ?, ?) WHERE id = ?"""
    connection.execute(query, [start, end, page, *heading, *header, id])


def index_terms(connection: sqlite3.Connection, segment: Segment) -> None:
    terms = count_terms(segment.searched)
    connection.execute("DELETE FROM postings WHERE segment = ?", [segment.id])
    connection.executemany("INSERT INTO postings VALUES (?, ?, ?)", [(t, segment.id, n) for t, n in terms.items()])
    connection.execute("UPDATE segments SET terms = ? WHERE id = ?", [terms.total(), segment.id])


def delete_segments(connection: sqlite3.Connection, ids: list[int]) -> None:
    """With their vectors. It starts a new revision of the store."""
    write_vectors(connection, dict.fromkeys(ids))
    connection.executemany("DELETE FROM segments WHERE id = ?", [(id,) for id in ids])
    connection.execute("UPDATE revision SET number = number + 1")


def delete_document(connection: sqlite3.Connection, name: str) -> bool:
    """Whether there was one."""
    query = "SELECT s.id FROM documents d JOIN segments s ON document = d.id WHERE name = ?"
    delete_segments(connection, [id for (id,) in connection.execute(query, [name])])
    return bool(connection.execute("DELETE FROM documents WHERE name = ?", [name]).rowcount)
