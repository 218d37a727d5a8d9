"""What form of answer a question wants, by its English wording. One in another language is taken to want a span."""

import re
from dataclasses import dataclass
from enum import Enum, auto

OPENING = r"\W*(?:(?:and|but|so|ok|okay|then|please|hi|hello|thanks)\b\W*)*"
POLITELY = r"(?:(?:can|could|would|will) you (?:please )?|do you know |(?:tell|remind) me (?=wh|how|if))*"
AUXILIARY = r"(?:is|are|am|was|were|do|does|did|has|have|can|could|should|would|will|may|must|shall)(?:n?['’]?t)?"
MEASURE = r"how (?:many|much|long|old|far|often|big|large|high|tall|wide|deep|heavy|fast|soon|quickly)"
# The clause that asks may follow another: "If I cancel, do I pay?"
ASKING_CLAUSE = re.compile(
    rf"(?:^|[,.:;?!]\s){OPENING}{POLITELY}(?P<clause>(?:wh(?:o|om|ose|at|en|ere|ich|y|ether)|how|{AUXILIARY}"
    r"|tell|explain|describe|list|name|show|give|elaborate)\b(?![^?]*,\s(?:what|how|can|do|does|is|will)\b).*)",
    re.IGNORECASE | re.DOTALL,
)
PLURAL = re.compile(
    r"\b(?:which|what|who) (?:are|were|(?:\w+ )?\w{2,}[^s\W]s (?:are|were|do|does|can))\b", re.IGNORECASE
)
ACROSS = re.compile(r"\b(first|last|earliest|latest|most recent|how many times|(which|what) (years|dates))\b", re.I)
BARE_YES_OR_NO = re.compile(r"\W*(yes|no|true|false)\W*", re.IGNORECASE)


class Form(Enum):
    SPAN = auto()  # a few words
    SENTENCE = auto()  # the one that settles a yes or no, a how or a why, with the code or list that it introduces
    PASSAGE = auto()  # a whole paragraph
    EXAMPLE = auto()  # a paragraph with code, if there is one
    LIST = auto()  # a sentence from every paragraph that bears on it


WORDINGS = {
    Form.EXAMPLE: r"(?:show|give|is there|are there|(?:can|could) I|do you have|what(?:['’]s| is) an)\b.*\bexamples?\b",
    Form.LIST: r"list\b|(?:name|show|give|tell|what are|which are|who are)\b(?: \w+)? (?:all|every)\b",
    Form.PASSAGE: r"(?:tell|explain|describe|elaborate)\b|what\b.* (?:say|says|said) (?:about|on)\b",
    Form.SENTENCE: rf"(?:why|whether|(?!{MEASURE}\b)how|{AUXILIARY}|show)\b"
    r"|what (?:happens|if|(?:should|must|can|do) (?:I|we)|does .* (?:do|mean))\b",
}


@dataclass(frozen=True)
class Question:
    """`topic` is what a pronoun in `text` stands for, in words from an earlier message.

    `wanted` takes the place of the form that its wording gives.
    """

    text: str
    topic: str = ""
    wanted: Form | None = None

    @property
    def searched(self) -> str:
        return f"{self.text} {self.topic}".strip()

    @property
    def form(self) -> Form:
        if self.wanted:
            return self.wanted
        asking = ASKING_CLAUSE.search(self.text)
        clause = asking["clause"] if asking else ""
        return next((form for form, wording in WORDINGS.items() if re.match(wording, clause, re.IGNORECASE)), Form.SPAN)
