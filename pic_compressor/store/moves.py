"""Tells a stored file that was deleted or moved from one that is only out of reach, as on an unmounted drive."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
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
    stored: dict[Path, Origin], present: Iterable[Path], added: Collection[Path], text: Callable[[Path], str]
) -> list[Path]:
    """Those `stored` files, missing from their places, whose folders now hold `present` files under another name.

    A folder that kept its inode needs one file name in common. Any other needs most of its names, and half of its
    files with much the same text among those just `added`: a twin that was stored all along is a backup.
    """
    by_name, by_folder = defaultdict(list), defaultdict(list)
    for file in present:
        by_name[file.name].append(file)
    for file, origin in stored.items():
        by_folder[Path(origin.folder)].append(file)

    moved = []
    for old, files in by_folder.items():
        if not (missing := list(filter(is_missing, files))):
            continue
        pairs = defaultdict(list)  # for each folder that may be the new one, the files that it has too
        for file in missing:
            inner = file.relative_to(old).parts
            for other in by_name[file.name]:
                if other.parts[-len(inner) :] == inner:
                    pairs[other.parents[len(inner) - 1]].append((file, other))
        identities = {stored[file].identity for file in missing}
        for new, shared in pairs.items():
            fresh = [(a, b) for a, b in shared if b in added or stored[a].identity is None]
            has_names = 2 * len(fresh) > len(missing)
            is_copy = has_names and 2 * sum(_is_edit(text(a), text(b)) for a, b in fresh) >= len(missing)
            if is_copy or (new.is_dir() and identify(new) in identities):
                moved += missing
                break
    return moved


def _is_edit(old: str, new: str) -> bool:
    before, after = count_terms(old).keys(), count_terms(new).keys()
    return len(before & after) >= SHARED_TERMS * min(len(before), len(after)) > 0
