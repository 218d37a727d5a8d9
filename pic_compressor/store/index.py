"""Scores every segment against a question: by its words, and by its meaning."""

import math
import sqlite3
import threading
from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import tqdm

from .database import WAIT_SECONDS, Database, read_settings
from .documents import read_segments
from .encoders import WIDTH, is_latin, load_embedder
from .terms import count_terms
from .vectors import NUMBER, read_vectors, write_vectors

SATURATION, LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b
MIN_SEGMENTS = 100  # a word that a few segments hold is rare, however small the store
BATCH_SEGMENTS = 64


@dataclass(frozen=True)
class Snapshot:
    """The segments of one revision of the store, in the order of their ids."""

    revision: int
    ids: np.ndarray
    documents: np.ndarray
    lengths: np.ndarray  # in terms
    vectors: np.ndarray | None  # (segments, width); None if meanings were not asked for
    unembedded: np.ndarray  # the rows whose vectors are still to be made


class Index:
    """Keeps a `Snapshot` in memory, and takes a new one when any process has changed the store."""

    def __init__(self, database: Database, embedder: str, device: torch.device) -> None:
        self.database, self.embedder, self.device = database, embedder, device
        self._snapshot: Snapshot | None = None
        self._lock = threading.Lock()
        self._unsaved: dict[int, np.ndarray] = {}  # made while another process was writing

    def load(self) -> None:
        if self.embedder != "none":
            load_embedder(self.embedder, self.device)

    def reads(self, question: str) -> bool:
        """Whether the embedder can tell what `question` means."""
        return self.embedder == "multilingual" or (self.embedder == "english" and is_latin(question))

    def fill(
        self,
        process: int = 0,
        processes: int = 1,
        name: str | None = None,
        wait: float = WAIT_SECONDS,
        limit: int | None = None,
    ) -> int:
        """Embed the segments that lack a vector: this process's share, or those of the document `name`.

        It returns how many of them `limit` has left.
        """
        if self.embedder == "none":
            return 0
        query = "SELECT id FROM segments WHERE NOT embedded AND id % ? = ?"
        query += " AND document = (SELECT id FROM documents WHERE name = ?)" * (name is not None)
        with self.database.reading() as connection:
            found = connection.execute(query, [processes, process, name][: query.count("?")])
            missing = [id for (id,) in found if wait or id not in self._unsaved]
        ids = missing[:limit]
        with tqdm(total=len(ids), desc="Embedding", unit="segment", delay=3, leave=False, disable=None) as progress:
            for at in range(0, len(ids), BATCH_SEGMENTS):
                with self.database.reading() as connection:
                    segments = read_segments(connection, ids[at : at + BATCH_SEGMENTS])
                if segments:
                    texts = list(dict.fromkeys(segment.embedded for segment in segments))
                    vectors = dict(zip(texts, load_embedder(self.embedder, self.device)(texts), strict=True))
                    self._keep({segment.id: vectors[segment.embedded].astype(NUMBER) for segment in segments}, wait)
                progress.update(len(segments))
        return len(missing) - len(ids)

    def _keep(self, vectors: dict[int, np.ndarray], wait: float) -> None:
        try:
            with self.database.writing(wait) as connection:
                self._check(connection)
                write_vectors(connection, vectors)
                connection.execute("UPDATE revision SET number = number + 1")
        except OSError:
            if wait:
                raise
            with self._lock:  # a busy or full store must not hold up a question
                self._unsaved, self._snapshot = self._unsaved | vectors, None

    def _check(self, connection: sqlite3.Connection) -> None:
        if read_settings(connection)["embedder"] != self.embedder:
            raise ValueError(f"{self.database.file.parent} has been given another embedder. Open it again.")

    def snapshot(self, connection: sqlite3.Connection, with_vectors: bool) -> Snapshot:
        (revision,) = connection.execute("SELECT number FROM revision").fetchone()
        with self._lock:
            old = self._snapshot
            if old and old.revision == revision and (old.vectors is not None or not with_vectors):
                return old
            self._snapshot = old = None  # so that two are not held at once
            self._check(connection)
            ids, documents, lengths = _columns(connection, "id, document, terms", "segments")
            vectors = self._vectors(connection, ids) if with_vectors else None
            unembedded = ids[:0] if vectors is None else np.flatnonzero(~vectors.any(axis=1))
            self._snapshot = Snapshot(revision, ids, documents, lengths, vectors, unembedded)
            return self._snapshot

    def _vectors(self, connection: sqlite3.Connection, ids: np.ndarray) -> np.ndarray:
        """A segment that is still to be embedded has zeros."""
        vectors = np.zeros((len(ids), WIDTH), np.float32)
        for id, vector in self._unsaved.items():
            vectors[ids == id] = vector
        for own, block in read_vectors(connection):
            vectors[np.searchsorted(ids, own)] = block
        return vectors

    def embed(self, question: str) -> np.ndarray:
        return load_embedder(self.embedder, self.device)([question])[0]


def word_shares(connection: sqlite3.Connection, snapshot: Snapshot, question: str) -> np.ndarray:
    """Each segment's BM25 score, over that of a segment of the mean length with each of the question's terms once."""
    scores, whole, total = np.zeros(len(snapshot.ids)), 0.0, max(len(snapshot.ids), MIN_SEGMENTS)
    mean, words = snapshot.lengths.sum() / max(len(snapshot.ids), 1), count_terms(question, pairs=False)
    for term in count_terms(question):
        ids, counts = _columns(connection, "segment, count", "postings WHERE term = ?", term)
        rarity = math.log(1 + (total - len(ids) + 0.5) / (len(ids) + 0.5))
        if len(ids) or term in words:  # a pair that no text holds most likely spans two words
            whole += rarity
        if len(ids):
            rows = np.searchsorted(snapshot.ids, ids)
            length = 1 - LENGTH_WEIGHT + LENGTH_WEIGHT * snapshot.lengths[rows] / mean
            scores[rows] += rarity * counts * (SATURATION + 1) / (counts + SATURATION * length)
    return scores / (whole or 1)


def _columns(connection: sqlite3.Connection, names: str, rows: str, *values: int) -> list[np.ndarray]:
    """Columns of integers, sorted by the first. As text they leave SQLite several times faster than row by row."""
    joined = ", ".join(f"group_concat({name})" for name in names.split(", "))
    texts = connection.execute(f"SELECT {joined} FROM {rows}", values).fetchone()
    columns = [np.fromstring(text or "", np.int64, sep=",") for text in texts]
    order = np.argsort(columns[0], kind="stable")
    return [column[order] for column in columns]
