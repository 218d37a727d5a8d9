"""The stored memories. Each can be made again from its text, so a missing or damaged one is only slower."""

import sqlite3
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate

from tqdm.auto import tqdm

from _brillm_pic.progress import working

from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .codec import decode, encode
from .database import WAIT_SECONDS, Database, read_settings, used_bytes
from .documents import Segment, read_segments
from .settings import maker_of

BATCH_SEGMENTS = 32  # compressed and stored together, which bounds what a kill can cost and what is held at once


class SegmentMemories:
    def __init__(self, database: Database, model: PicCompressorModel, settings: dict) -> None:
        self.database, self.model, self.settings = database, model, settings

    @cached_property
    def decoder(self) -> tuple[str, str]:
        """The name and fingerprint of the one that reads them. A temporary store takes them at its first memory."""
        settings = self.settings if "fingerprint" in self.settings else maker_of(self.model)
        return settings["decoder"], settings["fingerprint"]

    def missing(self, document_id: str | None = None) -> list[tuple[int, int]]:
        """The id and slots of each segment that has no stored memory."""
        query = """SELECT s.id, slots FROM documents d JOIN segments s ON document = d.id
            WHERE NOT EXISTS (SELECT 1 FROM uses WHERE segment = s.id)"""
        named = [] if document_id is None else [document_id]
        with self.database.reading() as connection:
            return connection.execute(query + " AND name = ?" * len(named) + " ORDER BY s.id", named).fetchall()

    def expected_bytes(self, slots: Sequence[int]) -> int:
        """The disk that memories of these sizes take, from two tiny ones."""
        one, two = (len(encode(self.model.compress("a b c d", slots=n), self.settings["bits"])) for n in (1, 2))
        return sum(one + (count - 1) * (two - one) for count in slots)

    def fill(self, ids: list[int]) -> None:
        with tqdm(total=len(ids), desc="Indexing", unit="segment", delay=3, leave=False, disable=None) as progress:
            for at in range(0, len(ids), BATCH_SEGMENTS):
                with self.database.reading() as connection:
                    segments = read_segments(connection, ids[at : at + BATCH_SEGMENTS])
                self._keep(self._compress(segments), [], WAIT_SECONDS)
                progress.update(len(segments))

    def fetch(self, segments: Sequence[Segment]) -> list[Memory]:
        """Each segment's memory as it is stored, made now if need be. It never waits for a writer."""
        stored: dict[int, bytes] = {}
        with self.database.reading() as connection:
            self._check(connection)
            for segment in segments:
                row = connection.execute("SELECT checksum, data FROM memories WHERE segment = ?", [segment.id])
                stored.update((segment.id, data) for checksum, data in row if zlib.crc32(data) == checksum)
        new = self._compress([segment for segment in segments if segment.id not in stored])
        limits = [self.settings[name] for name in ("budget", "cache") if self.settings[name] is not None]
        budget, totals = min(limits, default=None), accumulate(map(len, new.values()))
        fitting = {id: new[id] for id, total in zip(new, totals, strict=True) if budget is None or total <= budget}
        if fitting or (stored and budget is not None):
            with suppress(OSError):  # a busy or full store costs a later question some time, and this one nothing
                self._keep(fitting, list(stored), wait=0)
        stored.update(new)
        dtype = self.model.reader.cell_dtype if self.model.config.carrier == "kv" else self.model.dtype
        return [decode(stored[s.id], *self.decoder).to(self.model.device, dtype) for s in segments]

    def _compress(self, segments: Sequence[Segment]) -> dict[int, bytes]:
        encoded: dict[int, bytes] = {}
        starts = range(0, len(segments), BATCH_SEGMENTS)
        for at in tqdm(starts, desc="Compressing", delay=3, leave=False, disable=len(starts) < 2 or None):
            batch = segments[at : at + BATCH_SEGMENTS]
            with working("Compressing passages"):
                memories = self.model.compressor.compress([s.text for s in batch], [s.slots for s in batch])
            for segment, memory in zip(batch, memories, strict=True):
                memory.check_decoder(*self.decoder)
                encoded[segment.id] = encode(memory, self.settings["bits"])
        return encoded

    def _keep(self, new: dict[int, bytes], used: list[int], wait: float) -> None:
        with self.database.writing(wait) as connection:
            self._check(connection)
            for id, data in new.items():  # the segment may have been removed since it was read
                query = "INSERT OR REPLACE INTO memories SELECT id, ?, ? FROM segments WHERE id = ?"
                connection.execute(query, [zlib.crc32(data), data, id])
            query = "INSERT OR REPLACE INTO uses SELECT segment, ? FROM memories WHERE segment = ?"
            connection.executemany(query, [(time.time_ns(), id) for id in (*new, *used)])
            evict(connection)

    def _check(self, connection: sqlite3.Connection) -> None:
        if read_settings(connection)["build"] != self.settings["build"]:
            raise ValueError(f"{self.database.file.parent} has been rebuilt since it was opened. Open it again.")


def evict(connection: sqlite3.Connection) -> None:
    """Drop the memories used longest ago, until they are within the cache and the store within its budget."""
    budget, cache = map(read_settings(connection).get, ("budget", "cache"))

    def is_over() -> bool:
        if cache is not None:
            return connection.execute("SELECT total(length(data)) FROM memories").fetchone()[0] > cache
        return budget is not None and used_bytes(connection) > budget

    query = "DELETE FROM memories WHERE segment = (SELECT segment FROM uses ORDER BY time LIMIT 1)"
    while is_over() and connection.execute(query).rowcount:
        pass
