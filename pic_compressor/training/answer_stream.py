"""The examples of the `answers` objective, which trains the answer adapter and, with it, the compressor."""

import random
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from torch.utils.data import Dataset

from ..data import Passage, Question
from ..model.modeling_pic import PicCompressorModel
from .declining import unanswered
from .examples import AS_TEXT, Branch, Example, Mix, answer_ids, example, with_branches
from .lookups import Table, table_passage, with_series
from .objective import TrainingText
from .quizzes import Planter, gap_questions
from .replies import REQUESTS
from .sentence_questions import sentence_questions, sentences
from .stream import random_excerpt

TRIES = 100
QUESTIONS = 7  # at most, for each passage
ANSWER_TOKENS = 56  # a question with a longer answer is left out
PARAGRAPH_CHARACTERS = 750
NEIGHBOURS = 3  # on either side, whose questions a passage should decline
# Shares of the examples, or of the questions.
DECLINED = 0.17
SWAPPED = 0.3
WRAPPED = 0.1
CASUAL = 0.12
EXCERPTS = 0.12
FINAL = 0.07  # the last examples have memories as they are in use: soft gates flatter them
MOST_EVEN_RATIO = 16
EXCERPT_CHARACTERS = 520
EXCERPT_MARGIN = 60  # an answer that is closer than this to an excerpt's edge is neither asked for nor declined
PLAIN_TOKENS = 110  # of the distilled branches
BRANCH_TOKENS = 22
QUOTATIONS = CHAT_TURNS = 3  # at most


@dataclass
class AnswerSources:
    """What the examples are made from.

    Attributes:
        question_sets: passages with questions, with neighbours side by side.
        texts: unlabelled sets, for questions that are made by rule. By default they are the first passages' own.
        tables: for lookups. Made-up records are used too.
        shares: of the examples: one for each set of questions, then one for the texts, and one for the tables.
    """

    question_sets: Sequence[Sequence[Passage]]
    texts: Sequence[Sequence[str]] = ()
    tables: Sequence[Table] = ()
    shares: Sequence[float] = ()

    def __post_init__(self) -> None:
        if not self.question_sets or not all(self.question_sets):
            raise ValueError("The answers objective needs passages with questions.")
        count = len(self.question_sets)
        self.texts = self.texts or [[passage.text for passage in self.question_sets[0]]]
        self.shares = self.shares or [*[70 / count] * count, 18, 12]
        if len(self.shares) != count + 2 or min(self.shares) < 0 or not sum(self.shares) > 0:
            raise ValueError(
                f"shares are those of each set of questions, of the texts and of the tables: {count + 2} numbers "
                f"from 0 up, not {list(self.shares)}."
            )


@dataclass
class _Reading:
    """Passages to be read together, questions on other passages near them, and the text that follows them."""

    passages: list[Passage]
    nearby: list[Question]
    following: str = ""


