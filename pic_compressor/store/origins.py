"""Where a stored file came from, as its stamp records it, and whether the file still says what its copy does."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from ..files import load_document

READER_VERSION = 2  # raise it when the same bytes give another text, so that stored files are read again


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


def still_holds(file: Path, origin: Origin, passage: str) -> bool:
    """Whether the file has the stored passage now. Raises `OSError` if it is out of reach."""
    status = file.stat()
    text = _edited_text(file, origin.sha256, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return text is None or passage.strip() in text


@lru_cache(maxsize=8)
def _edited_text(file: Path, sha256: str, version: tuple[int, ...]) -> str | None:
    try:
        return None if hash_file(file) == sha256 else load_document(file).text
    except ValueError:
        return ""
