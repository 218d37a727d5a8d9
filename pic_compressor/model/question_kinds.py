"""Tells, by its English or Chinese wording, whether a question is about one place in a text or about all of it."""

import re
from enum import Enum


class Kind(Enum):
    FACT = "fact"
    LIST = "list"
    COUNT = "count"
    FIRST = "first"
    LAST = "last"
    COMPARISON = "comparison"


WORDINGS = {
    Kind.LIST: r"^\W*(?:please )?(?:list|enumerate)\b|\b(?:you list|list (?:of|all|every|the)|all (?:of )?the)\b"
    r"|\b(?:name|give|show|find|tell me|what are|who are|were) (?:me )?(?:all|every|each)\b|\bevery(?:one|body|thing)\b"
    r"|\b(?:which|what) (?:years|dates|names|people)\b|列出|列举|所有|哪些",
    Kind.COUNT: r"\bhow (?:many|often)\b|\bnumber of\b|^\W*count\b|\bin (?:total|all)\b|\baltogether\b"
    r"|几次|多少次|总共|一共",
    Kind.COMPARISON: r"\b(?:compare[ds]?|comparison|versus|vs|than|difference|differ|most(?! recent)|least|fewest)\b"
    r"|\b(?:high|low|larg|small|bigg|long|short|old|young|cheap|great|fast|slow)est\b|\b(?:best|worst)\b"
    r"|\b(?:more|less|earlier|later|first|\w{3,}er),? .+ or \w|比较|相比|区别|最[多少大小高低]",
    Kind.FIRST: r"\b(?:first(?! name)|earliest)\b|最早|第一|首次",
    Kind.LAST: r"\b(?:last(?! name)|latest|final(?:ly)?|most recent(?:ly)?|newest)\b|最后|最近",
}
PATTERNS = {kind: re.compile(wording, re.IGNORECASE) for kind, wording in WORDINGS.items()}
LIST_REQUEST = re.compile(
    r"\W*(?:please |(?:can|could) you )?(?:list|enumerate|name|give|show|find|tell) "
    r"(?:(?:me|a list|all|every|each|of|the) )*"
    r"(?P<people>(?:people|persons?|those|everyone|everybody|ones|names) (?:who|that) |who )?(?P<rest>.*\w)\W*",
    re.IGNORECASE,
)
LONGEST = 2000  # characters that are looked at


def kind_of(question: str) -> Kind:
    return next((kind for kind, pattern in PATTERNS.items() if pattern.search(question[:LONGEST])), Kind.FACT)


def for_one_item(question: str) -> str:
    """A request for a list as a question that one excerpt can answer. Any other question stays as it is."""
    if (
        len(question) > LONGEST
        or not (request := LIST_REQUEST.fullmatch(question))
        or kind_of(question) is not Kind.LIST
    ):
        return question
    return f"{'Who' if request['people'] else 'Which'} {request['rest']}?"


def needs_everything(question: str) -> bool:
    """Whether no few excerpts could settle it: it asks for a list, a count, the first, the last or a comparison."""
    return kind_of(question) is not Kind.FACT
