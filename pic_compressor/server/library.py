"""One key's documents, as OpenAI's files, in a `MemoryStore`."""

import hashlib
import json
import re
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from ..files import load_stream
from ..store import MemoryStore
from .attachments import file_name
from .errors import Refusal

UPLOAD = re.compile(r"(file-[0-9a-f]{24})/(.*)", re.DOTALL)  # a document's id in the store. It is never a real path
SLICE_SEGMENTS = 8  # that are embedded at a time
UPLOAD_SECONDS = 2  # that an upload waits for its index, so that a small file is "processed" at once
MAX_DELETED = 100_000  # files whose place in the list is remembered


def name_of(document_id: str) -> dict[str, str]:
    """A document's file id and name. Clients are not told where an indexed file lies."""
    if match := UPLOAD.fullmatch(document_id):
        return {"id": match[1], "filename": match[2]}
    digest = hashlib.sha256(document_id.encode()).hexdigest()
    return {"id": f"file-{digest[:24]}", "filename": Path(document_id).name}


class Indexer:
    """Embeds a store's new segments in a thread of its own. While replies are being written, it rests half the time."""

    def __init__(self, store: MemoryStore, is_busy: Callable[[], bool]) -> None:
        self.store, self.is_busy = store, is_busy
        self.failure: str | None = None
        self._thread: threading.Thread | None = None
        self._has_news, self._stop, self._lock = False, threading.Event(), threading.Lock()

    def start(self, wait: float = 0) -> None:
        with self._lock:
            self._has_news = True
            if (thread := self._thread) is None:
                thread = self._thread = threading.Thread(target=self._run, name="pic-indexer", daemon=True)
                thread.start()
        thread.join(wait)

    def stop(self) -> None:
        self._stop.set()
        if thread := self._thread:
            thread.join()

    def _run(self) -> None:
        left = 0
        while True:
            with self._lock:
                if self._stop.is_set() or not (left or self._has_news):
                    self._thread = None
                    return
                self._has_news = False
            began = time.monotonic()
            try:
                left, self.failure = self.store.embed_missing(limit=SLICE_SEGMENTS), None
            except Exception as error:
                left, self.failure = 0, str(Refusal.of(error))
            self._stop.wait((time.monotonic() - began) * self.is_busy())


class Library:
    """`on_removal` is called once a file has gone, whichever process removed it."""

    def __init__(self, store: MemoryStore, is_busy: Callable[[], bool], on_removal: Callable[[], None]) -> None:
        self.store, self.indexer, self.on_removal = store, Indexer(store, is_busy), on_removal
        self._stamps: dict[str, str | None] = {}
        self._places: dict[str, int] = {}  # in the list, by file id
        self._deleted: OrderedDict[str, int] = OrderedDict()  # the same, so that a client can page on after one
        self._numbers, self._lock = count(), threading.Lock()

    def refresh(self) -> dict[str, str | None]:
        """The documents' stamps, as the store has them now."""
        with self._lock:
            stamps = self.store.stamps()
            if stamps == self._stamps:
                return stamps
            if any(stamps.get(name, False) != stamp for name, stamp in self._stamps.items()):
                self.on_removal()
            before, ids = self._places, (name_of(name)["id"] for name in stamps)
            self._places = {id: before.pop(id) if id in before else next(self._numbers) for id in ids}
            self._deleted |= before
            while len(self._deleted) > MAX_DELETED:
                self._deleted.popitem(last=False)
            self._stamps = stamps
        self.indexer.start()
        return stamps

    def add(self, stream: BinaryIO, filename: str, purpose: str) -> dict[str, Any]:
        name = file_name(filename)
        try:
            document = load_stream(stream, name, PurePosixPath(name).suffix.lower())
            facts = {"bytes": stream.tell(), "created_at": int(time.time()), "purpose": purpose}
            stamp = json.dumps(facts | {"status_details": "; ".join(document.notes) or None})
            document_id = f"file-{secrets.token_hex(12)}/{name}"
            self.store.add(document_id, document, stamp)
        except ValueError as error:
            raise Refusal(400, str(error), "invalid_file", "file") from None
        self.indexer.start(wait=UPLOAD_SECONDS)
        return self._describe(document_id, stamp, self.store.unembedded())

    def files(self, after: str | None, is_ascending: bool) -> list[dict[str, Any]]:
        """Those that follow the file `after`, which may have been deleted since it was listed."""
        stamps, pending = self.refresh(), self.store.unembedded()
        files = [self._describe(name, stamp, pending) for name, stamp in stamps.items()]
        if after is not None:
            with self._lock:
                places = {**self._deleted, **self._places}
            if after not in places:
                raise Refusal(400, "after must be a listed file's id.", "invalid_value", "after")
            sign = 1 if is_ascending else -1
            files = [file for file in files if sign * (places.get(file["id"], places[after]) - places[after]) > 0]
        return files if is_ascending else files[::-1]

    def file(self, file_id: str) -> dict[str, Any]:
        return self._describe(*self._find(file_id), self.store.unembedded())

    def text(self, file_id: str) -> str:
        with suppress(KeyError):  # another replica may have removed it just now
            return self.store.text(self._find(file_id)[0])
        raise _unknown()

    def remove(self, file_id: str) -> None:
        try:
            self.store.remove(self._find(file_id)[0])
        except KeyError:
            raise _unknown() from None
        except OSError:
            raise Refusal(503, "The store is busy or full, so the file's text may still be on its disk.") from None
        finally:
            self.refresh()

    def _find(self, file_id: str) -> tuple[str, str | None]:
        for document_id, stamp in self.refresh().items():
            if name_of(document_id)["id"] == file_id:
                return document_id, stamp
        raise _unknown()

    def _describe(self, document_id: str, stamp: str | None, pending: set[str]) -> dict[str, Any]:
        """Until it is "processed", a file is found by its words alone."""
        file = {"object": "file", "bytes": 0, "created_at": 0, "purpose": "user_data", "status": "processed"}
        file |= json.loads(stamp) if stamp and UPLOAD.fullmatch(document_id) else {}
        if document_id in pending:
            failure = self.indexer.failure
            file |= {"status": "error", "status_details": failure} if failure else {"status": "uploaded"}
        return file | name_of(document_id)


def _unknown() -> Refusal:
    return Refusal(404, "There is no file of that id.", "file_not_found", "file_id")
