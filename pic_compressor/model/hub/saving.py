"""Writing that loses nothing: a file replaces only an earlier one of its own kind, and only once it is whole."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

DRAFT_PREFIX = ".pic-draft-"

FileTest = Callable[[Path], bool]


def check_replaceable(path: str | os.PathLike[str], kind: str, is_same_kind: FileTest) -> None:
    """Raise unless `path` is free, is an empty file, or passes `is_same_kind`. `kind` reads like "a PIC memory"."""
    path = Path(path)
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_same_kind(path))):
        raise ValueError(f"{path} exists and is not {kind}, so it was left as it is. Move it, or save elsewhere.")


@contextmanager
def replacing(path: str | os.PathLike[str], kind: str, is_same_kind: FileTest) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`. Writers of one path take turns."""
    check_replaceable(path, kind, is_same_kind)
    target = Path(os.path.realpath(path))
    with draft_folder(target.parent, target.name) as folder:
        yield folder / target.name
        check_replaceable(path, kind, is_same_kind)
        put_in_place(folder / target.name, target)


def put_in_place(draft: Path, target: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name without its contents
    if target.is_file():
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def draft_folder(parent: Path, name: str = "") -> Iterator[Path]:
    """A hidden, private folder in `parent`. If a kill leaves it behind, the next process to save there removes it."""
    with claim(parent, name) as folder:
        folder.mkdir(mode=0o700)
        try:
            yield folder
        except Exception as error:
            # A failed write is a SafetensorError in safetensors, and a bare Exception in tokenizers.
            if isinstance(error, OSError | SafetensorError) or type(error) is Exception:
                raise OSError(f"Could not write {parent / name}: {error}") from error
            raise


@contextmanager
def claim(parent: Path, name: str, wait: float = -1) -> Iterator[Path]:
    """Hold the lock of that name in `parent`, or raise `TimeoutError` after `wait` seconds. A kill frees it.

    Yields the path of the draft that the lock guards.
    """
    parent.mkdir(parents=True, exist_ok=True)
    _sweep(parent.resolve())
    with _holding(parent / (DRAFT_PREFIX + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]), wait) as draft:
        yield draft


@contextmanager
def _holding(draft: Path, wait: float) -> Iterator[Path]:
    with FileLock(lock := draft.with_suffix(".lock"), timeout=wait):
        try:
            shutil.rmtree(draft, ignore_errors=True)
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                lock.unlink()


@cache  # once for each folder, or saving many files in one would take quadratic time
def _sweep(parent: Path) -> None:
    for lock in parent.glob(f"{DRAFT_PREFIX}*.lock"):
        with suppress(OSError), _holding(lock.with_suffix(""), wait=0):
            pass
