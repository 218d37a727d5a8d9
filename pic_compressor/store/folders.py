"""Keeps a store in step with files and folders. A file's id is its absolute path, and its stamp an `Origin`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqdm.auto import tqdm

from _brillm_pic.walking import walk

from ..files import EmptyFile, check_size, load_document
from .database import FILE_NAME
from .memory_store import MemoryStore
from .moves import emptied_folders, is_missing, moved_files
from .origins import READER_VERSION, Origin, hash_file, identify, parse_origin

Paths = Sequence[str | os.PathLike[str]]


@dataclass
class Changes:
    """The ids of documents, by what became of them; and why each other file was left out."""

    added: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # could not be read: the error
    skipped: dict[str, str] = field(default_factory=dict)  # on purpose: the reason
    notes: list[str] = field(default_factory=list)

    def update(self, other: "Changes") -> None:
        for name, own in vars(self).items():
            (own.update if isinstance(own, dict) else own.extend)(getattr(other, name))


@dataclass
class Plan:
    """What a look at the folders has found, before anything is read or stored."""

    roots: list[Path]
    stored: dict[Path, Origin]
    files: dict[Path, Path] = field(default_factory=dict)  # each with the file or folder that was given
    doomed: list[Path] = field(default_factory=list)
    changes: Changes = field(default_factory=Changes)


def is_store(path: str | os.PathLike[str]) -> bool:
    return Path(path, FILE_NAME).is_file()


def sync(store: MemoryStore, paths: Paths) -> Changes:
    """Add what is new, replace what has changed, and remove what has gone from the folders or is now skipped.

    A file that is named is always taken. A folder that has lost all of its files is refused, and nothing changes.

    Example:
        >>> sync(store, ["notes", "report.pdf"]).skipped
        {'/home/me/notes/id_rsa': 'a key or credentials'}
    """
    plan = make_plan(store, paths)
    read_files(store, plan, plan.changes)
    finish(store, plan, plan.changes)
    return plan.changes


def make_plan(store: MemoryStore, paths: Paths) -> Plan:
    if "" in paths:
        raise ValueError("The name of a file or folder is empty.")
    origins = {Path(name): parse_origin(name, stamp) for name, stamp in store.stamps().items()}
    plan = Plan([Path(path).resolve(strict=True) for path in paths], {f: o for f, o in origins.items() if o})
    skipped: dict[Path, str] = {}
    for root in sorted(plan.roots, key=lambda root: len(root.parts)):  # so that the closest one names a file
        listing = walk(root)
        plan.files |= dict.fromkeys(listing.files, root)
        skipped |= listing.skipped
        plan.changes.refused |= {problem: problem for problem in listing.problems}

    missing, roots = [], set(plan.roots)
    for file, origin in plan.stored.items():
        if file in plan.files or roots.isdisjoint(file.parents):
            continue
        barrier = next((path for path in (file, *file.parents) if path in skipped), None)
        if is_missing(file):
            missing.append(file)
        elif barrier and _was_asked_for(origin, barrier):
            plan.files[file] = file if origin.named else Path(origin.folder)
        elif barrier:
            plan.doomed.append(file)
    plan.doomed += _deleted(plan, missing)
    plan.changes.skipped |= {str(path): reason for path, reason in skipped.items() if path not in plan.files}
    return plan


def _was_asked_for(origin: Origin, barrier: Path) -> bool:
    """Whether the user named this file, or a folder that lies in or is `barrier`, which a walk skips."""
    is_known = origin.reader > 1 or barrier.name.startswith(".")  # the first reader skipped only hidden files
    return origin.named or (is_known and Path(origin.folder).is_relative_to(barrier))


def _deleted(plan: Plan, missing: list[Path]) -> list[Path]:
    """The missing files, less those of a folder that looks like the mount point of an absent drive."""
    present = [*plan.files, *plan.doomed]
    kept = set()
    for root in set(plan.roots).difference(folder for file in present for folder in file.parents):
        if lost := [file for file in missing if file.is_relative_to(root)]:
            raise ValueError(f"{_emptied(root, lost)} Nothing was changed.")
    for folder, lost in emptied_folders(missing, present).items():
        if len(lost) > 1:  # to delete a folder's only file is an ordinary edit
            plan.changes.notes.append(_emptied(folder, lost))
            kept.update(lost)
    return [file for file in missing if file not in kept]


def _emptied(folder: Path, lost: list[Path]) -> str:
    return (
        f"{folder} is empty now, as if its drive were not mounted, so what is stored from it ({len(lost):,}) stays. "
        "If the files are gone for good, index it with --remove."
    )


def read_files(store: MemoryStore, plan: Plan, changes: Changes, process: int = 0, processes: int = 1) -> None:
    """Store the plan's files, or this process's share of them."""
    share = list(plan.files)[process::processes]
    for file in tqdm(share, desc="Reading", unit="file", delay=3, leave=False, disable=None):
        _read_file(store, file, plan.files[file], plan.stored.get(file), changes)


def _read_file(store: MemoryStore, file: Path, given: Path, old: Origin | None, changes: Changes) -> None:
    name, origin, document = str(file), None, None
    if name != name.encode(errors="replace").decode():
        changes.refused[name] = f"{name} has a name that is not Unicode."
        return
    try:
        if old is None:
            check_size(file)  # before hashing a film
        origin = _origin(file, given, old)
        if old is None or (old.sha256, old.reader) != (origin.sha256, origin.reader):
            document = load_document(file)
    except (ValueError, OSError) as error:
        if isinstance(error, EmptyFile) and file != given and not file.stat().st_size:
            changes.skipped[name] = "empty"
        else:
            changes.refused[name] = str(error)
        # A copy stays while it may be true: its file is out of reach, or has the bytes that it was read from.
        if old and origin and origin.sha256 != old.sha256:
            changes.removed.append(name)
        return
    before = store.text(name) if name in store and origin != old else None
    if origin != old:
        store.add(name, document or before or "", origin.stamp, erase=False)
    if document is None or document.text == before:
        changes.unchanged.append(name)
    else:
        (changes.added if before is None else changes.replaced).append(name)
    changes.notes += [f"{name}: {note}." for note in (document.notes if document else ())]


def _origin(file: Path, given: Path, old: Origin | None) -> Origin:
    folder = file.parent if file == given else given
    if old and old.reader > 1 and Path(old.folder).is_relative_to(folder):
        folder = Path(old.folder)  # the closer choice stands
    origin = Origin(hash_file(file), READER_VERSION, file == given, str(folder), identify(folder))
    return replace(origin, named=True) if old and old.named else origin


def finish(store: MemoryStore, plan: Plan, changes: Changes) -> None:
    """Once every file is read, remove the documents that are no longer true, and erase all that was dropped."""
    roots = set(plan.roots)
    elsewhere = {file: o for file, o in plan.stored.items() if file not in roots and roots.isdisjoint(file.parents)}
    unread = set(map(Path, (*changes.refused, *changes.skipped)))
    added = set(map(Path, changes.added))
    moved = moved_files(elsewhere, plan.files, added, lambda file: "" if file in unread else store.text(str(file)))
    changes.removed += map(str, (*plan.doomed, *moved))
    if changes.removed or changes.replaced:
        store.remove(*filter(store.__contains__, changes.removed))
