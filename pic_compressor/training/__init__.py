"""Training a compressor: examples for each objective, and the trainer."""

from ..calibration.focus_heads import find_focus_heads
from .answer_stream import AnswerSources, AnswerStream
from .declining import fit_decline_threshold
from .examples import (
    Mix,
    PicCollator,
    dialogue_examples,
    distillation_examples,
    pretraining_examples,
    qa_examples,
    quiz_examples,
    sample_examples,
)
from .pictures import look_at, picture_examples
from .preparation import add_answer_adapter, copy_answer_adapter, copy_prompt, estimate, fit_rarity, train_prompt
from .replies import add_replies, question_examples
from .salience import fit_salience
from .stream import ExampleStream
from .trainer import PicTrainer

__all__ = [
    "AnswerSources",
    "AnswerStream",
    "ExampleStream",
    "Mix",
    "PicCollator",
    "PicTrainer",
    "add_answer_adapter",
    "add_replies",
    "copy_answer_adapter",
    "copy_prompt",
    "dialogue_examples",
    "distillation_examples",
    "estimate",
    "find_focus_heads",
    "fit_decline_threshold",
    "fit_rarity",
    "fit_salience",
    "look_at",
    "picture_examples",
    "pretraining_examples",
    "qa_examples",
    "question_examples",
    "quiz_examples",
    "sample_examples",
    "train_prompt",
]
