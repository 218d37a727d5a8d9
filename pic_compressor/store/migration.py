"""Brings a store of format 1 up to date. Its texts, segments and memories stay as they are."""

import sqlite3

from tqdm.auto import tqdm

from .database import ADDED_IN_2, STORE_VERSION, Database, read_settings, write_settings
from .documents import index_terms, place_segment, read_text, segments_of
from .outline import Outline


def migrate(database: Database, embedder: str) -> None:
    """In one transaction, so that a kill leaves format 1. Vectors are made afterwards, like any that are missing."""
    with database.reading() as connection:
        if _version(connection) == STORE_VERSION:
            return
    with database.writing() as connection:
        if _version(connection) == STORE_VERSION:  # another process came first
            return
        for statement in ADDED_IN_2.split(";"):
            connection.execute(statement)
        connection.execute("DELETE FROM postings")  # format 1 split words at their marks
        names = [name for (name,) in connection.execute("SELECT name FROM documents")]
        for name in tqdm(names, desc="Upgrading the store", unit="document", delay=3, leave=False, disable=None):
            outline = Outline(name, read_text(connection, name) or "")
            for segment in segments_of(connection, name):
                place_segment(connection, segment.id, segment.start, segment.end, outline)
            for segment in segments_of(connection, name):
                index_terms(connection, segment)
        write_settings(connection, read_settings(connection) | {"embedder": embedder, "cache": None})
        connection.execute(f"PRAGMA user_version = {STORE_VERSION}")


def _version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]
