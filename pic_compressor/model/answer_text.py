"""An answer as it is decoded: where it ends, how sure the reader is of it, and whether the reader declines."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor
from transformers import LogitsProcessor, StoppingCriteria

NEXT_QUESTION = r"\n\s*Question:"
BLANK_LINE = r"\n[^\S\n]*\n"
ASKS_FOR_QUESTIONS = re.compile(r"questions|quiz|\bask|Question:", re.IGNORECASE)
QUOTE = re.compile(r'(?<!\\)"')
BEFORE_OPENING = " \t\n([{=<,:/"


class AnswerText(str):
    """What `ask` returns: a text, which is empty if the reader found no answer.

    Attributes:
        is_cut: whether it reached `max_new_tokens` before its end.
        log_probability: of its tokens and its end, under the reader, before any constraint of the caller's.
        decline_probability: with which the reader would have ended at once.
    """

    is_cut: bool
    log_probability: float
    decline_probability: float

    def __new__(
        cls, text: str = "", is_cut: bool = False, log_probability: float = 0.0, decline_probability: float = 0.0
    ) -> Self:
        answer = super().__new__(cls, text)
        answer.is_cut, answer.log_probability, answer.decline_probability = is_cut, log_probability, decline_probability
        return answer

    @property
    def declined(self) -> bool:
        return not self


def closing_quote(text: str) -> tuple[int | None, bool]:
    """Where the quotation that opened before `text` ends, and whether more text could not change that.

    Quotes within it come in pairs. One between a digit and a space may be a mark for inches, so a later one wins.
    """
    is_nested, doubtful = False, None
    for quote in QUOTE.finditer(text):
        before, after = text[quote.start() - 1 : quote.start()], text[quote.end() : quote.end() + 1]
        if is_nested:
            is_nested = False
        elif after.strip() and (before in BEFORE_OPENING or after.isalnum()):
            if doubtful is not None:  # the decoder has gone on to quote something else
                return doubtful, True
            is_nested = True
        elif before.isdigit() and after in ("", " "):
            doubtful = quote.start()
        else:
            return quote.start(), bool(after)
    return doubtful, False


class AnswerEnd(StoppingCriteria):
    """Ends an answer before the decoder asks itself another question, and a short one at a blank line.

    If the prompt has opened a quotation, its closing quote ends the answer. An `instruction` may rightly get many
    paragraphs, and one that asks for questions gets them.
    """

    def __init__(self, decode: Callable[[list[int]], str], instruction: str | None, is_quoted: bool = False) -> None:
        self.decode, self.is_quoted = decode, is_quoted and instruction is None
        if instruction is None:
            self.end = re.compile(f"{NEXT_QUESTION}|{BLANK_LINE}")
        else:
            self.end = re.compile("(?!)" if ASKS_FOR_QUESTIONS.search(instruction) else NEXT_QUESTION)

    def split(self, ids: list[int]) -> tuple[str, bool]:
        """The answer within `ids`, and whether its end is among them."""
        text, *rest = self.end.split(self.decode(ids).lstrip(), maxsplit=1)
        end, is_final = closing_quote(text) if self.is_quoted else (None, False)
        return text[:end].rstrip(), is_final or bool(rest)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return torch.tensor([self.split(row)[1] for row in input_ids.tolist()], device=input_ids.device)


class ReaderScores(LogitsProcessor):
    """Changes nothing, and notes the reader's log-probability of every beginning of an answer, in any beam."""

    def __init__(self, questions: int, stop_ids: Collection[int]) -> None:
        self.questions, self.stop_ids = questions, sorted(stop_ids)
        # Each is keyed by the question's number, followed by the tokens written so far.
        self.written: dict[tuple[int, ...], float] = {}
        self.stopping: dict[tuple[int, ...], float] = {}
        self.following: dict[tuple[int, ...], Tensor] = {}  # of the latest step alone

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        log_probabilities, beams = scores.log_softmax(dim=-1), len(input_ids) // self.questions
        keys = [(row // beams, *ids) for row, ids in enumerate(input_ids.tolist())]
        for key in keys:
            if (before := self.following.get(key[:-1])) is not None:
                self.written[key] = self.written.get(key[:-1], 0.0) + float(before[key[-1]])
        self.stopping.update(zip(keys, log_probabilities[:, self.stop_ids].logsumexp(dim=1).tolist(), strict=True))
        self.following = dict(zip(keys, log_probabilities, strict=True))
        return scores

    def decline_probability(self, question: int) -> float:
        return math.exp(self.stopping[(question,)])

    def log_probability(self, question: int, ids: list[int], has_stop_token: bool) -> float:
        """Where no stop token ended the answer, its last token is not counted: that is the mark that did."""
        key = (question, *ids)
        if has_stop_token and key in self.stopping:
            return self.written.get(key, 0.0) + self.stopping[key]
        return self.written.get(key[:-1], 0.0)


class Decline(LogitsProcessor):
    """At the first step, ends the answers that are declined with more than `threshold`, and lets no other end."""

    def __init__(self, reader: ReaderScores, threshold: float) -> None:
        self.reader, self.threshold = reader, threshold

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1]:
            return scores
        is_stop = torch.zeros_like(scores[0], dtype=torch.bool)
        is_stop[self.reader.stop_ids] = True
        flags = [self.reader.decline_probability(at) > self.threshold for at in range(self.reader.questions)]
        declines = torch.tensor(flags, device=scores.device).repeat_interleave(len(scores) // len(flags))
        answers = scores.masked_fill(is_stop, -torch.inf)
        declines |= answers.amax(dim=1).isinf()  # the caller's constraint allows no word
        return torch.where(declines[:, None], torch.where(is_stop, 0.0, -torch.inf), answers)
