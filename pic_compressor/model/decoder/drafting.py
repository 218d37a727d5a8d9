"""Guesses how a reply goes on from the texts that it may be copying, and checks several guesses in one pass.

A CPU spends most of a step fetching the weights, so a few tokens cost little more than one. The guesses are called a
draft. They never choose a token: they only have its logits ready, in case it is chosen.
"""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from ..attention.cache import MemoryCache
from ..inputs.layout import Text
from .insertions import count_positions
from .reader import Reader
from .window import check_sizes

GAP = chr(0x10FFFF)  # between sources. No vocabulary reaches it
# The chance that a guess is right, by its evidence: the number of tokens that have matched, or 0 where they match in
# two places that go on differently. Rounded from the 135M's replies to everyday requests on Wikipedia's paragraphs.
CHANCES = (0.1, 0.25, 0.55, 0.7, 0.75, 0.8, 0.85, 0.87, 0.9, 0.93)
QUOTING_EVIDENCE = 4  # what a shorter match counts for, in a reply that is expected to copy
PRIOR_TRIES = 4  # how many of a reply's own guesses weigh as much as `CHANCES`
MOST_TOKENS = 6  # in a pass with drafts, of all rows. Past these the arithmetic, and not the fetching, takes the time
TOKEN_COST = 0.11  # of each further token in a pass, as a share of a pass of one


class Drafter:
    """Finds the end of one reply in its `sources`, and guesses that what followed there follows again.

    The reply continues the last source, and is one itself. `is_quoting` says that it is expected to copy.
    """

    def __init__(self, sources: Sequence[Sequence[int]], is_quoting: bool = False) -> None:
        self.sources, self.is_quoting, self.reply = sources, is_quoting, list[int]()
        self._tries, self._hits = Counter[int](), Counter[int]()
        self._expected: deque[tuple[int, int]] = deque()  # the latest guesses, each with its evidence

    @cached_property
    def _spelt_sources(self) -> str:
        return GAP.join(map(_spell, self.sources))

    def append(self, token: int) -> None:
        """Take the reply's next token, and learn from it how far this reply's guesses can be trusted."""
        self.reply.append(token)
        if self._expected:
            guess, evidence = self._expected.popleft()
            self._tries[evidence] += 1
            self._hits[evidence] += guess == token
            if guess != token:
                self._expected.clear()

    def guess(self, count: int) -> tuple[list[int], list[float]]:
        """At most `count` tokens, and the chance of each if those before it are right."""
        text, longest = self._spelt_sources + _spell(self.reply), len(CHANCES) - 1
        length = bisect_left(range(1, longest + 1), True, key=lambda size: text.rfind(text[-size:], 0, -1) < 0)
        if not length:
            return [], []
        first, last = (find(text[-length:], 0, -1) + length for find in (text.find, text.rfind))
        tokens = list(map(ord, text[last : last + count].partition(GAP)[0]))
        start = max(length, QUOTING_EVIDENCE * self.is_quoting)
        evidence = [min(start + at, longest) if at or text[first] == text[last] else 0 for at in range(len(tokens))]
        self._expected = deque(zip(tokens, evidence, strict=True))
        return tokens, [(self._hits[x] + PRIOR_TRIES * CHANCES[x]) / (self._tries[x] + PRIOR_TRIES) for x in evidence]


def _spell(ids: Iterable[int]) -> str:
    """A character for each token, as strings are searched quickly and need no index."""
    return "".join(map(chr, ids))


def propose(drafters: Sequence[Drafter], limit: int) -> list[list[int]]:
    """A draft for each row, of the one length up to `limit` that promises the most steps for its cost."""
    rows = len(drafters)
    if (limit := min(limit, MOST_TOKENS // rows - 1)) < 1:
        return [[] for _ in drafters]
    drafts, chances = zip(*(drafter.guess(limit) for drafter in drafters), strict=True)
    all_right = accumulate(map(math.prod, zip(*chances, strict=False)), mul, initial=1.0)
    rates = [steps / (1 + TOKEN_COST * (rows * width - 1)) for width, steps in enumerate(accumulate(all_right), 1)]
    return [draft[: rates.index(max(rates))] for draft in drafts]


def can_draft(reader: Reader) -> bool:
    """Whether tokens that are read together get the logits that they would one by one, and can be forgotten.

    In 16 bits, rounding would often change the likeliest token. A hook may act on the last position alone.
    """
    decoder = reader.decoder
    is_precise = decoder.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    return decoder.device.type == "cpu" and is_precise and not (decoder.has_hooks or reader.architecture.recurrent)


class Lookahead:
    """Gives the logits of one step after another. With a drafter for each row, a pass may serve several steps."""

    def __init__(self, reader: Reader, cache: MemoryCache, drafters: Sequence[Drafter] = ()) -> None:
        self.reader, self.cache, self.drafters = reader, cache, drafters if can_draft(reader) else ()
        self._drafted: dict[int, list[int]] = {}  # by row, the tokens that have been read and not yet chosen
        self._logits: deque[Tensor] = deque()  # which follow them

    def logits_after(self, tokens: Sequence[int], limit: int) -> Tensor:
        """(rows, vocabulary), once each row has read its token. At most `limit` more will be given.

        A row that the cache holds as finished reads nothing, and gets another's logits.
        """
        live = {number: tokens[number] for number, row in enumerate(self.cache.rows) if not row.is_finished}
        for number, token in live.items() if self.drafters else ():
            self.drafters[number].append(token)
        if not (self._logits and all(self._drafted[number].pop(0) == token for number, token in live.items())):
            self.forget_drafts()
            self._read(live, limit)
        logits = self._logits.popleft()
        if len(self._drafted) == len(tokens):
            return logits
        places = {number: at for at, number in enumerate(self._drafted)}
        return logits[self.reader.tensor([places.get(number, 0) for number in range(len(tokens))])]

    def forget_drafts(self) -> None:
        """Leave the cache with the given tokens alone."""
        self.cache.crop(-len(self._logits))
        self._logits.clear()

    def _read(self, live: dict[int, int], limit: int) -> None:
        reader, cache = self.reader, self.cache
        drafts = propose([self.drafters[number] for number in live], limit) if self.drafters else [[] for _ in live]
        self._drafted = dict(zip(live, drafts, strict=True))
        rows: list[Text] = [[live[at], *self._drafted[at]] if at in live else [] for at in range(len(cache.rows))]
        check_sizes(reader.window, [], count_positions(reader, cache, rows))
        logits = reader.logits(reader.read(cache, rows))
        self._logits.extend(logits.unflatten(0, (len(live), -1)).unbind(1))
        cache.length += len(self._logits)
