"""The packages as an earlier commit had them."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextmanager
def checkout(revision: str) -> Iterator[str]:
    """A temporary folder, for `PYTHONPATH`."""
    command = ["git", "archive", revision, "pic_compressor", "pic_compressor_cli"]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield folder
