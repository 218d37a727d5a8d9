"""Finds the checkpoint to resume from, and refuses to go on with a run that is not the one which wrote it."""

import hashlib
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..model.hub.card import RECORD_NAME
from ..model.hub.checkpoint_folder import is_record, read_json
from ..model.hub.saving import DRAFT_PREFIX
from ..model.memory.memory import same_decoder

SETTINGS_NAME = "run_settings.json"
UNCHECKED = "resumed_on_unchecked_data"
ARGUMENTS = (  # those that change the weights
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "max_steps",
    "num_train_epochs",
    "optim",
    "optim_args",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "max_grad_norm",
    "bf16",
    "fp16",
    "seed",
    "data_seed",
    "train_sampling_strategy",
    "dataloader_drop_last",
    "ignore_data_skip",
)
# A config's fields that say where things are, or that saving and training fill in.
UNBINDING = ("_model", "_revision", "_hub_id", "_version", "_name_or_path", "_token_id")
SAVED_FIELDS = ("architectures", "auto_map", "custom_pipelines", "dtype", "focus_heads", "use_cache")


def check_checkpoints(folder: str | os.PathLike[str]) -> None:
    """Trainer overwrites and deletes any folder named checkpoint-*, so all of them must be PIC's."""
    for found in sorted(filter(Path.is_dir, Path(folder).glob("checkpoint-*"))):
        adapted = read_json(found / ADAPTER_CONFIG_NAME).get("auto_mapping") or {}
        is_own = (found / SETTINGS_NAME).exists() or is_record(found / RECORD_NAME) or "PicComp" in str(adapted)
        is_empty = all(entry.name.startswith(DRAFT_PREFIX) for entry in found.iterdir())
        if not ((is_own or is_empty) and found.name.partition("-")[2].isdigit()):
            raise ValueError(f"{found} is not a PIC checkpoint, and training could delete it. Use another output_dir.")


def check_unfinished(checkpoint: Path, folder: Path) -> None:
    """A run has finished once a model with one more stage than its checkpoint's is saved beside it."""
    weights, state = folder / SAFE_WEIGHTS_NAME, checkpoint / TRAINER_STATE_NAME
    if not state.exists():
        raise ValueError(f"{checkpoint} is not a whole checkpoint: it has no {TRAINER_STATE_NAME}.")
    done, begun = (read_json(place / RECORD_NAME).get("stages", []) for place in (folder, checkpoint))
    if len(done) > len(begun) and weights.exists() and weights.stat().st_mtime >= state.stat().st_mtime:
        raise ValueError(f"The run in {folder} has finished. To train further, load its model and start a new run.")


def run_settings(args: TrainingArguments, origin: dict[str, Any]) -> dict[str, Any]:
    settings = {name: getattr(args, name) for name in ARGUMENTS}
    settings["batch size"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    if args.max_steps > 0:
        del settings["num_train_epochs"]
    return _plain(settings | origin)


def model_settings(model: Any) -> dict[str, Any]:
    config = model.config.to_dict()
    binding = {name: x for name, x in config.items() if not name.endswith(UNBINDING) and name not in SAVED_FIELDS}
    return _plain({**binding, "decoder": model.fingerprint, "frozen dtype": str(model.dtype)})


def check_settings(checkpoint: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint's settings, if they agree with these."""
    saved, differences = json.loads((checkpoint / SETTINGS_NAME).read_bytes()), []
    for name, value in settings.items():
        before = saved.get(name, value)
        if name == "decoder":
            differences += [] if same_decoder(before, value) else ["the decoder differs"]
        elif before != value:
            is_digest = str(value).startswith("sha256:")
            differences.append(f"the {name} differs" if is_digest else f"{name} was {before}, and is now {value}")
    if any(name not in saved for name in settings.keys() & {"data", "training data"}):
        differences.append("its examples were made in another way, so go on from where it was started")
    _refuse(checkpoint, differences)
    return saved


def check_state(checkpoint: Path, args: TrainingArguments, rate_factors: Iterable[float]) -> None:
    """For a checkpoint without settings: compare those that Trainer's own files show. The data is not among them."""
    state, differences = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()), []
    if 0 < args.max_steps != state["max_steps"]:
        differences.append(f"max_steps was {state['max_steps']}, and is now {args.max_steps}")
    if state["train_batch_size"] != args.train_batch_size:
        differences.append(f"the batch size was {state['train_batch_size']}, and is now {args.train_batch_size}")
    if (checkpoint / SCHEDULER_NAME).exists():
        rates = [args.learning_rate * factor for factor in rate_factors]
        saved = torch.load(checkpoint / SCHEDULER_NAME, weights_only=True).get("base_lrs", [])
        if not all(any(math.isclose(before, rate) for rate in rates) for before in saved):
            differences.append(f"learning_rate was not {args.learning_rate}")
    _refuse(checkpoint, differences)


def _refuse(checkpoint: Path, differences: list[str]) -> None:
    if differences:
        raise ValueError(f"Cannot resume from {checkpoint}, as this is another run: {'; '.join(differences)}.")


def digest(items: Iterable[Any]) -> str:
    """Stands for data in a checkpoint, which must hold none of it."""
    total = hashlib.sha256()
    for item in items:
        total.update(json.dumps(item, default=_contents).encode())
    return f"sha256:{total.hexdigest()}"


def digest_examples(dataset: Any) -> str | None:
    """None for a stream, which cannot be read twice."""
    is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset)
    return digest(dataset[index] for index in range(len(dataset))) if is_indexed else None


def _contents(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None) or repr(value)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """As they come back from JSON."""
    return json.loads(json.dumps(settings, default=str))
