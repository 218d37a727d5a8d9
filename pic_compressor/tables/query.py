"""Works out which rows of one table a question names, and which columns it asks for."""

from functools import cached_property
from itertools import pairwise

from .index import Index
from .mentions import Mention, Name, Question, Value, find_mentions
from .vocabulary import CUES, FILLERS, LINKING, OPERATIONS, RELATIONS
from .words import STOP_WORDS, has_digit, split_name, stem

GENERAL = FILLERS.union(LINKING, OPERATIONS, RELATIONS)
OPENERS = frozenset(["the", "a", "of", "for", "in"])  # of a phrase with a noun
HAVING = frozenset(["has", "have", "had", "with", "whose"])


class Query:
    """A question as it bears on one table. `title` holds more words that describe the table, such as its file's name.

    Attributes:
        names: The columns that it mentions, less those that only say in which column a value stands.
        values: The cells that it mentions.
        rows: The numbers of the rows that have those cells; every row if there are none.
        missing: A value that it names and no such row has.
    """

    def __init__(self, question: Question, index: Index, title: str) -> None:
        self.question, self.index, self.words = question, index, question.words
        self.names, self.values = find_mentions(question, index)
        self.names_a_column = bool(self.names)
        self.missing: str | None = None
        about = {stem(word) for word in split_name(f"{title} {index.table.title}")}
        self.titled = {number for number, word in enumerate(self.words) if stem(word) in about}
        # In airports.csv, "airport" names the table, and not the rows whose names hold that word.
        self.values = [v for v in self.values if not (self._is_plain(v) and self.titled.issuperset(v.numbers))]
        self.mentioned = {number for mention in (*self.names, *self.values) for number in mention.numbers}
        self.labelled: list[Value] = []
        self.is_ambiguous = False
        self._drop_name_of()
        self._label_values()
        self.rows = self._select_rows()
        self.missing = self.missing or self._absent_value()

    @cached_property
    def cue(self) -> str:
        """The question word; for "how much", the second of the two, and for "which day", "when"."""
        first, second = (*self.words[self.question.asking :], "")[:2]
        if first in ("which", "what") and second in ("day", "date"):
            return "when"
        return "" if self.question.asking < 0 else {"how": second, "whom": "who", "whose": "who"}.get(first, first)

    @property
    def spare(self) -> list[str]:
        """The words that name no column and no cell."""
        return [word for number, word in enumerate(self.words) if number not in self.mentioned]

    @property
    def unexplained(self) -> list[int]:
        """The words that mean something, and of which the table says nothing."""
        known = self.mentioned | self.titled
        return [number for number, word in enumerate(self.words) if number not in known and word not in GENERAL]

    @property
    def score(self) -> float:
        explained = sum(self.words[number] not in STOP_WORDS for number in self.mentioned | self.titled)
        explained += bool(self.asked and not self.names) + any(word in OPERATIONS for word in self.spare)
        return explained / max(explained + len(self.unexplained), 1)

    @cached_property
    def asked(self) -> list[int]:
        """The columns whose cells are the answer, or none if the question does not make that clear."""
        if self.is_ambiguous:
            return []
        if not self.names:
            return self._implied_column()
        names = [name for name in self.names if self.cue == "when" and self._cued(name.columns)] or self.names
        first = next((name for name in names if name.start > self.question.asking), names[0])
        chosen = [first]
        for name in self.names[self.names.index(first) + 1 :]:
            between = self.words[chosen[-1].end : name.start]
            if set(between) <= {"and", "the", "its"} and ("and" in between or "," in self.question.before(name.start)):
                chosen.append(name)
            elif not between and name.likeness > 0.85 and first.start != self.question.asking + 1:
                chosen[-1] = name  # "the customer's email"
        if self._is_qualified(chosen[0].start, chosen[-1].end):
            return []
        columns = [self._narrowed(name.columns) for name in chosen]
        return [options[0] for options in columns] if all(len(options) == 1 for options in columns) else []

    def _is_qualified(self, start: int, end: int) -> bool:
        """Whether an unknown word may make another thing of these, or of a value: "sale price", "new mexico"."""
        unknown = {number for number in self.unexplained if not self.question.is_marked(number)}
        plain = [value.start for value in self.values if not self.question.is_marked(value.start)]
        if any(first - 1 in unknown and self.words[first - 2] in OPENERS for first in (start, *plain)):
            return True
        return end in unknown and self.words[start - 1] == "the"

    def _narrowed(self, columns: list[int]) -> list[int]:
        columns = [column for column in columns if column not in self.given] or columns
        if self.cue == "who":
            columns = [column for column in columns if column not in self.index.numeric | self.index.dated]
        named = [column for column in columns if "name" in self.index.names[column]]
        named = named or [column for column in columns if {"id", "no", "number"} & {*self.index.names[column]}]
        return self._cued(columns) or (named if self.cue in ("which", "what") else []) or columns

    @cached_property
    def given(self) -> set[int]:
        """The columns in which the question's own values stand."""
        rows = set(self.rows)
        places = (place for value in self.values for place in (value.whole or value.partial).items())
        return {column for column, holders in places if holders & rows}

    def _cued(self, columns: list[int]) -> list[int]:
        dated = [column for column in columns if self.cue == "when" and column in self.index.dated]
        return dated or [column for column in columns if CUES.get(self.cue, frozenset()) & {*self.index.names[column]}]

    def _implied_column(self) -> list[int]:
        others = sorted(set(range(len(self.index.names))) - self.given)
        if self.unexplained or self.cue not in ("", "what", "whats", "which", *CUES):
            return []
        if len(cued := self._cued(others)) == 1 or self.cue in ("when", "where", "why"):
            return cued if len(cued) == 1 else []
        if len(others) == 1 and len(self.index.names) == 2:
            return others
        # "What costs 89?", and in airports.csv, "Which airport is in Oslo?"
        is_asked = self.cue in ("who", "what", "which") and (self.labelled or self.question.asking + 1 in self.titled)
        return self.subject if is_asked and len(self.subject) == 1 and self.subject[0] in others else []

    @property
    def subject(self) -> list[int]:
        """The columns that give a row its name."""
        texts = [column for column in range(len(self.index.names)) if column not in self.index.numeric]
        return [column for column in texts if {"name", "title"} & {*self.index.names[column]}] or texts[:1]

    def _drop_name_of(self) -> None:
        """In "the name of the manager", only the manager is asked for."""
        for name, following in pairwise(list(self.names)):
            if self.words[name.start : following.start] == ("name", "of", "the") and following.likeness > 0.85:
                is_label = any(value.start - following.end in (0, 1) for value in self.values)
                if not (is_label and len(self.names) == 2 and "of" not in self.words[following.end :][:1]):
                    self.names.remove(name)

    def _focus(self) -> Name | None:
        """The column that follows the question word, unless it describes the row, as in "who has a salary of"."""
        asking = self.question.asking
        name = next((name for name in self.names if name.start > asking), None)
        if name is None or HAVING.intersection(self.words[max(asking, 0) : name.start]):
            return None
        is_described = self.words[name.start - 1] in ("a", "an") and self.words[name.end : name.end + 1] == ("of",)
        return None if is_described else name

    def _label_values(self) -> None:
        """Tie each value to the nearest column mentioned that holds it: "a price of 45" is not a stock of 45."""
        focus = self._focus()
        pairs = [(name, value) for name in self.names for value in self.values]
        for name, value in sorted(pairs, key=lambda pair: _distance(*pair)):
            if name not in self.names or value in self.labelled:
                continue
            is_number = has_digit(self.words[value.start])
            between = self.words[name.end : value.start] if name.start < value.start else None
            is_beside = between is not None and set(between) <= {"is", "was", "of", "a", "the", "equal", "to"}
            if value.columns.isdisjoint(name.columns):
                is_elsewhere = any(not value.columns.isdisjoint(other.columns) for other in self.names)
                is_label = name is not focus and is_beside and name.likeness > 0.85 and not is_elsewhere
                if is_label and is_number and focus and value.whole and self.index.numeric.issuperset(name.columns):
                    self.missing = self.question.written(name.start, value.end)
                continue
            if name is focus and not value.columns.issubset(name.columns) and not (is_number and between == ()):
                continue
            if value.whole and value.whole.keys().isdisjoint(name.columns) and _distance(name, value) > 3:
                continue
            # "The manager of Ann", where Ann is only ever a manager, does not ask whom she manages.
            self.is_ambiguous |= name is focus and len(self.names) == 1 and between == ("of",) and not is_number
            value.keep(set(name.columns))
            self.names.remove(name)
            self.labelled.append(value)
        # "Weighs 4295 lbs" mentions one column twice.
        used = {column for value in self.labelled for column in value.columns}
        self.names = [name for name in self.names if name.likeness == 1 or not used.issuperset(name.columns)]
        for value in self.values:
            if focus in self.names and focus and value not in self.labelled:
                # A verb does not say who does what: "Who manages Ann?" and "Whom does Ann manage?"
                is_verb = focus.likeness < 0.85 and not has_digit(self.words[value.start])
                self.is_ambiguous |= is_verb and not value.whole.keys().isdisjoint(focus.columns)
                value.keep(value.columns.difference(focus.columns) or value.columns)

    def _select_rows(self) -> list[int]:
        """Exact cells first; then parts of cells too; then without the plain words that some cell happens to hold."""
        if not self.values:
            return list(range(len(self.index.table.rows)))
        while True:
            if rows := self._matching(is_exact=True) or self._matching(is_exact=False):
                return sorted(rows)
            doubtful = [value for value in self.values if self._is_doubtful(value)]
            if not doubtful or len(self.values) == 1:
                self.missing = " with ".join(self.question.written(v.start, v.end) for v in self.values)
                return []
            weakest = min(doubtful, key=lambda value: (bool(value.whole), len(value.numbers), value.start))
            self.values.remove(weakest)
            self.mentioned.difference_update(weakest.numbers)

    def _is_doubtful(self, value: Value) -> bool:
        if value in self.labelled:
            return False
        return self._is_plain(value) or self.titled.issuperset(value.numbers)

    def _is_plain(self, value: Value) -> bool:
        """Whether it is only a part of some cells, and is written as any word is."""
        return not value.whole and not any(map(self.question.is_marked, value.numbers))

    @property
    def exact_values(self) -> list[Value]:
        return [value for value in self.values if not self._is_plain(value)]

    def _matching(self, is_exact: bool) -> set[int]:
        """Rows with every value. Values of one column that are listed, as in "the Desk and the Lamp", each add rows."""
        groups: list[set[int]] = []
        for previous, value in pairwise([None, *self.values]):
            assert value is not None
            places = [value.whole or value.partial] if is_exact else [value.whole, value.partial]
            rows = set[int]().union(*(rows for place in places for rows in place.values()))
            if previous and previous.columns & value.columns and not groups[-1] & rows:
                between = self.words[previous.end : value.start]
                if {"and", "or"}.intersection(between) or "," in self.question.before(previous.end):
                    rows |= groups.pop()
            groups.append(rows)
        return set.intersection(*groups)

    def _absent_value(self) -> str | None:
        """What is written as a value and is in no cell, with the words of the same name: "Ann Smith", not "Smith"."""
        question = self.question
        for number in filter(question.is_marked, self.unexplained):
            start, end = number, number + 1
            while start and question.joins_name(start):
                start -= 1
            while question.joins_name(end):
                end += 1
            named = [v for v in self.values if start <= v.start < end and not has_digit(self.words[v.start])]
            if named or has_digit(self.words[number]) or not self.exact_values:
                return question.written(start, end)
        return None


def _distance(name: Mention, value: Mention) -> float:
    """A column's name more often stands before its value than after it."""
    return value.start - name.end if name.start < value.start else 2 * (name.start - value.end) + 0.5
