"""The options that several commands share."""

from dataclasses import dataclass, field
from typing import Any

DTYPES = ("float32", "bfloat16", "float16")


def option(help: str, default: Any = None, **settings: Any) -> Any:
    return field(default=default, metadata={"help": help, **settings})


@dataclass(kw_only=True)
class ModelOptions:
    model: str = option(
        "the folder or Hub id of a checkpoint, or of any decoder, which is then calibrated once; smollm2-135m (or kv), "
        "smollm2-360m, smollm2-1.7b, smolvlm-256m and embeddings name the shipped ones; auto takes what the given "
        "store or memory was made with, or else smolvlm-256m for images and kv for text",
        "auto",
    )
    dtype: str | None = option("of the frozen model (default: float32 on a CPU, else its own)", choices=DTYPES)
    weight_bits: int | None = option("round the decoder's weights, for speed on a CPU (default: exact)", choices=(8,))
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
