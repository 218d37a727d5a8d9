"""Keeps a search from using the copy of a file that has changed: the file is read again, or left out and named."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ..files import Document
from .database import Database
from .origins import READER_VERSION, Origin, has_changed, parse_origin, read_again

State = Literal["current", "outdated", "out of reach"]

WAIT_SECONDS = 1  # for another writer
RETRY_SECONDS = 10  # before a file that could not be read again is tried, and named, once more
LEFT_OUT = "%r has changed since it was indexed, and could not be read again, so it was left out. Index it again."

logger = logging.getLogger(__name__)


class Reread(Exception):
    """A file was read again, so the search that met its old copy must start over."""


class Freshness:
    """`replace` stores a document under its id, with a stamp."""

    def __init__(self, database: Database, replace: Callable[[str, Document, str], None]) -> None:
        self.database, self.replace = database, replace
        self._tried: dict[tuple[str, str | None], float] = {}  # when each copy last failed to be replaced

    def check(self, name: str, stamp: str | None) -> State:
        """What a stored document is to its file. Raises `Reread` if it has just been replaced."""
        if (origin := parse_origin(name, stamp)) is None:
            return "current"
        try:
            is_edited = has_changed(Path(name), origin)
        except OSError:
            return "out of reach"
        is_due = time.monotonic() - self._tried.get((name, stamp), -RETRY_SECONDS) >= RETRY_SECONDS
        if is_due and (is_edited or origin.reader < READER_VERSION):
            if self._read_again(name, origin):
                raise Reread(name)
            self._tried[name, stamp] = time.monotonic()
            if is_edited:
                logger.warning(LEFT_OUT, name)
        return "outdated" if is_edited else "current"

    def _read_again(self, name: str, origin: Origin) -> bool:
        """A file that is still being written is left for later."""
        try:
            if (found := read_again(Path(name), origin)) is None or has_changed(Path(name), found[1]):
                return False
            with self.database.writing(WAIT_SECONDS):  # a busy store must not hold up a question
                pass
            document, current = found
            self.replace(name, document, current.stamp)
        except (OSError, ValueError):
            return False
        for note in document.notes:
            logger.warning("%r: %s.", name, note)
        return True
