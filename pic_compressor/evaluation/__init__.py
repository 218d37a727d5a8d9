"""Measures a memory beside its controls: by answers where there are questions, by divergence where there are none."""

from .answers import default_cache, evaluate_answers, join_passages, sample_passages
from .divergence import evaluate_divergence

__all__ = ["default_cache", "evaluate_answers", "evaluate_divergence", "join_passages", "sample_passages"]