class AnswerStream(Dataset[Example]):
    """`length` examples, each made from its number. Some questions have no answer, and are to be declined.

    Where the compressor learns, some examples also distil the frozen decoder's reading of the text, without the
    adapter, which keeps memories good for `generate`.

    Args:
        mix: as for `qa_examples`. A ratio of 0 reads the text.

    Example:
        >>> add_answer_adapter(model)
        >>> examples = AnswerStream(model, AnswerSources([passages]), Mix([4, 16, 0], [1, 1, 3]), length=10_000)
    """

    def __init__(self, model: PicCompressorModel, sources: AnswerSources, mix: Mix, length: int) -> None:
        self.model, self.sources, self.mix, self.length = model, sources, mix, length
        self.planter = Planter([passage.text for passage in sources.question_sets[0]], random.Random())
        self.text_sizes = [list(map(len, texts)) for texts in sources.texts]
        self.trains_compressor = any(parameter.requires_grad for parameter in model.compressor.parameters())

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < self.length:
            raise IndexError(index)
        rng = self.planter.rng = random.Random(f"{self.mix.seed} {index}")
        (source,) = rng.choices(range(len(self.sources.shares)), self.sources.shares)
        is_final = not self.trains_compressor or index >= (1 - FINAL) * self.length
        for _ in range(TRIES):
            reading = self._draw(source, rng.choice(self.mix.group_sizes), rng)
            if made := self._example(reading, is_final, rng):
                return made
        raise ValueError("No question could be made: the texts are too short, or the answers too long.")

    def _draw(self, source: int, size: int, rng: random.Random) -> _Reading:
        sets = self.sources.question_sets
        if source > len(sets):
            return _Reading([table_passage(self.sources.tables, self.planter)], [])
        reading = self._from_questions(sets[source], size, rng) if source < len(sets) else self._from_text(size, rng)
        for at, passage in enumerate(reading.passages):
            passage = self.planter.swap(passage) if rng.random() < SWAPPED else passage
            if rng.random() < self.mix.planted:
                passage = self.planter(passage) if rng.random() < 0.5 else with_series(passage, self.planter)
            if rng.random() < WRAPPED and "\n" not in passage.text:
                lines = textwrap.wrap(passage.text, rng.randint(60, 90), break_long_words=False, break_on_hyphens=False)
                passage = Passage("\n".join(lines), passage.questions)
            reading.passages[at] = passage
        return reading

    def _from_questions(self, passages: Sequence[Passage], size: int, rng: random.Random) -> _Reading:
        first = rng.randrange(len(passages))
        around = [*passages[max(first - NEIGHBOURS, 0) : first], *passages[first + size : first + size + NEIGHBOURS]]
        chosen = [Passage(p.text, rng.sample(p.questions, len(p.questions))) for p in passages[first : first + size]]
        return _Reading(rng.sample(chosen, len(chosen)), [q for passage in around for q in passage.questions])

    def _from_text(self, size: int, rng: random.Random) -> _Reading:
        number, length = rng.randrange(len(self.sources.texts)), size * PARAGRAPH_CHARACTERS
        text = random_excerpt(self.sources.texts[number], self.text_sizes[number], length + PARAGRAPH_CHARACTERS, rng)
        end = text.rfind(" ", 0, length) if len(text) > length else len(text)
        text, following = text[:end].strip(), text[end:]
        questions = sentence_questions(text, 3 * size, rng)
        questions += gap_questions(text, size, rng) if questions or rng.random() < 0.3 else []
        return _Reading([Passage(text, questions)], sentence_questions(following, 2, rng), following)

    def _example(self, reading: _Reading, is_final: bool, rng: random.Random) -> Example | None:
        model, ratio = self.model, rng.choice(self.mix.ratios)
        texts = [passage.text for passage in reading.passages]
        whole = "\n\n".join(texts)
        limit = QUESTIONS * max(len(texts), len(whole) // PARAGRAPH_CHARACTERS) // len(texts)
        questions = [question for passage in reading.passages for question in passage.questions[:limit]]
        if not questions:
            return None
        characters = None
        can_be_cut = ratio != AS_TEXT and model.config.focus_heads and len(whole) > EXCERPT_CHARACTERS * 1.3
        if can_be_cut and reading.nearby and rng.random() < EXCERPTS:
            start = rng.randrange(len(whole) - EXCERPT_CHARACTERS)
            characters = range(start, start + EXCERPT_CHARACTERS)
            questions, is_final = _within(whole, characters, questions), True
        else:
            absent = unanswered(whole, reading.nearby)
            count = int(len(questions) * DECLINED / (1 - DECLINED) + rng.random())
            questions += rng.sample(absent, min(count, len(absent)))
        branches = self._question_branches(questions, rng)
        if not branches:
            return None
        even = model.config.form == "selected" and ratio <= MOST_EVEN_RATIO and rng.random() < self.mix.even
        even &= self.trains_compressor and not characters
        parts = [whole] if characters or ratio == AS_TEXT or rng.random() < 0.5 else texts
        context = [
            TrainingText(
                **vars(model.source_layout.tokenize(text)), even=even, is_final=is_final, characters=characters
            )
            for text in parts
        ]
        row = example(parts if ratio == AS_TEXT else context, ratio, model.question_tree(["?"]).stem, branches)
        if ratio == AS_TEXT or is_final or len(texts) > 2 or rng.random() >= self.mix.plain:
            return row
        return with_branches(row, self._plain_branches(whole, reading.following, questions, rng), are_plain=True)

    def _question_branches(self, questions: list[Question], rng: random.Random) -> list[Branch]:
        asked = [q.text.lower().rstrip("?") or q.text if rng.random() < CASUAL else q.text for q in questions]
        answers = [answer_ids(self.model, question.answers[0]) for question in questions]
        pairs = zip(self.model.question_tree(asked).branches, answers, strict=True)
        return [(given, answer) for given, answer in pairs if len(answer) <= ANSWER_TOKENS]

    def _plain_branches(self, text: str, following: str, questions: list[Question], rng: random.Random) -> list[Branch]:
        """The text's continuation, quotations from it, and chat turns about it. The teacher scores every reply."""
        layout, found = self.model.layout, sentences(text)
        gap, continuation = layout.ids("\n\n"), layout.ids(following)
        branches = [(continuation[:1], continuation[1 : 2 * BRANCH_TOKENS])] if continuation[1:] else []
        starts = [0, *(mark.end() for mark in re.finditer(r"\n|[.;] ", text[:-2]))]
        quotations = [layout.ids(text[start:][: 8 * BRANCH_TOKENS]) for start in starts]
        choices = [(gap + ids[:1], ids[1:BRANCH_TOKENS]) for ids in quotations if ids[1:]]
        choices = rng.sample(choices, min(len(choices), QUOTATIONS))
        turns = [(rng.choice(REQUESTS), rng.choice(found))] if found else []
        for question in questions:
            if answer := question.answers[0]:
                holding = [sentence for sentence in found if answer in sentence]
                turns.append((question.text, rng.choice(holding or [f"It is {answer}."])))
        for request, reply in rng.sample(turns, min(len(turns), CHAT_TURNS)):
            choices.append((gap + layout.ids(request) + layout.turn_end, layout.ids(reply)[:BRANCH_TOKENS]))
        for branch in rng.sample(choices, len(choices)):
            if sum(len(given) + len(scored) for given, scored in branches) < PLAIN_TOKENS:
                branches.append(branch)
        return branches


def _within(text: str, characters: range, questions: list[Question]) -> list[Question]:
    """The questions as an excerpt can answer them."""
    flat = text.replace("\n", " ")
    start, stop = characters.start, characters.stop
    inner = flat[start + EXCERPT_MARGIN * bool(start) : stop - EXCERPT_MARGIN // 2]
    outer = flat[max(start - EXCERPT_MARGIN, 0) : stop + EXCERPT_MARGIN]
    kept = [q for q in questions if q.answers[0] in inner and flat.count(q.answers[0]) == 1]
    lost = [Question(q.text, [""]) for q in questions if q.answers[0] in flat and q.answers[0] not in outer]
    return kept + lost[: 1 + len(kept) // 4] if kept else []
