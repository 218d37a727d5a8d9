"""SQuAD's F1 and exact match as an `evaluate` metric that needs no download."""

import re
import string
import unicodedata
from collections import Counter

import datasets
import evaluate

ARTICLES = re.compile(r"\b(?:a|an|the)\b")
CHINESE = re.compile(r"[\u3400-\u9fff]")


def words(answer: str) -> list[str]:
    """Lower case, without punctuation or articles. Each Chinese character counts as a word, as in MLQA."""
    text = "".join(c for c in answer.lower() if c not in string.punctuation)
    if CHINESE.search(text):
        text = CHINESE.sub(r" \g<0> ", "".join(c for c in text if not unicodedata.category(c).startswith("P")))
    return ARTICLES.sub(" ", text).split()


def overlap(predicted: list[str], reference: list[str]) -> float:
    shared = (Counter(predicted) & Counter(reference)).total()
    return 2 * shared / (len(predicted) + len(reference)) if shared else 0.0


class AnswerMatch(evaluate.Metric):
    """Gives each question's scores, from 0 to 100, against the best of its references."""

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="Word overlap (F1) and exact match between predicted and reference answers.",
            citation="Rajpurkar et al. 2016, SQuAD",
            features=datasets.Features({"predictions": text, "references": datasets.Sequence(text)}),
        )

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, list[float]]:
        pairs = [(words(p), [words(r) for r in refs]) for p, refs in zip(predictions, references, strict=True)]
        return {
            "f1": [100 * max(overlap(predicted, r) for r in refs) for predicted, refs in pairs],
            "exact_match": [100.0 * (predicted in refs) for predicted, refs in pairs],
        }
