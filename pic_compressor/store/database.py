"""The store's SQLite file: its tables, and transactions that survive a kill and let readers through."""

import json
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

STORE_VERSION = 3
FILE_NAME = "store.sqlite"
PAGE_BYTES = 4096
WAIT_SECONDS = 600
ERASE_SECONDS = 10  # for readers to finish
# SQLite zeroes a freed page, but can leave copies behind when it rearranges the rows within one. A page of padding
# puts each text, its metadata and each block of vectors on pages of its own.
SCHEMA = f"""
CREATE TABLE settings (json TEXT NOT NULL);
CREATE TABLE documents (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE NOT NULL, stamp TEXT);
CREATE TABLE texts (
    document INTEGER PRIMARY KEY REFERENCES documents ON DELETE CASCADE,
    padding BLOB DEFAULT (zeroblob({PAGE_BYTES})), text TEXT NOT NULL);
CREATE TABLE segments (
    id INTEGER PRIMARY KEY AUTOINCREMENT, document INTEGER NOT NULL REFERENCES documents ON DELETE CASCADE,
    start INTEGER NOT NULL, end INTEGER NOT NULL, slots INTEGER NOT NULL, terms INTEGER NOT NULL);
CREATE INDEX segments_by_document ON segments (document);
CREATE TABLE postings (
    term INTEGER, segment INTEGER REFERENCES segments ON DELETE CASCADE, count INTEGER NOT NULL,
    PRIMARY KEY (term, segment)) WITHOUT ROWID;
CREATE INDEX postings_by_segment ON postings (segment);
CREATE TABLE memories (
    segment INTEGER PRIMARY KEY REFERENCES segments ON DELETE CASCADE, checksum INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE uses (segment INTEGER PRIMARY KEY REFERENCES memories ON DELETE CASCADE, time INTEGER NOT NULL);
CREATE INDEX uses_by_time ON uses (time)
"""
# A heading and a table's header are kept as spans of the text, so that no copy of them outlives it.
ADDED_IN_2 = f"""
ALTER TABLE documents ADD COLUMN pages TEXT NOT NULL DEFAULT '[]';
ALTER TABLE segments ADD COLUMN page INTEGER;
ALTER TABLE segments ADD COLUMN heading_start INTEGER NOT NULL DEFAULT 0;
ALTER TABLE segments ADD COLUMN heading_end INTEGER NOT NULL DEFAULT 0;
ALTER TABLE segments ADD COLUMN header_start INTEGER NOT NULL DEFAULT 0;
ALTER TABLE segments ADD COLUMN header_end INTEGER NOT NULL DEFAULT 0;
ALTER TABLE segments ADD COLUMN embedded INTEGER NOT NULL DEFAULT 0;
CREATE INDEX segments_to_embed ON segments (document) WHERE NOT embedded;
CREATE TABLE metadata (
    document INTEGER PRIMARY KEY REFERENCES documents ON DELETE CASCADE,
    padding BLOB DEFAULT (zeroblob({PAGE_BYTES})), json TEXT NOT NULL);
CREATE TABLE vectors (
    block INTEGER PRIMARY KEY, padding BLOB DEFAULT (zeroblob({PAGE_BYTES})),
    segments BLOB NOT NULL, data BLOB NOT NULL);
CREATE TABLE revision (number INTEGER NOT NULL);
INSERT INTO revision VALUES (0)
"""
ADDED_IN_3 = "ALTER TABLE documents ADD COLUMN unit TEXT"


