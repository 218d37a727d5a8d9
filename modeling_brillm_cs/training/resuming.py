"""Which checkpoint a run continues from, and whether it may."""

import json
import re
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..configuration_brillm_cs import Architecture, BrillmCsConfig
from ..ownership import holds_our_config


def checkpoints_in(folder: str | Path) -> list[Path]:
    """Every folder that `Trainer` takes for a checkpoint, and so may overwrite or delete."""
    found = Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*")
    return [path for path in found if re.match(rf".*{PREFIX_CHECKPOINT_DIR}-\d+", path.name)]


def foreign_checkpoints(folder: str | Path) -> list[Path]:
    """A save begins with the config, so a checkpoint of ours has it, or has nothing yet."""
    return [
        path
        for path in checkpoints_in(folder)
        if path.is_file() or (not holds_our_config(path) and any(file.stat().st_size for file in path.iterdir()))
    ]


def last_complete_checkpoint(folder: str | Path) -> str | None:
    """The newest checkpoint that every process saved to its end. The trainer's state is the last file written."""
    found = []
    for path in checkpoints_in(folder):
        try:
            step = json.loads((path / TRAINER_STATE_NAME).read_bytes())["global_step"]
        except (OSError, json.JSONDecodeError):
            continue
        if all(map(zipfile.is_zipfile, path.glob("rng_state*.pth"))):
            found.append((step, str(path)))
    return max(found)[1] if found else None


def _settings(config: BrillmCsConfig) -> dict[str, Any]:
    run = config.run or {}
    architecture = {field.name: getattr(config, field.name) for field in fields(Architecture)}
    data = {"data": run["data"]["sha256"]} if "data" in run else {}
    return json.loads(json.dumps({**architecture, **run.get("recipe", {}), **data, **(config.last_training or {})}))


def check_same_run(checkpoint: str | Path, config: BrillmCsConfig) -> None:
    """Raise `ValueError`, naming what differs, unless `checkpoint` had the data and settings in `config`."""
    if not holds_our_config(Path(checkpoint)):
        raise ValueError(f"Cannot resume from {checkpoint}: it is not a BriLLM-CS checkpoint.")
    before, now = _settings(BrillmCsConfig.from_pretrained(checkpoint)), _settings(config)
    changed = [
        f"{name} (was {before[name]}, is {value})" for name, value in now.items() if before.get(name, value) != value
    ]
    if changed:
        raise ValueError(f"Cannot resume from {checkpoint}: this run differs from it in {', '.join(changed)}.")
