"""Tells the files that an earlier save wrote from the user's own, which are never replaced."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

MODEL_TYPE = "brillm_cs"
MODEL_CODE = "modeling_brillm_cs.py"
WEIGHT_FILES = ("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index*.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def holds_our_config(folder: Path) -> bool:
    try:
        return json.loads((folder / "config.json").read_bytes())["model_type"] == MODEL_TYPE
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _code_in(folder: Path) -> set[str]:
    """The names of the model's module in `folder`, and of those that it imports."""
    try:
        return {MODEL_CODE, *(Path(file).name for file in get_relative_import_files(folder / MODEL_CODE))}
    except (OSError, ValueError):
        return set()


def foreign_files(folder: str | os.PathLike, patterns: Iterable[str] = WEIGHT_FILES) -> list[Path]:
    """What saving the code and the files in `patterns` would replace in `folder`, and no earlier save wrote."""
    folder, package = Path(folder), Path(__file__).parent
    is_ours = holds_our_config(folder)
    saved_code = _code_in(folder) if is_ours else set()
    foreign = [] if is_ours else [file for pattern in patterns for file in folder.glob(pattern) if file.stat().st_size]
    for name in _code_in(package) - saved_code:
        # A copy that was cut short is a beginning of the original.
        if (folder / name).exists() and not (package / name).read_bytes().startswith((folder / name).read_bytes()):
            foreign.append(folder / name)
    return sorted(foreign)


def refuse_to_replace(files: Iterable[Path]) -> None:
    if names := ", ".join(map(str, files)):
        raise FileExistsError(f"Saving would replace {names}, which BriLLM-CS did not write. Choose another place.")


def check_folder(folder: str | os.PathLike, patterns: Iterable[str] = WEIGHT_FILES) -> None:
    """Raise `FileExistsError` unless a model can be saved in `folder` with nothing lost."""
    refuse_to_replace([Path(folder)] if Path(folder).is_file() else foreign_files(folder, patterns))
