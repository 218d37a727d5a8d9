"""The terms by which a text is found: stems of words, and characters and their pairs in scripts without spaces.

They are part of the store's format: a change here needs a new version, whose migration indexes the texts again.
"""

import hashlib
import unicodedata
from collections import Counter
from functools import lru_cache
from itertools import pairwise

import regex
from snowballstemmer import stemmer

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0002fa1f"
# A mark belongs to its word: in Indic scripts the marks are the vowels.
LETTER = r"[\p{L}\p{N}\p{M}]"
RUNS = regex.compile(f"([{LETTER}&&[{UNSPACED}]]+)|([{LETTER}--[{UNSPACED}]]+)", regex.VERSION1)
# What writers put in or leave out at will: accents, Hebrew and Arabic vowel marks, the tatweel, joiners and variants.
OPTIONAL = regex.compile(
    r"[\u0300-\u036f\u0640\u200c\u200d\xad\ufe00-\ufe0f[\p{M}&&[\u0590-\u06ff\u0870-\u08ff]]]", regex.VERSION1
)
LETTER_FORMS = str.maketrans("ٱىیک", "اييك")
COMMON_WORDS = (
    "a about also an and are as at be been by can could did do does for from had has have he her his how i if in "
    "into is it its many me much my of on or our s she so t than that the their them there these they this those to "
    "was we were what when where which who whom whose why with would you your "
    "的 了 是 在 和 与 有 个 这 那 什 么 吗 呢 哪 谁 为 多 少 怎 样"
)
STOP_WORDS = frozenset(COMMON_WORDS.split())


def count_terms(text: str, pairs: bool = True) -> Counter[int]:
    """Each term as a 64-bit hash, so that the index holds no word of a document."""
    plain = unicodedata.normalize("NFC", OPTIONAL.sub("", unicodedata.normalize("NFKD", text).casefold()))
    terms: list[str] = []
    for run, word in RUNS.findall(plain if plain.isascii() else plain.translate(LETTER_FORMS)):
        terms += [unit for unit in run or [word] if unit not in STOP_WORDS]
        terms += [a + b for a, b in pairwise(run) if pairs and not STOP_WORDS.issuperset((a, b))]
    return Counter(map(_hash, terms))


@lru_cache(maxsize=1 << 16)
def _hash(term: str) -> int:
    stem = stemmer("english").stemWord(term) if term.isascii() else term  # a stemmer holds state, so none is shared
    return int.from_bytes(hashlib.blake2b(stem.encode(), digest_size=8).digest(), "little", signed=True)