class Database:
    """Every transaction has a connection of its own, so threads and processes share a store freely."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        """Opens the store in `folder`, or creates it with `settings`, for its owner alone."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.file = folder / FILE_NAME
        with suppress(FileExistsError):
            self.file.touch(mode=0o600, exist_ok=False)  # SQLite gives its log the same mode
        self._prepare(settings)

    def _prepare(self, settings: dict[str, Any]) -> None:
        with self._connect(WAIT_SECONDS) as connection:
            if not self._version(connection):
                self._create(connection, settings)

    def _version(self, connection: sqlite3.Connection) -> int:
        version, tables, has_segments = connection.execute(
            "SELECT user_version, count(name), max(name = 'segments') FROM pragma_user_version LEFT JOIN sqlite_master"
        ).fetchone()
        if tables and not (version and has_segments):
            raise ValueError(f"{self.file} is a database, but not a PIC store.")
        if version > STORE_VERSION:
            raise ValueError(
                f"{self.file} has store format {version}, and this release reads up to {STORE_VERSION}. "
                "Upgrade brillm-pic."
            )
        return version

    def _create(self, connection: sqlite3.Connection, settings: dict[str, Any]) -> None:
        for pragma in (f"page_size = {PAGE_BYTES}", "auto_vacuum = FULL", "journal_mode = WAL"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute("BEGIN IMMEDIATE")
        if not self._version(connection):  # another process may have come first
            for statement in f"{SCHEMA};{ADDED_IN_2};{ADDED_IN_3}".split(";"):
                connection.execute(statement)
            connection.execute("INSERT INTO settings VALUES (?)", [json.dumps(settings)])
            connection.execute(f"PRAGMA user_version = {STORE_VERSION}")
        connection.commit()

    def _open(self, wait: float) -> AbstractContextManager[sqlite3.Connection]:
        return closing(sqlite3.connect(self.file, timeout=wait, isolation_level=None))

    @contextmanager
    def _connect(self, wait: float) -> Iterator[sqlite3.Connection]:
        try:
            with self._open(wait) as connection:
                connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
                yield connection
        except sqlite3.OperationalError as error:
            raise OSError(f"Could not use {self.file}: {error}. What was stored before is unharmed.") from error
        except sqlite3.DatabaseError as error:
            raise ValueError(f"{self.file} is damaged, or is not a PIC store: {error}") from error

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """One consistent view, whatever is being written meanwhile."""
        with self._connect(WAIT_SECONDS) as connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def writing(self, wait: float = WAIT_SECONDS) -> Iterator[sqlite3.Connection]:
        """All of it is stored, or none."""
        with self._connect(wait) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def erase(self) -> None:
        """Move the log into the file and empty it. Until then, both hold copies of what was deleted."""
        waited = 0.0
        while waited < ERASE_SECONDS:
            with self.writing():  # waits for other writers, which is not counted
                pass
            start = time.monotonic()
            with self._connect(ERASE_SECONDS / 10) as connection:
                if not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    return
            time.sleep(ERASE_SECONDS / 200)
            waited += time.monotonic() - start
        raise OSError(
            f"The old text no longer answers, but is still on disk, as another program is reading {self.file}. "
            "It is erased when that program closes the file, or when you repeat this after it has finished reading."
        )

    @property
    def nbytes(self) -> int:
        return sum(file.stat().st_size for file in self.file.parent.glob(f"{FILE_NAME}*"))


class TemporaryDatabase(Database):
    """In SQLite's own temporary file, which has no name on disk, so that not even a kill leaves it behind."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.file, self._lock = Path("temporary store"), threading.Lock()
        self._connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._prepare(settings)

    @contextmanager
    def _open(self, wait: float) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                yield self._connection
            finally:
                self._connection.rollback()

    @property
    def nbytes(self) -> int:
        with self.reading() as connection:
            return used_bytes(connection)


def read_settings(connection: sqlite3.Connection) -> dict[str, Any]:
    return json.loads(connection.execute("SELECT json FROM settings").fetchone()[0])


def write_settings(connection: sqlite3.Connection, settings: dict[str, Any]) -> None:
    connection.execute("UPDATE settings SET json = ?", [json.dumps(settings)])


def used_bytes(connection: sqlite3.Connection) -> int:
    query = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
    return connection.execute(query).fetchone()[0] * PAGE_BYTES
