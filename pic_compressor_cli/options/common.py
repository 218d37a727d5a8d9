"""The options that several commands share."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import Any

from simple_parsing import field

DTYPES = ("float32", "bfloat16", "float16")


def option(help: str, default: Any = None, short: Sequence[str] = (), **settings: Any) -> Any:
    """A flag or, if `default` is `MISSING`, an argument that its `metavar` names. `settings` go to `add_argument`."""
    if "choices" in settings:
        settings["type"] = type(settings["choices"][0])
    # Left to itself, simple_parsing would let these flags go without a value.
    if default is None:
        settings = {"nargs": None, **settings}
    elif isinstance(default, tuple):
        settings = {"nargs": "+", "required": False, **settings}
    help = help.replace("%", "%%")
    if default in (None, (), MISSING):
        help += "%(default).0s"  # shows nothing, and keeps argparse from adding "(default: None)"
    if settings.get("action") == "extend":
        return field(default_factory=list, help=help, **settings)
    return field(default=default, alias=list(short), positional=default is MISSING, help=help, **settings)


@dataclass(kw_only=True)
class ModelOptions:
    model: str = option(
        "the folder or Hub id of a checkpoint, or of any decoder, which is then calibrated once; smollm2-135m (or kv), "
        "smollm2-360m, smollm2-1.7b, smolvlm-256m and embeddings name the shipped ones; auto takes what the given "
        "store or memory was made with, or else smolvlm-256m for images and kv for text",
        "auto",
    )
    dtype: str | None = option("of the frozen model (default: float32 on a CPU, else its own)", choices=DTYPES)
    weight_bits: int | None = option(
        "round the decoder's weights and their inputs, for speed on a CPU (default: exact)", choices=(8, 16)
    )
    device: str | None = option("such as cpu or cuda:0 (default: an accelerator, if there is one)")
    ratio: float | None = option("tokens for each slot (default: the checkpoint's, 4)")


@dataclass(kw_only=True)
class DataOptions:
    data: str | None = option(
        "a Hub dataset id (ID or ID:CONFIG), a folder, or a text, JSON Lines, CSV or Parquet file"
    )
    split: str | None = option("of a Hub dataset (default: train for training, validation for evaluation)")
    text_column: str = option("the column of unlabelled text", "text")
    context_column: str = option("the column of passages", "context")
    question_column: str = option("the column of questions", "question")
    answers_column: str = option("the column of answers", "answers")
