"""What both trainers need of the checkpoints in a run's folder."""

import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from transformers.trainer import TRAINER_STATE_NAME


def last_whole_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint that every process saved to its end. The trainer's state is the last file written."""
    found = []
    for state in Path(folder).glob(f"checkpoint-*/{TRAINER_STATE_NAME}"):
        try:
            step = json.loads(state.read_bytes())["global_step"]
        except ValueError:
            continue
        if all(map(zipfile.is_zipfile, state.parent.glob("rng_state*.pth"))):
            found.append((step, str(state.parent)))
    return max(found)[1] if found else None


@contextmanager
def naming_failed_writes(folder: str | os.PathLike[str]) -> Iterator[None]:
    """A failed write is a `RuntimeError` in PyTorch, and a bare `Exception` in tokenizers."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError | RuntimeError | SafetensorError) and type(error) is not Exception:
            raise
        free = shutil.disk_usage(folder).free
        raise OSError(
            f"Could not save in {folder}, with {free / 1e6:,.0f} MB of disk free: {error}. "
            "Earlier checkpoints are unharmed, so make room and resume."
        ) from error
