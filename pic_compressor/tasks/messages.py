"""What kind of thing a user's message is, by its English wording. In other languages only a question mark is known."""

import re

from ..store.terms import count_terms

OPENING = r"\W*(?:(?:and|but|so|ok|okay|then|please|hi|hello|thanks)\b\W*)*"
ASKING = re.compile(
    rf"{OPENING}(who|whom|whose|what|when|where|which|why|how|is|are|was|were|does|did|tell|explain|describe|list)\b",
    re.IGNORECASE,
)
OPEN_ENDED = re.compile(
    rf"{OPENING}(why|how(?! (many|much|long|old|far|often|big|large|high|tall|deep|fast|soon)\b)|is|are|was|were"
    r"|do|does|did|has|have|can|could|should|would|will|tell|explain|describe|list)\b",
    re.IGNORECASE,
)
ABOUT_ALL = re.compile(r"\b(summar(y|i[sz]e)|(this|it|document|text|file) (all )?about|main (point|idea)s?)\b", re.I)
PRONOUN = re.compile(r"\b([Ii]ts?|[Hh]e|[Hh]im|[Hh]is|[Ss]he|[Hh]er|[Tt]hey|[Tt]hem|[Tt]heir)\b")
POINTING = re.compile(r"\b(this|that|these|those|there|more|else)\W*$", re.IGNORECASE)
ADVICE = re.compile(r"\b(should|can|could|would|might|shall)\b", re.IGNORECASE)
PERSONAL = re.compile(r"\b(i|my|mine)\b", re.IGNORECASE)


def is_question(message: str) -> bool:
    return bool(re.search(r"[?？؟]\W*$", message) or ASKING.match(message))


def wants_a_fact(message: str) -> bool:
    """Whether a few words of a document would answer it."""
    return is_question(message) and not (OPEN_ENDED.match(message) or ABOUT_ALL.search(message))


def wants_own_fact(message: str) -> bool:
    """Whether the user asks for a fact about themselves, and not for advice."""
    return wants_a_fact(message) and bool(PERSONAL.search(message)) and not ADVICE.search(message)


def refers_back(message: str) -> bool:
    """Whether its subject is that of the last turn: it has none, or a pronoun before any name or clause of its own."""
    if pronoun := PRONOUN.search(message):
        before = re.sub(f"(?i)^{OPENING}", "", message[: pronoun.start()])
        return not re.search(r"\s[A-Z]\w|[,;.?]\s|\s(and|when|if|after|before|because)\s", before)
    terms = len(count_terms(message))
    return is_question(message) and (not terms or (terms <= 2 and bool(POINTING.search(message))))


def is_general(message: str) -> bool:
    """Whether it is about a document as a whole, or about nothing that could be searched for."""
    return bool(ABOUT_ALL.search(message)) or not count_terms(message)
