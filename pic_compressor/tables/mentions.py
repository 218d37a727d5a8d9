"""Finds the runs of a question's words that name a table's columns and cells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .index import Index, Key, Places
from .vocabulary import ASKING, FILLERS, OPERATIONS, RELATIONS, likeness, spellings
from .words import MONTHS, STOP_WORDS, find_words, fold, has_digit

MAX_NAME_WORDS = 12
CELL_WORDS = 6  # a word without a digit stands for a cell of at most so many
IN_NAMES = frozenset(["of", "the", "in"])  # as in "the price of the unit"


class Question:
    """A question's words, with what its capitals, quotes and hyphens say of them."""

    def __init__(self, text: str) -> None:
        self.text = fold(text, keep_case=True)
        folded = fold(text)
        self.text = self.text if len(self.text) == len(folded) else folded
        self.spans = find_words(folded)
        self.words = tuple(word.text for word in self.spans)
        self.asking = next((n for n in range(len(self.words)) if self._asks(n)), -1)

    def _asks(self, number: int) -> bool:
        """Whether this is a question word, as the "where" of "the price where stock is 5" is not."""
        word, following = (*self.words[number:], "")[:2]
        if word not in ("where", "when", "whose") or "," in self.before(number):
            return word in ASKING
        opens = not number or self.words[number - 1] in ("me", "know", "out", "since", "until")
        return opens or following in ("", "is", "was", "did", "does", "will")

    def written(self, start: int, end: int) -> str:
        return self.text[self.spans[start].start : self.spans[end - 1].end]

    def before(self, number: int) -> str:
        """The characters between this word and the one before."""
        if not 0 < number < len(self.words):
            return " "
        return self.text[self.spans[number - 1].end : self.spans[number].start]

    def splits_id(self, number: int) -> bool:
        """Whether an edge before this word would cut an id such as `ORD-17` or `DB_PORT`."""
        joint = self.before(number)
        return joint in ("_", "@", ".") or (joint == "-" and has_digit("".join(self.words[number - 1 : number + 1])))

    def joins_name(self, number: int) -> bool:
        """Whether this word and the one before are parts of one id or name."""
        if number >= len(self.words):
            return False
        is_name = self.before(number) in (" ", "-") and self.is_marked(number - 1) and self.is_marked(number)
        return is_name or self.splits_id(number)

    def is_marked(self, number: int) -> bool:
        """Whether this word is written as a value is: with a digit, a capital in mid-sentence, or an opening quote."""
        word = self.written(number, number + 1)
        is_capital = word[0].isupper() and word != "I" and not re.search(r"[.?!] ", self.before(number))
        is_quoted = re.search(r"""\s["'“‘`]""", self.before(number)) is not None
        return has_digit(word) or is_quoted or (is_capital and number > 0 and not self.text.isupper())


@dataclass(eq=False)
class Mention:
    start: int
    end: int

    @property
    def numbers(self) -> range:
        return range(self.start, self.end)


@dataclass(eq=False)
class Name(Mention):
    """Words that name a column, or several equally well. `likeness` is 1 for all of its name as it is written."""

    columns: list[int]
    likeness: float


@dataclass(eq=False)
class Value(Mention):
    """Words that are all of some cells, or a part of some."""

    whole: Places
    partial: Places = field(default_factory=dict)

    @property
    def columns(self) -> set[int]:
        return {*self.whole, *self.partial}

    def keep(self, columns: set[int]) -> None:
        self.whole = {column: rows for column, rows in self.whole.items() if column in columns}
        self.partial = {column: rows for column, rows in self.partial.items() if column in columns}


def find_mentions(question: Question, index: Index) -> tuple[list[Name], list[Value]]:
    """No two share a word. The longer wins, and then the more exact."""
    names = list(_names(question, index))

    def rank(mention: Mention) -> tuple[float, float]:
        length = sum(0.1 if question.words[number] in STOP_WORDS else 1 for number in mention.numbers)
        if isinstance(mention, Name):
            is_plain = not any(map(question.is_marked, mention.numbers))
            return length, mention.likeness + (0.3 if is_plain else 0)
        return length, 0.99 if isinstance(mention, Value) and mention.whole else 0.5

    chosen, taken = [], set[int]()
    for mention in sorted([*names, *_values(question, index, names)], key=rank, reverse=True):
        if taken.isdisjoint(mention.numbers):
            taken.update(mention.numbers)
            chosen.append(mention)
    chosen.sort(key=lambda mention: mention.start)
    return [m for m in chosen if isinstance(m, Name)], [m for m in chosen if isinstance(m, Value)]


