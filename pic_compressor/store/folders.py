"""Keeps a store in step with files and folders. A file's id is its absolute path, and its stamp a hash of its bytes."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqdm.auto import tqdm

from ..files import check_size, read_document
from .database import FILE_NAME
from .memory_store import MemoryStore


@dataclass
class Changes:
    """Document ids, and for each file that was passed over, the reason."""

    added: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)


def is_store(path: str | os.PathLike[str]) -> bool:
    return Path(path, FILE_NAME).is_file()


def list_files(root: Path, problems: list[str]) -> list[Path]:
    """The files at any depth, except hidden ones and a store's own."""
    files = []
    for folder, folders, names in os.walk(root, onerror=lambda error: problems.append(str(error))):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if not name.startswith((".", FILE_NAME))]
    return files


def sync(store: MemoryStore, paths: Sequence[str | os.PathLike[str]], process: int = 0, processes: int = 1) -> Changes:
    """Add what is new, replace what has changed, and remove what has gone from the folders.

    A bad file that is named raises; one inside a folder is reported, and any stored copy of it stays.
    Several processes that give their number each take a share of the files.
    """
    roots, changes, stamps = [Path(path).resolve(strict=True) for path in paths], Changes(), store.stamps()
    problems = changes.refused if process == 0 else []
    files = list(dict.fromkeys(f for root in roots for f in (list_files(root, problems) if root.is_dir() else [root])))
    for file in tqdm(files[process::processes], desc="Reading", unit="file", delay=3, leave=False, disable=None):
        try:
            name = str(file).encode().decode()  # a name that is not Unicode can be no id
            check_size(file)
            with file.open("rb") as stream:
                stamp = hashlib.file_digest(stream, "sha256").hexdigest()
            text = None if stamp == stamps.get(name) else read_document(file)
        except (ValueError, OSError) as error:
            if file in roots:
                raise
            changes.refused.append(
                f"{file!r} has a name that is not Unicode." if isinstance(error, UnicodeError) else str(error)
            )
            continue
        if text is not None:
            store.add(name, text, stamp)
        (changes.unchanged if text is None else changes.replaced if name in stamps else changes.added).append(name)
    for name in stamps if process == 0 else ():
        if stamps[name] and any(map(Path(name).is_relative_to, roots)) and _is_gone(Path(name)):
            store.remove(name)
            changes.removed.append(name)
    return changes


def _is_gone(file: Path) -> bool:
    """A file in a folder that cannot be read is not known to be gone."""
    try:
        return not file.is_file() and not file.is_symlink()
    except PermissionError:
        return False
