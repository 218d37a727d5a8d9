"""One key's documents, as OpenAI's files, in a `MemoryStore`."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from filelock import FileLock

from ..files import load_stream, shown
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore
from .errors import Refusal

UPLOAD = re.compile(r"(file-[0-9a-f]{24})/(.*)", re.DOTALL)  # a document's id in the store. It is never a real path


def store_folders(store: str | None, keys: Sequence[str]) -> list[Path | None]:
    """Each key's folder. A store belongs to the first key that it is ever served with, and others' lie within it."""
    if store is None or not keys:
        return [None if store is None else Path(store)] * max(len(keys), 1)
    names = [hashlib.pbkdf2_hmac("sha256", key.encode(), b"pic-compressor", 100_000).hex()[:32] for key in keys]
    folder = Path(store, "keys")
    for own in (folder.parent, folder):
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # replicas start together
        if not (folder / "owner").exists():
            (folder / "owner").write_text(names[0])
        owner = (folder / "owner").read_text()
    return [folder.parent if name == owner else folder / name for name in names]


def name_of(document_id: str) -> dict[str, str]:
    """A document's file id and name. Clients are not told where an indexed file lies."""
    if match := UPLOAD.fullmatch(document_id):
        return {"id": match[1], "filename": match[2]}
    digest = hashlib.sha256(document_id.encode()).hexdigest()
    return {"id": f"file-{digest[:24]}", "filename": Path(document_id).name}


class Library:
    def __init__(self, folder: Path | None, model: PicCompressorModel, budget: float) -> None:
        """A segment is compressed when it is first retrieved. `budget` bounds a store that has no folder."""
        self.store = MemoryStore(folder, model, budget=None if folder else budget, compress=False)

    def add(self, stream: BinaryIO, filename: str, purpose: str) -> dict[str, Any]:
        name = shown(PurePosixPath(filename.replace("\\", "/")).name)[-255:] or "upload"
        try:
            document = load_stream(stream, name, PurePosixPath(name).suffix.lower())
        except ValueError as error:
            raise Refusal(400, str(error), "invalid_file", "file") from None
        facts = {"bytes": stream.tell(), "created_at": int(time.time()), "purpose": purpose}
        stamp = json.dumps(facts | {"status_details": "; ".join(document.notes) or None})
        document_id = f"file-{secrets.token_hex(12)}/{name}"
        self.store.add(document_id, document.text, stamp)
        return _describe(document_id, stamp)

    def files(self) -> list[dict[str, Any]]:
        return [_describe(*entry) for entry in self.store.stamps().items()]

    def file(self, file_id: str) -> dict[str, Any]:
        return _describe(*self._find(file_id))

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

    def _find(self, file_id: str) -> tuple[str, str | None]:
        for document_id, stamp in self.store.stamps().items():
            if name_of(document_id)["id"] == file_id:
                return document_id, stamp
        raise _unknown()


def _unknown() -> Refusal:
    return Refusal(404, "There is no file of that id.", "file_not_found", "file_id")


def _describe(document_id: str, stamp: str | None) -> dict[str, Any]:
    blank = {"object": "file", "bytes": 0, "created_at": 0, "purpose": "user_data", "status": "processed"}
    return blank | (json.loads(stamp) if stamp and UPLOAD.fullmatch(document_id) else {}) | name_of(document_id)
