"""Keeps what is private out of the uploads that other tools make of a saved folder.

The stock `Trainer`, pipelines and `hf upload` send a folder as it is, less what its `.gitignore` names.
"""

import re
from pathlib import Path

TRAINER_ARGUMENTS = b"training_args.bin\n"  # the stock Trainer's pickle, which holds local paths
WEIGHTS = b"# These hold phrases of the training text: see publish_phrases.\nmodel*.safetensors\n"


def write_ignore_rules(folder: Path, withhold_weights: bool) -> None:
    """Other rules stay. During a run, `Trainer` saves the model in `checkpoint-N`, and uploads the folder above."""
    file = (folder.parent if re.fullmatch(r"checkpoint-\d+", folder.name) else folder) / ".gitignore"
    before = file.read_bytes() if file.exists() else b""
    rules = before.replace(WEIGHTS, b"")
    if rules and not rules.endswith(b"\n"):
        rules += b"\n"
    if TRAINER_ARGUMENTS not in rules:
        rules += TRAINER_ARGUMENTS
    if withhold_weights:
        rules += WEIGHTS
    if rules != before:
        file.write_bytes(rules)