def _names(question: Question, index: Index) -> Iterator[Name]:
    for start in range(len(question.words)):
        best: dict[int, Name] = {}
        for column, name in enumerate(index.names):
            for end, score in _name_runs(question, start, name):
                if end not in best or score > best[end].likeness:
                    best[end] = Name(start, end, [column], score)
                elif score == best[end].likeness:
                    best[end].columns.append(column)
        yield from best.values()


def _name_runs(question: Question, start: int, name: Key) -> Iterator[tuple[int, float]]:
    """The end and likeness of each run from `start` whose words are all in a column's name, in any order."""
    words = question.words
    if name and words[start : start + len(name)] == name:
        is_grammar = len(name) == 1 and name[0] in STOP_WORDS and not question.is_marked(start)
        if not is_grammar or words[start - 1] in ("the", "which", "what", "whose"):
            yield start + len(name), 1
    if len(name) > 1 and words[start] == "".join(name):
        yield start + 1, 1
    if len(name) > 2 and words[start] == "".join(word[0] for word in name) and words[start] not in FILLERS:  # mpg
        yield start + 1, 0.9
    left = [word for word in name if word not in STOP_WORDS]
    size, total = len(left), 0.0
    for end in range(start + 1, min(len(words), start + MAX_NAME_WORDS) + 1):
        word = words[end - 1]
        if end > start + 1 and (word in IN_NAMES or (word in STOP_WORDS and word in name)):
            continue
        score, match = max(((likeness(word, other), other) for other in left), default=(0, ""))
        if not score or word in STOP_WORDS:
            return
        left.remove(match)
        total += score
        run = words[start:end]
        is_number_of = run == ("number",) and words[end : end + 1] == ("of",)
        is_vague = all(w in FILLERS or w in OPERATIONS or w in RELATIONS or w.isdigit() for w in run)
        if not is_number_of and not (is_vague and (left or score < 0.9) and not run[0].isdigit()):
            share = (size - len(left)) / size
            yield end, (0.3 if is_vague and left else 0.98) * total / (size - len(left)) * (0.7 + 0.3 * share)


def _values(question: Question, index: Index, names: list[Name]) -> Iterator[Value]:
    words = question.words
    labels = {name.end + gap for name in names if name.likeness == 1 for gap in (0, 1)}
    for start in range(len(words)):
        if question.splits_id(start):
            continue
        holders: set[Key] | None = None
        for end in range(start + 1, len(words) + 1):
            run = words[start:end]
            if (held := _holders(index, run)) or run[-1] not in IN_NAMES:
                holders = held if holders is None else holders & held
            exact = [run] if run in index.cells else [(*run[:-1], word) for word in spellings(run[-1])]
            whole = index.places(exact)
            is_common = all(word in FILLERS or word in OPERATIONS or word in RELATIONS for word in run)
            is_marked = any(map(question.is_marked, range(start, end)))
            if is_common and not is_marked and not (start in labels and run in index.cells and end == len(words)):
                whole = {}
            has_edges = run[0] not in STOP_WORDS and run[-1] not in STOP_WORDS and (is_marked or not is_common)
            is_specific = any(map(has_digit, run))
            keys = [key for key in holders or () if is_specific or len(key) <= CELL_WORDS * len(run)]
            partial = index.places(keys) if has_edges else {}
            if (whole or partial) and not question.splits_id(end):
                yield Value(start, end, whole, partial)
            if not holders and len(run) > 2:
                break


def _holders(index: Index, run: Key) -> set[Key]:
    """The cells that hold the run's last word, which may be the day of the month before it."""
    forms = spellings(run[-1]) | ({" ".join(run[-2:])} if len(run) > 1 and run[-2] in MONTHS else set())
    return set().union(*(index.holders.get(form, ()) for form in forms))
