"""Answers from saved memories and images, which have no text to check an answer against, or to quote."""

from collections.abc import Sequence
from typing import Any

from ..model.modeling_pic import PicCompressorModel
from ..store import Answer
from ..store.answers.answer import NOT_SURE
from ..store.answers.confidence import MIN_CONFIDENCE, confidence, reader_signs
from ..store.answers.questions import BARE_YES_OR_NO, Form, Question

IN_FULL = "Answer with the full sentence that settles the question."


def answer_unquoted(
    model: PicCompressorModel,
    question: str,
    context: Sequence[Any],
    max_new_tokens: int | None = None,
    instruction: str | None = None,
    *,
    focus: bool = True,
    min_confidence: float = MIN_CONFIDENCE,
) -> Answer:
    """`model.ask`, as an `Answer`. Only through an answer adapter has it a confidence, which is the reader's alone."""
    text = model.ask(question, context, max_new_tokens, instruction, focus, decline=min_confidence > 0)
    if instruction is None and BARE_YES_OR_NO.fullmatch(text):  # from so small a model, that is little more than a coin
        answer = answer_unquoted(model, question, context, max_new_tokens, IN_FULL, focus=focus)
        return Answer(NOT_SURE, declined=True) if BARE_YES_OR_NO.fullmatch(answer.text) else answer
    asked, chance = Question(question), None
    signs = reader_signs(model, asked, text, agrees=None if asked.form is Form.SPAN else False)
    if instruction is None and "decline_probability" in signs:
        chance = confidence(signs) if text else 0.0
    if not text or (chance is not None and chance < min_confidence):
        return Answer(NOT_SURE, confidence=chance, declined=True)
    return Answer(str(text), confidence=chance, is_cut=text.is_cut)
