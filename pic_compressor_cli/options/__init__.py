"""Every command's options, declared once: each field is a flag and, for `train`, a key of a recipe."""

from .common import DataOptions, ModelOptions
from .documents import (
    AskOptions,
    ChatOptions,
    CompressOptions,
    IndexOptions,
    InspectOptions,
    SummarizeOptions,
)
from .serving import ExportOptions, ServeOptions
from .training import EvaluateOptions, TrainOptions

COMMANDS: dict[str, type] = {
    "compress": CompressOptions,
    "ask": AskOptions,
    "index": IndexOptions,
    "chat": ChatOptions,
    "summarize": SummarizeOptions,
    "serve": ServeOptions,
    "export": ExportOptions,
    "inspect": InspectOptions,
    "train": TrainOptions,
    "evaluate": EvaluateOptions,
}

__all__ = [
    "AskOptions",
    "COMMANDS",
    "ChatOptions",
    "CompressOptions",
    "DataOptions",
    "EvaluateOptions",
    "ExportOptions",
    "IndexOptions",
    "InspectOptions",
    "ModelOptions",
    "ServeOptions",
    "SummarizeOptions",
    "TrainOptions",
]
