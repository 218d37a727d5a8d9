"""Segments' embeddings, in blocks of neighbouring ids. One gives its text away, so it is erased as the text is."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

BLOCK_SEGMENTS = 64
ID, NUMBER = np.dtype("<i8"), np.dtype("<f2")


def read_vectors(connection: sqlite3.Connection) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Each block's segment ids, and their vectors."""
    return (_unpack(*row) for row in connection.execute("SELECT segments, data FROM vectors"))


def write_vectors(connection: sqlite3.Connection, changes: Mapping[int, np.ndarray | None]) -> None:
    """Keep each segment's vector, or drop it for None. One whose segment has gone meanwhile is not kept."""
    blocks = defaultdict(list)
    for id in changes:
        blocks[id // BLOCK_SEGMENTS].append(id)
    for block, ids in blocks.items():
        row = connection.execute("SELECT segments, data FROM vectors WHERE block = ?", [block]).fetchone()
        ids_before, before = _unpack(*row) if row else (np.zeros(0, ID), ())
        wanted = dict(zip(ids_before.tolist(), before, strict=True)) | {id: changes[id] for id in ids}
        query = "SELECT id FROM segments WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id"
        kept = [id for (id,) in connection.execute(query, [json.dumps(list(wanted))]) if wanted[id] is not None]
        connection.execute("DELETE FROM vectors WHERE block = ?", [block])
        if kept:
            packed = np.array(kept, ID).tobytes(), np.array([wanted[id] for id in kept], NUMBER).tobytes()
            connection.execute("INSERT INTO vectors (block, segments, data) VALUES (?, ?, ?)", [block, *packed])
        marks = [(id in kept, id) for id in ids]
        connection.executemany("UPDATE segments SET embedded = ? WHERE id = ?", marks)


def _unpack(segments: bytes, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    ids = np.frombuffer(segments, ID)
    return ids, np.frombuffer(data, NUMBER).reshape(len(ids), -1)
