"""The English in which people ask about tables. Values and columns' own names are matched in any language."""

from functools import lru_cache

from .words import STOP_WORDS, stem


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These say nothing of which row or column is meant.
FILLERS = STOP_WORDS | _words(
    "according all am any associated assigned belong belongs called come comes configured correspond corresponding "
    "corresponds current currently data display entries entry equal equals exactly fetch file find get gets give "
    "given go goes got happen happened held hold holds item items kind know left like list listed lists look made "
    "make makes match matches matching named need now number one ones please put record recorded records right row "
    "rows say says see set setting settings sheet show shown shows spreadsheet still table take takes tell took under "
    "up us use used uses using value values variable want whats will"
)
# These tie a row to its own person, place, date or amount, as in "Who placed order 17?", and need no column.
LINKING = _words(
    "address based bought came charge charged date day found issued live lives located ordered owe owes paid pay "
    "placed play played plays run runs sent sits work works"
)
ASKING = _words("what whats which who whom whose when where why how")
OPERATIONS = {
    **dict.fromkeys(["sum", "total", "altogether", "combined"], "sum"),
    **dict.fromkeys(["average", "mean", "avg"], "average"),
    **dict.fromkeys(["count"], "count"),
    **dict.fromkeys(_words("maximum max highest largest biggest greatest most"), "maximum"),
    **dict.fromkeys(_words("minimum min lowest smallest least fewest"), "minimum"),
    **dict.fromkeys(_words("median first last latest earliest newest oldest youngest longest shortest"), "other"),
    **dict.fromkeys(_words("best worst top bottom difference compare each every per distinct unique"), "other"),
}
PRICE_EXTREMES = {"cheapest": "minimum", "priciest": "maximum"}  # these name a column too
# After one of these, the row that a question names is not the row that it asks about.
RELATIONS = _words(
    "after before above below over between than not except besides excluding without other next previous same never "
    "t since until more less fewer larger smaller bigger higher lower older younger cheaper"
)
# A word, and what a column's name or a key may have in its place.
SHORT_FORMS = (
    "number no num nr #", "quantity qty", "department dept", "database db", "maximum max", "minimum min",
    "average avg", "position pos", "points pts", "population pop", "description desc", "address addr",
    "password pass pwd passwd", "directory dir folder", "environment env", "configuration config", "amount amt",
    "percent percentage pct %", "temperature temp", "telephone phone tel", "extension ext", "identifier id",
    "connections connection conn", "seconds secs sec", "version ver", "username user", "hostname host",
    "language lang", "application app", "colour color", "licence license",
)  # fmt: skip
PRICES = _words("price cost fee charge rate amount expensive cheap cheapest priciest")
SYNONYMS = (
    *SHORT_FORMS, " ".join(PRICES), "salary pay paid earn wage income", "stock inventory quantity qty units available",
    "age old", "weight weigh heavy mass", "height tall", "length long duration", "size big large area",
    "population inhabitants people residents live", "author wrote written writer", "winner won win wins champion",
    "birth born dob birthday", "death died", "nation country nationality", "rank position place finish pos",
    "venue stadium ground site", "opponent against", "attendance attend crowd", "job role title position occupation",
    "manager boss supervisor reports", "status state", "email mail", "customer client buyer", "sales sold sell",
    "supplier vendor", "category type", "city town", "hired joined start started", "eol life support end",
    "id number code", "date day", "volume traded",
)  # fmt: skip
# What a question word asks for, by the words in a column's name.
CUES = {
    "who": _words(
        "name person employee owner author customer client manager player user contact assignee driver winner artist "
        "director student member"
    ),
    "when": _words("date year time day month timestamp created season"),
    "where": _words("location city country place venue address site office region room town warehouse"),
    "why": _words("reason cause"),
    "much": PRICES | _words("total salary balance"),
    "many": _words("quantity qty count stock units volume"),
}


@lru_cache(maxsize=1 << 12)
def spellings(word: str) -> frozenset[str]:
    """The word in the singular and the plural, and its short forms."""
    if len(word) > 2 and word.isalpha():
        forms = {word + "s", word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ies") + "y"}
    else:
        forms = set()
    return frozenset({word, *forms}.union(*(group.split() for group in SHORT_FORMS if word in group.split())))


@lru_cache(maxsize=1 << 16)
def likeness(asked: str, name: str) -> float:
    """How surely a question's word means a word of a column's name: from 1, if it is that word, to 0."""
    if asked == name:
        return 1
    if name in spellings(asked):
        return 0.9
    if _root(asked) == _root(name):
        return 0.8
    return 0.6 if _meanings(asked) & _meanings(name) else 0


def _root(word: str) -> str:
    """The same for `directed` and `director`, or `own` and `owner`."""
    root = stem(word)
    return root[:-2] if len(root) > 4 and root.endswith(("er", "or")) else root.removesuffix("e")


@lru_cache(maxsize=1 << 12)
def _meanings(word: str) -> frozenset[str]:
    return frozenset(group for group in SYNONYMS if stem(word) in map(stem, group.split()))
