"""Where a stored file came from, as its stamp records it, and whether the file has changed since."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path

from _brillm_pic.walking import is_secret

from ..files import Document, load_document

READER_VERSION = 3  # raise it when the same bytes give another text, so that stored files are read again


@dataclass(frozen=True)
class Origin:
    sha256: str
    reader: int
    named: bool  # given outright, and so taken whatever a walk would say of it
    folder: str  # the folder that was indexed, or that holds a named file
    identity: str | None = None  # that folder's device and inode, which a rename keeps

    @property
    def stamp(self) -> str:
        return json.dumps(asdict(self))


def parse_origin(document_id: str, stamp: str | None) -> Origin | None:
    """None for a document that `sync` did not add. The first reader's stamp is the hash alone."""
    if not stamp or not os.path.isabs(document_id):
        return None
    if re.fullmatch("[0-9a-f]{64}", stamp):
        file = Path(document_id)
        return Origin(stamp, reader=1, named=file.name.startswith("."), folder=str(file.parent))
    try:
        return Origin(**json.loads(stamp))
    except (ValueError, TypeError):
        return None


def hash_file(file: Path) -> str:
    if not file.is_file():
        file.stat()  # names the cause, if the file is missing
        raise ValueError(f"{file} is not a regular file.")
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def identify(folder: Path) -> str:
    status = folder.stat()
    return f"{status.st_dev}:{status.st_ino}"


def has_changed(file: Path, origin: Origin) -> bool:
    """Whether the file has other bytes than its copy was read from. Raises `OSError` if it is out of reach."""
    status = file.stat()
    return _current_hash(file, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)) != origin.sha256


@lru_cache(maxsize=1024)
def _current_hash(file: Path, version: tuple[int, ...]) -> str | None:
    try:
        return hash_file(file)
    except ValueError:
        return None


def read_again(file: Path, origin: Origin) -> tuple[Document, Origin] | None:
    """The file as it is now, or None if that takes a new `sync`.

    A store may have come from someone else, so a path in it is no leave to read a file. New bytes are taken only from
    the very folder that was indexed, through no link, and only if a walk would not take them for a secret.
    """
    sha256 = hash_file(file)
    if sha256 != origin.sha256:
        folder = Path(origin.folder)
        if origin.identity != identify(folder) or file.resolve() != file or not file.is_relative_to(folder):
            return None
    document = load_document(file)
    if not origin.named and is_secret(file.name, document.text.encode()):
        return None
    return document, replace(origin, sha256=sha256, reader=READER_VERSION)
