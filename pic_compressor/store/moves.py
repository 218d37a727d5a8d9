"""Tells a stored file that was deleted or moved from one that is only out of reach, as on an unmounted drive."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import starmap
from pathlib import Path

from .origins import Origin, identify
from .terms import count_terms

SHARED_TERMS = 0.5  # of two texts' terms, for one to be an edit of the other


def is_missing(file: Path) -> bool:
    """A file in a folder that cannot be read is not known to be missing."""
    try:
        file.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:
        return False
    return file.is_dir()


def emptied_folders(missing: Iterable[Path], present: Iterable[Path]) -> dict[Path, list[Path]]:
    """The folders that still stand but have none of the `present` files, each with the files that it has lost."""
    occupied = {folder for file in present for folder in file.parents}
    lost = defaultdict(list)
    for file in missing:
        folder = next(filter(os.path.isdir, file.parents), file.parent)
        if folder not in occupied:
            lost[folder].append(file)
    return lost


def moved_files(
    stored: dict[Path, Origin], present: Collection[Path], added: set[Path], text: Callable[[Path], str]
) -> list[Path]:
    """Those `stored` files, missing from their places, whose folders now hold `present` files under another name.

    A folder that kept its inode needs one name or text in common, as inodes are used again. Any other needs most of
    its names, and half of its texts, among the files just `added`: a twin that was stored all along is a backup.
    """
    by_name, by_folder = defaultdict(list), defaultdict(list)
    for file in present:
        by_name[file.name].append(file)
    for file, origin in stored.items():
        if is_missing(file):
            by_folder[Path(origin.folder)].append(file)
    folders = {folder for file in present for folder in file.parents} if by_folder else set()
    by_identity = {identify(folder): folder for folder in folders if folder.is_dir()}
    terms = cache(lambda file: frozenset(count_terms(text(file))))

    def is_edit(old: Path, new: Path) -> bool:
        return len(terms(old) & terms(new)) >= SHARED_TERMS * min(len(terms(old)), len(terms(new))) > 0

    def has_moved(folder: Path, missing: list[Path]) -> bool:
        namesakes = _namesakes(folder, missing, by_name)
        if renamed := by_identity.get(stored[missing[0]].identity or ""):
            inside = [file for file in added if file.is_relative_to(renamed)]
            if renamed in namesakes or any(is_edit(old, new) for old in missing for new in inside):
                return True
        for pairs in namesakes.values():
            fresh = [(old, new) for old, new in pairs if new in added or stored[old].identity is None]
            if 2 * len(fresh) > len(missing) and 2 * sum(starmap(is_edit, fresh)) >= len(missing):
                return True
        return False

    return [file for folder, missing in by_folder.items() if has_moved(folder, missing) for file in missing]


def _namesakes(folder: Path, files: list[Path], by_name: dict[str, list[Path]]) -> dict[Path, list[tuple[Path, Path]]]:
    """For each folder that has some of `files` where `folder` had them, those pairs of old and new."""
    pairs = defaultdict(list)
    for file in files:
        inner = file.relative_to(folder).parts
        for other in by_name.get(file.name, ()):
            if other.parts[-len(inner) :] == inner:
                pairs[other.parents[len(inner) - 1]].append((file, other))
    return pairs
