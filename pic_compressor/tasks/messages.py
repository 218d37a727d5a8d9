"""What kind of thing a user's message is, by its English wording. In other languages only a question mark is known."""

import re

from ..store.answers.questions import AUXILIARY, OPENING, POLITELY, Form, Question
from ..store.terms import count_terms


def _wording(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


ASKING = _wording(
    rf"{OPENING}(who|whom|whose|what|when|where|which|why|how|tell|explain|describe|list|show me|is|are|was|were|does"
    rf"|did|{AUXILIARY} (I|we|you|it))\b"
)
TASK = _wording(
    rf"{OPENING}{POLITELY}(write|draft|compose|translate|rewrite|rephrase|simplify|shorten|make|create|generate|convert"
    r"|fix|help|suggest|brainstorm|tell me an? (joke|story))\b"
)
SUMMARY = _wording(
    r"\b(summari[sz]e|sum (it |this |that )?up|tl;?dr|main (point|idea)s?|(a|short|brief|quick) (summary|overview))\b"
    r"|^\W*(summary|overview)\b|\bwhat(['’]s| is) .{1,80} about\W*$|总结|概括"
)
# What a request for a summary may say without naming a subject.
SUMMARY_TERMS = count_terms(
    "summarize summarise summary sum up tldr tl dr main point idea overview please give write all short brief briefly "
    "quick one two three few sentence word paragraph bullet whole key 总结 概括 一下 请 文档 文件 篇 份",
    pairs=False,
).keys()
WHOLE_DOCUMENT = _wording(
    r"\b(this|the|that|my) (whole |entire |attached |uploaded )?(doc|document|file|text|pdf|upload|attachment)\b"
)
OWN_DOCUMENTS = _wording(
    r"\b(our|do we (have|offer|get|allow)|(attached|uploaded) \w+|file says?|(the|this|these|my) (\w+ ){0,2}"
    r"(documents?|docs|pdf|report|contract|lease|handbook|manual|notes|policy|agreement|spreadsheet|company|office"
    r"|plan|subscription|warranty|invoice|deadline|fee|rent|landlord)|employees|staff|policy on)\b"
)
MORE_TERMS = count_terms("show give tell explain elaborate example more detail please code see another bit").keys()
PRONOUN = re.compile(r"\b([Ii]ts?|[Hh]e|[Hh]im|[Hh]is|[Ss]he|[Hh]er|[Tt]hey|[Tt]hem|[Tt]heir)\b")
POINTING = _wording(r"\b(this|that|these|those|there|more|else)\W*$")
ADVICE = _wording(r"\b(should|can|could|would|might|shall)\b")
PERSONAL = _wording(r"\b(i|my|mine)\b")
CHANGE = _wording(
    r"\b(actually|now|sorry|correction|instead|anymore|no longer|mistake|meant|wrong|new|wait|oops|scratch that"
    r"|chang(e|ed)|mov(e|ed)|switch(ed)?|renamed?|updated?|rescheduled|postponed|raised|lowered)\b|^\W*no\b"
)


def is_question(message: str) -> bool:
    """A polite request, such as "Can you write a letter?", is none. Nor is "How are you?"."""
    is_small_talk = re.search(r"\byou\b", message, re.IGNORECASE) and not count_terms(message)
    is_asking = re.search(r"[?？؟]\W*$", message) or ASKING.match(message)
    return bool(is_asking and not is_small_talk and not TASK.match(message))


def wants_a_fact(message: str) -> bool:
    """Whether a few words would answer it."""
    return is_question(message) and Question(message).form is Form.SPAN and not SUMMARY.search(message)


def wants_own_fact(message: str) -> bool:
    """Whether the user asks for a fact about themselves, and not for advice."""
    return wants_a_fact(message) and bool(PERSONAL.search(message)) and not ADVICE.search(message)


def wants_whole_document(message: str) -> bool:
    """Whether it asks for a summary that names no subject, or for something to be done with a whole document."""
    if SUMMARY.search(message) and count_terms(message, pairs=False).keys() <= SUMMARY_TERMS:
        return True
    return bool((SUMMARY.search(message) or TASK.match(message)) and WHOLE_DOCUMENT.search(message))


def refers_back(message: str) -> bool:
    """Whether its subject is that of the last turn: it has none, or a pronoun before any name or clause of its own."""
    if pronoun := PRONOUN.search(message):
        before = re.sub(f"(?i)^{OPENING}", "", message[: pronoun.start()])
        return not re.search(r"\s[A-Z]\w|[,;.?]\s|\s(and|when|if|after|before|because)\s", before)
    terms = count_terms(message).keys()
    return is_question(message) and (terms <= MORE_TERMS or (len(terms) <= 2 and bool(POINTING.search(message))))


def follow_up(message: str, subject: str) -> Question:
    """The question that `message` puts after `subject`. To ask for more, or for an example, is to ask that again."""
    terms = count_terms(message).keys()
    if subject and terms and terms <= MORE_TERMS:
        return Question(subject, wanted=Form.EXAMPLE if terms & count_terms("example code").keys() else Form.PASSAGE)
    return Question(message, " ".join(word.strip("?!,") for word in subject.split() if count_terms(word)))
