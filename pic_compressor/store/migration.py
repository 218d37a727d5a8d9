"""Brings a store of an earlier format up to date. Its texts and memories stay, but for keys and credentials."""

import logging
import sqlite3
from pathlib import PurePath

from tqdm.auto import tqdm

from _brillm_pic.walking import is_secret

from .database import ADDED_IN_2, ADDED_IN_3, STORE_VERSION, Database, read_settings, write_settings
from .documents import delete_document, index_terms, place_segment, read_stored, segments_of
from .origins import parse_origin
from .outline import Outline
from .vectors import write_vectors

logger = logging.getLogger(__name__)


def migrate(database: Database, embedder: str) -> None:
    """In one transaction, so that a kill leaves the old format. Missing vectors are made afterwards."""
    with database.reading() as connection:
        if _version(connection) == STORE_VERSION:
            return
    with database.writing() as connection:
        if (version := _version(connection)) == STORE_VERSION:  # another process came first
            return
        if version < 2:
            for statement in ADDED_IN_2.split(";"):
                connection.execute(statement)
            write_settings(connection, read_settings(connection) | {"embedder": embedder, "cache": None})
        connection.execute(ADDED_IN_3)
        connection.execute("UPDATE documents SET unit = 'page' WHERE pages != '[]'")
        secrets = _drop_secrets(connection)
        _index_again(connection)
        connection.execute(f"PRAGMA user_version = {STORE_VERSION}")
    for name in secrets:
        logger.warning("%r holds a key or credentials, so it was removed from the store.", name)
    if secrets:
        database.erase()


def _version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


def _drop_secrets(connection: sqlite3.Connection) -> list[str]:
    """The first reader of folders took every file that was not hidden."""
    secrets = []
    for name, stamp in connection.execute("SELECT name, stamp FROM documents").fetchall():
        origin = parse_origin(name, stamp)
        was_walked = origin and origin.reader == 1 and not origin.named
        if was_walked and is_secret(PurePath(name).name, read_stored(connection, name).text.encode()):
            delete_document(connection, name)
            secrets.append(name)
    return secrets


def _index_again(connection: sqlite3.Connection) -> None:
    """Each format has its own terms, headings and headers."""
    connection.execute("DELETE FROM postings")
    connection.execute("UPDATE revision SET number = number + 1")
    names = [name for (name,) in connection.execute("SELECT name FROM documents")]
    for name in tqdm(names, desc="Upgrading the store", unit="document", delay=3, leave=False, disable=None):
        outline, before = Outline(name, read_stored(connection, name)), segments_of(connection, name)
        for segment in before:
            place_segment(connection, segment.id, segment.start, segment.end, outline)
        after = segments_of(connection, name)
        for segment in after:
            index_terms(connection, segment)
        changed = [new.id for old, new in zip(before, after, strict=True) if old.searched != new.searched]
        write_vectors(connection, dict.fromkeys(changed))
