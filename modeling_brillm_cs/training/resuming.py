"""Which checkpoint a run continues from, and whether it may."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from tqdm.auto import tqdm
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..configuration_brillm_cs import Architecture, BrillmCsConfig
from ..ownership import holds_our_config
from .corpus import Windows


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


def digest(dataset: Any) -> str | None:
    """Identifies a dataset by its rows. None for a stream, and for rows that are drawn anew at each reading."""

    def spelt(row: Any) -> bytes:
        values = row.values() if isinstance(row, Mapping) else [row]
        return str([value.tolist() if hasattr(value, "tolist") else value for value in values]).encode()

    if isinstance(dataset, Windows):
        return f"{hashlib.sha256(dataset.stream.cpu().numpy().tobytes()).hexdigest()[:16]} by {dataset.length}"
    if isinstance(dataset, IterableDataset) or not dataset or spelt(dataset[0]) != spelt(dataset[0]):
        return None
    found = hashlib.sha256()
    for index in tqdm(range(len(dataset)), desc="Checking the data", unit="row", delay=2):
        found.update(spelt(dataset[index]))
    return found.hexdigest()[:16]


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
