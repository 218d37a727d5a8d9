"""Questions that a passage does not answer, and the threshold above which `ask` declines them."""

import random
from collections.abc import Sequence

import numpy as np

from ..data import Passage, Question
from ..model.modeling_pic import PicCompressorModel

DECLINED_SHARE = 0.88  # of held-out questions on a neighbouring passage
THRESHOLDS = 0.15, 0.85  # beyond these, a weak adapter would decline nearly everything, or nothing
FITTED_PASSAGES = 60
SHORT_ANSWER_WORDS = 5


def unanswered(text: str, questions: Sequence[Question]) -> list[Question]:
    """Those of another passage's `questions` whose answers `text` lacks, each with an empty answer."""
    words = " ".join(text.lower().split())
    absent = [q for q in questions if not any(_is_told(answer.lower(), words) for answer in q.answers)]
    return [Question(question.text, [""]) for question in absent]


def _is_told(answer: str, text: str) -> bool:
    """A short answer may stand there in other words, around its longest one."""
    words = answer.split()
    return answer in text or (len(words) <= SHORT_ANSWER_WORDS and max(words, key=len, default="") in text)


def fit_decline_threshold(model: PicCompressorModel, passages: Sequence[Passage], seed: int = 0) -> float:
    """Set `config.decline_threshold`, so that `ask` declines most questions about a neighbouring passage.

    Args:
        passages: held out from training, with neighbours side by side.

    Example:
        >>> fit_decline_threshold(model.eval(), held_out)
    """
    pairs = zip(passages, passages[1:], strict=False)
    cases = [
        Passage(first.text, asked) for first, second in pairs if (asked := unanswered(first.text, second.questions))
    ]
    cases = random.Random(seed).sample(cases, min(len(cases), FITTED_PASSAGES))
    if cases:
        questions = [[question.text for question in case.questions] for case in cases]
        answers = model.ask_many(questions, model.compress([case.text for case in cases]), 1, focus=False)
        quantile = np.quantile([answer.decline_probability for row in answers for answer in row], 1 - DECLINED_SHARE)
        model.config.decline_threshold = round(float(np.clip(quantile, *THRESHOLDS)), 2)
    return model.config.decline_threshold
