"""Splits text into words so that values stay whole, and a value has one spelling however it was written."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

import regex
from snowballstemmer import stemmer

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0002fa1f"
# A mark belongs to its word: in Indic scripts the marks are the vowels.
LETTER = r"[\p{L}\p{N}\p{M}]"
SPACED = f"[{LETTER}--[{UNSPACED}]]"
# What writers put in or leave out at will: accents, Hebrew and Arabic vowel marks, the tatweel, joiners and variants.
OPTIONAL = regex.compile(
    r"[\u0300-\u036f\u0640\u200c\u200d\xad\ufe00-\ufe0f[\p{M}&&[\u0590-\u06ff\u0870-\u08ff]]]", regex.VERSION1
)
LETTER_FORMS = str.maketrans("ٱىیک‐‑–—−’", "اييك-----'")
COMMON_WORDS = (
    "a about also an and are as at be been by can could did do does for from had has have he her his how i if in "
    "into is it its many me much my of on or our s she so t than that the their them there these they this those to "
    "was we were what when where which who whom whose why with would you your "
    "的 了 是 在 和 与 有 个 这 那 什 么 吗 呢 哪 谁 为 多 少 怎 样"
)
STOP_WORDS = frozenset(COMMON_WORDS.split())

MONTHS = ("january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november",
          "december")  # fmt: skip
MONTH = rf"(?P<month>{'|'.join(f'{month[:3]}(?:{month[3:]})?' for month in MONTHS)}|sept)\.?"
DAY = r"(?P<day>[0-3]?[0-9])(?:st|nd|rd|th)?"
DATE = (
    r"(?:(?P<year>[12][0-9]{3})[-/.](?P<month>0?[1-9]|1[0-2])[-/.](?P<day>[0-3]?[0-9])(?:t(?=\d))?"
    r"|(?P<day>[0-3]?[0-9])\.(?P<month>0?[1-9]|1[0-2])\.(?P<year>(?:19|20)[0-9]{2})"
    rf"|(?:{DAY}(?: of |[ -]){MONTH}|{MONTH} {DAY}),?[ -](?P<year>[12][0-9]{{3}}))(?![.-]?\d(?!\d:)|[a-z])"
)
WORD = regex.compile(
    rf"{DATE}"
    rf"|(?P<number>(?:(?<![\w.)-])-)?\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?)(?![,.]?\d)"  # 1,250.50
    rf"|(?P<number>\d+)(?:st|nd|rd|th)\b|v(?P<number>\d+(?:\.\d+)+)\b"
    rf"|(?P<number>\d+(?:\.\d+)?)(?=[a-z]{{2,3}}\b)"  # 16gb is 16 gb
    rf"|(?<=\w')s\b(?P<possessive>)"
    rf"|(?:(?<![\w.)-])-(?=\d))?{SPACED}+(?:(?<=\d)[-.,:/](?=\d){SPACED}+)*"  # -3, 22.04, 10:30, 27-21
    rf"(?:(?<=\b[a-z]{{1,2}})(?:\+\+?|[#-])(?!\w))?"  # c++, a-
    rf"|{LETTER}|[#%]",
    regex.VERSION1,
)
ISO_DATE = re.compile(r"(\d{4})-(0[1-9]|1[0-2])-(\d\d)")


class Word(NamedTuple):
    """A word in its one spelling, and its characters in the folded text."""

    text: str
    start: int
    end: int


def fold(text: str, keep_case: bool = False) -> str:
    """Without the differences that readers pass over: case, accents, and the forms of letters and dashes."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text)
        text = OPTIONAL.sub("", text if keep_case else text.casefold())
        text = unicodedata.normalize("NFC", text).translate(LETTER_FORMS)
    return text if keep_case else text.lower()


def find_words(folded: str) -> list[Word]:
    """`22.04` is one word, `1,250` is `1250`, and `5 March 2024` is `2024-03-05`."""
    words = []
    for match in WORD.finditer(folded):
        if month := match["month"]:
            number = int(month) if month.isdigit() else [name[:3] for name in MONTHS].index(month[:3]) + 1
            words.append(Word(f"{match['year']}-{number:02}-{int(match['day']):02}", *match.span()))
        elif match["possessive"] is None:
            words.append(Word((match["number"] or "").replace(",", "") or match[0], *match.span()))
    return words


def split_words(text: str) -> tuple[str, ...]:
    if text.isascii() and (text.isalpha() or text.isdigit()):  # most cells
        return (text.lower(),)
    return tuple(word.text for word in find_words(fold(text)))


def split_name(name: str) -> tuple[str, ...]:
    """As `split_words`, but `unitPrice` is two words too."""
    return split_words(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name))


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    is_english = word.isascii() and not has_digit(word)
    return stemmer("english").stemWord(word) if is_english else word  # a stemmer holds state, so none is shared
