"""The chance that an answer is right: a logistic model over the reader's probabilities and the check of its quote.

Which signs there are depends on the checkpoint and the language, so each set of them has its own weights.
`python -m benchmarks.pic.confidence` fits them.
"""

import json
import math
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ...model.answer_text import AnswerText
from ...model.modeling_pic import PicCompressorModel
from ..documents import Segment
from ..encoders import is_latin
from ..terms import count_terms
from .questions import MEASURE, Question

Signs = dict[str, float]

WEIGHTS_FILE = Path(__file__).with_name("confidence.json")
MIN_CONFIDENCE = 0.5
MAX_NAMES = 8
NUMBER = (
    r"\d|\b(no|none|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+(teen|ty)|hundred|thousand"
    r"|million|billion|half|dozen|once|twice|every|an? (second|minute|hour|day|week|month|year)|free|\w+ly)\b"
)
KINDS = {  # what a question asks for, and what an answer of that kind has
    re.compile(asks, re.IGNORECASE): re.compile(gives, re.IGNORECASE)
    for asks, gives in {
        rf"\b({MEASURE}|(what|which) (version|number|percentage))\b": NUMBER,
        r"\b(what|which) (year|date)\b": r"\d\d|[^\W\d]{3}",
        r"\b(phone|fax) number\b": r"(\d\D{0,2}){5}",
        r"^\W*who\b": r"[^\W\d]",
    }.items()
}
# Within a sentence, a word with a capital, or an identifier such as HTTP/3 or max_retries.
NAME = re.compile(r"(?<=[\w,] )(?:[A-Za-z]+(?:/\d|_\w+)|[A-Z]{2,}|[A-Z][a-z]+)")


def reader_signs(model: PicCompressorModel, question: Question, span: AnswerText, agrees: bool | None = None) -> Signs:
    """Where a sentence is wanted, `agrees` says whether the reader began the one that the ranking puts first."""
    echoes = count_terms(span).keys() <= count_terms(question.text).keys() and " or " not in question.text
    is_other_kind = any(asks.search(question.text) and not gives.search(span) for asks, gives in KINDS.items())
    is_span = agrees is None
    signs = {
        "span_probability": is_span * math.exp(span.log_probability),
        "misfit": float(is_span and (echoes or is_other_kind)),
        "sentence": float(not is_span),
        "agreement": float(bool(agrees)),
    }
    can_decline = model.answer_adapter is not None and is_latin(question.text)  # adapters learn it in English
    return signs | ({"decline_probability": span.decline_probability} if can_decline else {})


def quote_signs(question: Question, quoted: str, segment: Segment, ranker_logit: float | None) -> Signs:
    """`quoted` is from the document of `segment`. `ranker_logit` is the cross-encoder's, if it has read that."""
    asked = count_terms(question.text, pairs=False).keys() or count_terms(question.topic, pairs=False).keys()
    names = [name.lower() for name in NAME.findall(question.text)[:MAX_NAMES]]
    document = f"{segment.title} {segment.document.text}".lower() if names else ""
    signs = {
        "shared_terms": len(asked & count_terms(quoted).keys()) / max(len(asked), 1),
        "unknown_name": float(any(not re.search(f"{name}(?<![a-z]{name})", document) for name in names)),
    }
    return signs | ({} if ranker_logit is None else {"ranker": max(min(ranker_logit / 8, 1), -1)})


def confidence(signs: Signs) -> float:
    # The cross-encoder scores a question in wholly other words low even where the quote answers it. A reader that has
    # learned to decline is then the better judge of its own span.
    if signs.get("shared_terms") == 0 and "decline_probability" in signs and not signs["sentence"]:
        signs = {name: value for name, value in signs.items() if name != "ranker"}
    weights = _weights()[view(signs)]
    logit = weights["bias"] + sum(weights[name] * value for name, value in signs.items())
    return 1 / (1 + math.exp(-logit))


def view(names: Iterable[str]) -> str:
    return " ".join(sorted(names))


@cache
def _weights() -> dict[str, dict[str, float]]:
    fitted = json.loads(WEIGHTS_FILE.read_bytes())["weights"]
    return {view(weights.keys() - {"bias"}): weights for weights in fitted}
