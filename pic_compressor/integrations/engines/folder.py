"""One tenant's files in the folder that the engines load prefixes from."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

DEFAULT_FOLDER = "pic-engine"
DEFAULT_FOLDER_BYTES = 10 * 10**9


class PrefixFolder:
    """Keeps up to `budget` bytes, and removes what was used longest ago. It has no state but the files."""

    def __init__(self, path: Path, tenant: str, budget: float = DEFAULT_FOLDER_BYTES) -> None:
        self.path, self.tenant, self.budget = path, tenant, budget

    def file(self, content: str, suffix: str) -> Path:
        """For the prefix that `content` describes. Two tenants never share a file, even for the same document."""
        return self.path / f"pic-{self.tenant}-{hashlib.sha256(content.encode()).hexdigest()[:32]}{suffix}"

    def trim(self, keep: Path) -> None:
        sizes: dict[Path, os.stat_result] = {}
        for path in self._files():
            with suppress(FileNotFoundError):  # another thread or server may trim too
                sizes[path] = path.stat()
        excess = sum(status.st_size for status in sizes.values()) - self.budget
        for path in sorted(sizes.keys() - {keep}, key=lambda path: sizes[path].st_mtime_ns):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= sizes[path].st_size

    def clear(self) -> None:
        for path in self._files():
            path.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return list(self.path.glob(f"pic-{self.tenant}-*"))
