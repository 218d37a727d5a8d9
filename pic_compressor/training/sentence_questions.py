"""Yes/no and how-to questions, made by rule from an English sentence. Their answer is that sentence."""

import random
import re

from ..data import Question

SENTENCE_END = re.compile(r"(?<=[\w)`\"'][.!?])\s+(?=[A-Z`])|\n[^\S\n]*\n\s*")
SHORTEST, LONGEST = 30, 210  # characters
KEPT_WORDS = 0.85

CLAUSE = r"(?P<clause>[\w`][^,;:(]{8,70}?)(?=[,;:(]|\.(?: |$)| (?:if|when|unless|which|that|and|but|or|so) |$)"
SUBJECT = r"(?:^|, )(?:[Nn]ote that )?(?P<subject>[\w`][^,;:]{1,45}?)"
ADVERB = r"(?:(?:not|never|also|only|always|now|still|no longer) )*"
ACTIONS = (
    "accept|add|allow|apply|call|change|check|close|contain|convert|cover|create|define|delete|follow|give|grant|handle|"
    "ignore|include|keep|make|need|open|provide|raise|read|remove|require|return|run|send|set|store|support|take|use|"
    "work|write"
)
COMMANDS = (
    "Add|Change|Check|Clear|Close|Compute|Convert|Copy|Create|Delete|Disable|Enable|Find|Load|Make|Open|Parse|Print|"
    "Read|Remove|Reset|Run|Save|Send|Set|Start|Stop|Test|Wait|Write"
)
HOW_TO = ("How do I {clause}?", "How can I {clause}?", "How to {clause}", "What is the way to {clause}?")
RULES = [
    (re.compile(pattern), forms)
    for pattern, forms in (
        (rf"^(?:To|In order to|If you (?:want|need|wish) to) {CLAUSE}", HOW_TO),
        (
            rf"\b(?:[Uu]sed?|[Cc]all(?:ed)?|[Pp]ass|[Ss]et|way|possible)\b[^,;]{{0,40}}? to (?!the |an? |be ){CLAUSE}",
            HOW_TO,
        ),
        (r"[Yy]ou (?:can|may) (?:also )?(?!use |not )(?P<clause>[a-z][^,;:(]{8,60}?) (?:by|with|using) ", HOW_TO),
        (rf"^(?P<verb>{COMMANDS}) {CLAUSE}", tuple(form.replace("{clause}", "{verb} {clause}") for form in HOW_TO)),
        (rf"^Return (?!`?True){CLAUSE}", ("How do I get {clause}?", "How can I find {clause}?")),
        (rf"[Yy]ou (?:can|cannot|may) {ADVERB}{CLAUSE}", ("Can I {clause}?", "Am I allowed to {clause}?")),
        (rf"[Yy]ou (?:must|should|need to|have to) {ADVERB}{CLAUSE}", ("Do I have to {clause}?", "Must I {clause}?")),
        (rf"{SUBJECT} (?P<verb>does|do|did) not {CLAUSE}", ("{verb} {subject} {clause}?",)),
        (rf"{SUBJECT} {ADVERB}(?P<verb>{ACTIONS})s {CLAUSE}", ("Does {subject} {verb} {clause}?",)),
        (
            rf"{SUBJECT} (?P<verb>is|are|was|were|can|may|must|should|will)(?:not)? {ADVERB}{CLAUSE}",
            ("{verb} {subject} {clause}?",),
        ),
    )
]
VAGUE_SUBJECT = re.compile(r"(?i)(?:it|this|that|they|these|he|she|if|when|which|who|and|but|as|while|since|you)\b")


def sentences(text: str) -> list[str]:
    """Those of a middling length, each on one line."""
    found = (" ".join(sentence.split()) for sentence in SENTENCE_END.split(text))
    return [sentence for sentence in found if SHORTEST <= len(sentence) <= LONGEST and " | " not in sentence]


def sentence_questions(text: str, count: int, rng: random.Random) -> list[Question]:
    """Up to `count`, each on another sentence. The rarer kinds, which come first in `RULES`, are preferred."""
    ranked = []
    for sentence in sentences(text):
        for rank, (pattern, forms) in enumerate(RULES):
            if (match := pattern.search(sentence)) and not VAGUE_SUBJECT.match(match.groupdict().get("subject", "")):
                question = rng.choice(forms).format(**_reworded(match.groupdict(), rng))
                ranked.append((rank + 6 * rng.random(), Question(question[0].upper() + question[1:], [sentence])))
                break
    return [question for _, question in sorted(ranked, key=lambda pair: pair[0])[:count]]


def _reworded(parts: dict[str, str], rng: random.Random) -> dict[str, str]:
    """People do not copy a sentence: they leave out words and markup."""
    first, *rest = parts["clause"].split()
    clause = " ".join([first, *(word for word in rest if rng.random() < KEPT_WORDS)])
    subject = re.sub(r"^(?:The|An?|All|Each|Every|Some|Most)\b", lambda word: word[0].lower(), parts.get("subject", ""))
    words = {"clause": re.sub(r"\byour\b", "my", clause), "subject": subject, "verb": parts.get("verb", "").lower()}
    return {name: re.sub(r"[`*]", "", value) for name, value in words.items()}
