"""Which API key opens which documents."""

import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock


def key_file(store: str) -> Path:
    return Path(store, "keys", "api-key")


def made_key(store: str) -> str:
    """The key for a store that is served without one. Only the store's owner can read its file."""
    with _locked(store):
        if not (path := key_file(store)).exists() or not path.read_text().strip():
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(f"pic-{secrets.token_hex(24)}\n")
        return path.read_text().strip()


def key_name(key: str) -> str:
    """What stands for a key in the names of files."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"pic-compressor", 100_000).hex()[:32]


def store_folders(store: str, keys: Sequence[str], count_documents: Callable[[Path], int]) -> list[Path]:
    """Each key's folder. A store belongs to the first key that it is given, and others' folders lie within it."""
    names, folder = list(map(key_name, keys)), Path(store, "keys")
    with _locked(store):
        path, new = folder / "owner", [name for name in names if not (folder / name).exists()]
        owner = path.read_text() if path.exists() else None
        if owner not in names and new:
            if owner and (count := count_documents(Path(store))):
                raise ValueError(
                    f"The {count:,} documents in {store} belong to an earlier API key, and a new key would not see "
                    f"them. Give that key too, or delete {path} to hand them to the new one."
                )
            path.write_text(owner := new[0])
    return [Path(store) if name == owner else folder / name for name in names]


def _locked(store: str) -> FileLock:
    """Replicas start together."""
    for folder in (Path(store), Path(store, "keys")):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(Path(store, "keys", "lock"))
