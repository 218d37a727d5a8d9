"""The terms by which a text is found: stems, whole values, and characters and their pairs in scripts without spaces.

They are part of the store's format: a change here needs a new version, whose migration indexes the texts again.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import regex

from ..tables.words import ISO_DATE, LETTER, MONTHS, STOP_WORDS, UNSPACED, find_words, fold, stem

UNSPACED_RUN = regex.compile(f"[{LETTER}&&[{UNSPACED}]]+", regex.VERSION1)
# Words joined by hyphens or underscores, of which one has a digit: INV-2024-017, sha-256.
JOINED = re.compile(r"(?<![a-z0-9._-])(?=[a-z_-]*+\d)(?=[0-9._-]*+[a-z])[a-z0-9]++(?:[-_][a-z0-9]++(?:\.\d++)*+)++")
YEAR = re.compile(r"(?<![\d.])(?:1[5-9]|20)\d\d(?![\d.])")
PARTS = re.compile(r"^[1-9]\d*(?=-[1-9]\d*$)|(?<=\d-)[1-9]\d*$|^\d+\.\d+(?=\.\d+$)")  # 10-20, and the 3.11 of 3.11.2
# Arabic writes "the", and the "and", "with", "as" or "for" before it, as a part of the word.
ARTICLE = re.compile("^[وف]?(?:[بك]?ال|لل)(?=..)")
PARTICLES = re.compile("^(?:[وف][بل]?|[بل])(?=[ء-ي]{3})")


def count_terms(text: str, pairs: bool = True) -> Counter[int]:
    """Each term as a 64-bit hash, so that the index holds no word of a document."""
    plain = fold(text)
    terms = JOINED.findall(plain)
    for word in find_words(plain):
        terms += [word.text] if word.text.isascii() and word.text.isalnum() else _forms(word.text)
    for run in UNSPACED_RUN.findall(plain) if pairs and not plain.isascii() else ():
        terms += [a + b for a, b in pairwise(run) if not STOP_WORDS.issuperset((a, b))]
    return Counter(_hash(term) for term in terms if term not in STOP_WORDS)


def _forms(word: str) -> Iterator[str]:
    """A value stays whole, so that `22.04` finds no 22nd of April. A date is found by its year and month too."""
    if date := ISO_DATE.fullmatch(word):
        yield from (word, date[1], MONTHS[int(date[2]) - 1])
    elif word.isascii():
        yield from {word, word.strip("+#%-"), *YEAR.findall(word), *PARTS.findall(word)} - {"", "#", "%"}
    elif article := ARTICLE.match(word):
        bare = word[article.end() :]
        yield from dict.fromkeys([bare, ARTICLE.sub("", bare)])  # التزام has none, and must meet الالتزام
    else:  # a first letter may be a particle or the word's own, as in وزير, so both readings are kept
        yield from dict.fromkeys([word, PARTICLES.sub("", word)])


@lru_cache(maxsize=1 << 16)
def _hash(term: str) -> int:
    return int.from_bytes(hashlib.blake2b(stem(term).encode(), digest_size=8).digest(), "little", signed=True)
