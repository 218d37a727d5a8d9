"""The store's SQLite file: its tables, and transactions that survive a kill and let readers through."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

STORE_VERSION = 1
FILE_NAME = "store.sqlite"
PAGE_BYTES = 4096
WAIT_SECONDS = 600
# SQLite zeroes a freed page, but can leave copies behind when it rearranges the rows within one. A page of padding
# puts each text on pages of its own.
SCHEMA = f"""
CREATE TABLE settings (json TEXT NOT NULL);
CREATE TABLE documents (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE NOT NULL, stamp TEXT,
    segments INTEGER NOT NULL DEFAULT 0, terms INTEGER NOT NULL DEFAULT 0);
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


class Database:
    """Every transaction has a connection of its own, so threads and processes share a store freely."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        """Opens the store in `folder`, or creates it with `settings`."""
        folder.mkdir(parents=True, exist_ok=True)
        self.file = folder / FILE_NAME
        with self._connect(WAIT_SECONDS) as connection:
            if not self._version(connection):
                self._create(connection, settings)

    def _version(self, connection: sqlite3.Connection) -> int:
        version, tables = connection.execute(
            "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        ).fetchone()
        if tables and not version:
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
            for statement in SCHEMA.split(";"):
                connection.execute(statement)
            connection.execute("INSERT INTO settings VALUES (?)", [json.dumps(settings)])
            connection.execute(f"PRAGMA user_version = {STORE_VERSION}")
        connection.commit()

    @contextmanager
    def _connect(self, wait: float) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.file, timeout=wait, isolation_level=None)) as connection:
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
    def writing(self, wait: float = WAIT_SECONDS, erase: bool = False) -> Iterator[sqlite3.Connection]:
        """All of it is stored, or none. `erase` also empties the log, which holds copies of what was deleted."""
        with self._connect(wait) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.commit()
            if erase:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def read_settings(connection: sqlite3.Connection) -> dict[str, Any]:
    return json.loads(connection.execute("SELECT json FROM settings").fetchone()[0])


def write_settings(connection: sqlite3.Connection, settings: dict[str, Any]) -> None:
    connection.execute("UPDATE settings SET json = ?", [json.dumps(settings)])


def used_bytes(connection: sqlite3.Connection) -> int:
    query = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
    return connection.execute(query).fetchone()[0] * PAGE_BYTES
