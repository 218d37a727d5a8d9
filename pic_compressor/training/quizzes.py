"""Questions that need no labels: about strings planted in a text, and about spans left out of its own sentences."""

import random
import re
import string
from collections.abc import Callable, Sequence

from ..data import Passage, Question

SAMPLE_CHARACTERS = 2_000_000  # from which names and words are taken
SENTENCE_GAP = re.compile(r"(?<=[a-z][.!?]) (?=[A-Z])|\n+")
NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}(?:(?: of)? [A-Z][a-z]+)*\b")
CAPITALISED = re.compile(r"\b[A-Z][a-z]{2,}\b")
LATER_DIGITS = re.compile(r"(\d\d(?=\d\d\b)|\d)(\d+)")  # a year keeps its century
SWAPPED_NAMES = 0.4
WORD = re.compile(r"\b[a-z]{4,9}\b")
NUMBER = re.compile(r"(?<![\w.,])[$£€]?\d+(?:[.,]\d+)*%?")
PHRASE = re.compile(r"(?:(?<=\bthe )|(?<=\ban )|(?<=\ba ))[a-z]{4,}(?: [a-z]{5,})?\b")
GAPS = (  # what can be left out of a sentence, and the words that ask for it
    (NAME, ("who", "what", "where", "which")),
    (NAME, ("who", "what")),
    (NUMBER, ("when", "how many", "how much", "what")),
    (PHRASE, ("what",)),
)
CLUE_WORDS = 9  # at most, to either side of a gap
KEPT_CLUES = 0.85
MAX_RECORDS = 5
FIELDS = ("reference", "price", "account", "licence", "balance", "batch", "extension", "weight", "key", "fee", "ticket")
# A heading, and then a line for each record.
FORMS = (
    ("", "{Subject} has the {field} {value}. "),
    ("", "The {field} for {subject} was {value}. "),
    ("", "For {subject}, {value} is listed as the {field}. "),
    ("", "In the end {subject}'s {field} came to {value}, as {other} had said. "),
    ("\n{Field}:\n", "- {Subject}: {value}\n"),
    ("\nname,{field},note\n", "{subject},{value},{other}\n"),
    ("\n| Name | Note | {Field} |\n|---|---|---|\n", "| {Subject} | {other} | {value} |\n"),
    ("\n| Name | {Field} | Note |\n|---|---|---|\n", "| {subject} | {value} | {other} |\n"),
    ("\n[{field}]\n", "{subject} = {value}\n"),
    ("\n", '{{"name": "{subject}", "{field}": "{value}"}}\n'),
)
ASKS = ("What is the {field} of {subject}?", "Which {field} does {subject} have?", "What was {subject}'s {field}?")


class Planter:
    """Plants records with random values, which no decoder can know or guess. Names and words come from `texts`."""

    def __init__(self, texts: Sequence[str], rng: random.Random) -> None:
        sample = " ".join(text[: SAMPLE_CHARACTERS // len(texts) + 1] for text in texts)
        self.rng = rng
        self.words = sorted({*WORD.findall(sample), *FIELDS})
        self.names = sorted(set(NAME.findall(sample))) or self.words

    def __call__(self, passage: Passage) -> Passage:
        """The passage with a few records between two of its sentences, and first among its questions one on each."""
        rng = self.rng
        field = rng.choice(FIELDS if rng.random() < 0.5 else self.words)
        (block, line), make = rng.choice(FORMS), self.kind_of_value()
        block, questions = block.format(field=field, Field=field.capitalize()), []
        subjects = rng.choice((self.names, self.words))
        for subject in rng.sample(subjects, min(rng.randint(2, MAX_RECORDS), len(subjects))):
            words = {"field": field, "subject": subject, "value": make(), "other": rng.choice(self.names)}
            block += line.format(**words, Subject=subject[0].upper() + subject[1:])
            questions.append(Question(rng.choice(ASKS).format(**words), [words["value"]]))
        text = passage.text
        at = rng.choice([0, *(gap.end() for gap in SENTENCE_GAP.finditer(text))])
        return Passage((text[:at] + block + text[at:]).strip(), questions + passage.questions)

    def swap(self, passage: Passage) -> Passage:
        """Other names and digits, alike in the text, questions and answers, so that none is learned by heart."""
        rng = self.rng
        found = sorted({word for name in NAME.findall(passage.text) for word in CAPITALISED.findall(name)})
        names = {name: rng.choice(self.names).split()[0] for name in found if rng.random() < SWAPPED_NAMES}
        digits = str.maketrans(string.digits, "".join(rng.sample(string.digits, len(string.digits))))

        def change(text: str) -> str:
            text = CAPITALISED.sub(lambda word: names.get(word[0], word[0]), text)
            return LATER_DIGITS.sub(lambda run: run[1] + run[2].translate(digits), text)

        questions = [Question(change(own.text), list(map(change, own.answers))) for own in passage.questions]
        return Passage(change(passage.text), questions)

    def kind_of_value(self) -> Callable[[], str]:
        """Records of one list look alike, so that only their subjects tell them apart."""
        rng = self.rng
        digits, unit = rng.randint(2, 8), rng.choice(("", "", " kg", " km", " euros", "%"))
        sign, decimals, mark = (
            rng.choice(("", "$", "£", "€")) * (not unit),
            rng.choice((0, 0, 1, 2)),
            rng.choice("-/._:"),
        )
        alphabets = (string.digits, string.digits, string.ascii_uppercase, string.hexdigits[:16])
        runs = [(rng.choice(alphabets), rng.randint(1, 5)) for _ in range(rng.randint(2, 4))]
        kinds = (
            lambda: f"{sign}{rng.uniform(1, 10**digits):,.{decimals}f}{unit}",
            lambda: mark.join("".join(rng.choices(alphabet, k=length)) for alphabet, length in runs),
            lambda: str(rng.randrange(10**digits)),
            lambda: f"{rng.choice(self.words)}{mark}{rng.choice(self.words)}[{rng.randrange(10**digits)}]",
            lambda: rng.choice(self.names),
        )
        return rng.choices(kinds, weights=(3, 3, 2, 1, 1))[0]


def gap_questions(text: str, count: int, rng: random.Random) -> list[Question]:
    """Up to `count` questions, each some words around a name, number or phrase that is left out."""
    gaps = [
        (sentence, gap, asks)
        for sentence in SENTENCE_GAP.split(text)
        for pattern, asks in GAPS
        if (found := list(pattern.finditer(sentence)))
        for gap in [rng.choice(found)]
    ]
    questions = []
    for sentence, gap, asks in rng.sample(gaps, min(count, len(gaps))):
        sides = sentence[: gap.start()].split()[-rng.randint(3, CLUE_WORDS) :], sentence[gap.end() :].split()
        before, after = (
            [word.strip('.,;:()"') for word in side if rng.random() < KEPT_CLUES]
            for side in (sides[0], sides[1][: rng.randint(2, CLUE_WORDS)])
        )
        ask = rng.choice(asks)
        words = " ".join(filter(None, [ask, *after, *before] if rng.random() < 0.5 else [*before, ask, *after]))
        questions.append(Question(f"{words[0].upper()}{words[1:]}?", [gap[0]]))
    return questions
