"""How `ask` reads long memories: a few excerpts where they settle the question, and more or all where they don't."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from tqdm.auto import tqdm

from .answer_text import AnswerText
from .attention.packing import batches
from .excerpts import Place, count_tokens, cut_context, memories_in
from .focus import all_places, best_places, peaks, score_places
from .inputs.layout import Content
from .question_kinds import Kind, for_one_item, kind_of

if TYPE_CHECKING:
    from .answering import Asker

WIDER = 12  # at most, excerpts that are tried before a question is declined
WIDER_MARGIN = 7.0  # their scores are within this of the best
RIVAL_MARGIN = 4.0  # an excerpt whose score is within this of the best may hold an item of a list
SURE = 0.25  # among many tries, an answer counts only if declining is less likely than this
FOCUS_WEIGHT = 0.5  # of an excerpt's score, beside its answer's log-probability
SERIES = 3  # this many rivals with different answers are facts of one kind, not one fact
STEP_TRIES = 32


@dataclass(frozen=True)
class Finding:
    place: Place
    answer: AnswerText

    @property
    def evidence(self) -> float:
        return self.answer.log_probability + FOCUS_WEIGHT * self.place.score

    @property
    def is_sure(self) -> bool:
        return self.answer.decline_probability < SURE


@dataclass(frozen=True)
class LongReading:
    asker: "Asker"
    context: Sequence[Content]

    def answer(self, questions: Sequence[str]) -> list[AnswerText]:
        if self.asker.instruction is not None:
            return self._read_whole(questions)
        if self.asker.is_adapted:
            return list(map(self.asker.stream, self._search(questions)))
        # Without an adapter the reader never says that an excerpt lacks the answer, so there is one reading.
        facts = [text for text in questions if kind_of(text) is Kind.FACT]
        others = [text for text in questions if kind_of(text) is not Kind.FACT]
        jobs = [([text], self._cut(best_places(scores))) for text, scores in self._scored(facts)]
        answers = iter(self.asker.read(jobs)), iter(self._read_whole(others) if others else ())
        return [next(answers[kind_of(text) is not Kind.FACT]) for text in questions]

    def _scored(self, questions: Sequence[str]) -> list[tuple[str, Tensor]]:
        if not questions:
            return []
        model = self.asker.model
        prompts = list(map(model.layout.question, questions))
        scores = score_places(model.reader, model.config.focus_heads or (), memories_in(self.context), prompts)
        return list(zip(questions, scores, strict=True))

    def _cut(self, places: Sequence[Place]) -> list[Content]:
        return cut_context(self.context, places).context

    def _read_whole(self, questions: Sequence[str]) -> list[AnswerText]:
        """At once if it fits the window. Otherwise in parts, and then from the parts' answers."""
        memories, room = memories_in(self.context), self.asker.room(questions, self.context)
        if sum(map(len, memories)) <= room or room < 2 * len(memories):  # the second is refused, with its sizes
            return self.asker.read([(questions, self.context)])
        size = math.floor(room // 2 * min(memory.num_tokens / len(memory) for memory in memories))
        reader, notes = self.asker.quietly(decline=True), []
        for start in tqdm(range(0, count_tokens(memories), size), desc="Reading", delay=1, leave=False, disable=None):
            notes.append(reader.read([(questions, self._cut([Place(start, start + size)]))]))
        jobs = [([text], [part[at] for part in notes if part[at]]) for at, text in enumerate(questions)]
        return self.asker.read(jobs)

    def _search(self, questions: Sequence[str]) -> list[AnswerText]:
        """An answer adapter picks the right excerpt better by reading each alone than by reading them as one."""
        scored = self._scored(questions)
        first_tries = [
            (text, best_places(scores)) if kind_of(text) is Kind.FACT else (for_one_item(text), all_places(scores))
            for text, scores in scored
        ]
        answers = [
            self._surest(findings) if kind_of(text) is Kind.FACT else self._gather(text, findings, float(scores.max()))
            for (text, scores), findings in zip(scored, self._try_each(first_tries), strict=True)
        ]
        open_facts = [at for at, text in enumerate(questions) if not answers[at] and kind_of(text) is Kind.FACT]
        second_tries = [(text, _wider_places(scores)) for text, scores in (scored[at] for at in open_facts)]
        for at, findings in zip(open_facts, self._try_each(second_tries), strict=True):
            answers[at] = self._surest([finding for finding in findings if finding.is_sure])
        return [
            answer if answer or self.asker.decline else self._read(text, peaks(scores, 1), decline=False)
            for (text, scores), answer in zip(scored, answers, strict=True)
        ]

    def _read(self, question: str, places: Sequence[Place], decline: bool = True) -> AnswerText:
        return self.asker.quietly(decline).read([([question], self._cut(places))])[0]

    def _try_each(self, tries: Sequence[tuple[str, Sequence[Place]]]) -> list[list[Finding]]:
        """For each question, those of its excerpts that give an answer when they are read alone.

        Questions that try the same excerpt share one reading of it.
        """
        askers: dict[Place, list[str]] = defaultdict(list)
        for question, places in tries:
            for place in places:
                askers[Place(place.start, place.end)].append(question)
        reader, excerpts, answers = self.asker.quietly(decline=True), list(askers.items()), []
        steps = batches([len(questions) for _, questions in excerpts], STEP_TRIES)
        for step in tqdm(steps, desc="Reading", delay=1, leave=False, disable=None):
            answers += reader.read([(questions, self._cut([place])) for place, questions in excerpts[step]])
        asked = [(question, place.start, place.end) for place, questions in excerpts for question in questions]
        found = dict(zip(asked, answers, strict=True))
        return [
            [Finding(place, answer) for place in places if (answer := found[question, place.start, place.end])]
            for question, places in tries
        ]

    @staticmethod
    def _surest(findings: Sequence[Finding]) -> AnswerText:
        if not findings:
            return AnswerText(decline_probability=1.0)
        return max(findings, key=lambda finding: finding.evidence).answer

    def _gather(self, question: str, findings: Sequence[Finding], best_score: float) -> AnswerText:
        """One answer from those of all the excerpts, which come in the text's order."""
        kind = kind_of(question)
        rivals = [found for found in findings if found.is_sure and found.place.score >= best_score - RIVAL_MARGIN]
        answers = {finding.answer.casefold(): finding.answer for finding in rivals}
        # An excerpt's edge may cut an answer that its neighbour has whole.
        distinct = [
            answer for key, answer in answers.items() if sum(f" {key} " in f" {other} " for other in answers) == 1
        ]
        if kind is Kind.LIST and len(distinct) > 1:
            return AnswerText(
                ", ".join(distinct),
                is_cut=any(answer.is_cut for answer in distinct),
                log_probability=sum(answer.log_probability for answer in distinct),
                decline_probability=max(answer.decline_probability for answer in distinct),
            )
        if kind is Kind.COMPARISON and len(distinct) > 1:
            return self._read(question, [finding.place for finding in rivals][:WIDER])
        if len(distinct) < SERIES:
            return self._surest([found for found in findings if found.place.score >= best_score - WIDER_MARGIN])
        if kind is Kind.COUNT:  # no excerpt states it, and the reader copies: it cannot count
            return AnswerText(decline_probability=1.0)
        if all(answer.isdecimal() for answer in distinct):
            distinct.sort(key=int)
        return distinct[0 if kind is Kind.FIRST else -1]


def _wider_places(scores: Tensor) -> list[Place]:
    """The next best, after `best_places`."""
    return [p for p in peaks(scores, WIDER)[len(best_places(scores)) :] if p.score >= scores.max() - WIDER_MARGIN]
