"""One key's cache: the beginnings of recent prompts, and the memories of pieces that may recur anywhere."""

import math
import operator
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count

from ..model.memory.memory import Memory
from .rows import can_crop, held_bytes
from .spans import Span

DEFAULT_BYTES = 10**9
MIN_PASSAGE_CHARACTERS = 32  # a shorter passage could turn up in a prompt by chance
MIN_PREFIX_TOKENS = 8  # fewer are read sooner than they are restored
ITEM_BYTES = 100  # that Python takes for each token of a cached prompt
LIVE_SECONDS = 300  # after its last turn, a conversation leaves its share to the others
MAX_LIVE = 1024
SHARED_OUT = 3 / 4  # of the cache. The rest is for the turns that are yet to come


def common_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    return next(compress(count(), map(operator.ne, first, second)), min(len(first), len(second)))


@dataclass(frozen=True, eq=False)
class _Prefix:
    """A prompt that starts with the first `settled` items of `content` goes on from this one, and replaces it."""

    content: list[Hashable]
    settled: int


@dataclass(frozen=True)
class _Passage:
    text: str


@dataclass(frozen=True)
class _Live:
    """A conversation's first and last times, and its tokens after the system prompt."""

    began: float
    spoke: float
    tokens: int


class ContentCache:
    """Holds up to `budget` bytes, and drops what was used longest ago. Threads may share it."""

    def __init__(self, budget: float = DEFAULT_BYTES) -> None:
        self.budget, self.nbytes = budget, 0
        self.clearings = 0
        self._entries: OrderedDict[Hashable, list[Span]] = OrderedDict()
        self._uses: Counter[Memory] = Counter()  # entries share memories, which count once
        self._live: OrderedDict[int, _Live] = OrderedDict()
        self._token_bytes = 0.0
        self._fingerprint: str | None = None
        self._lock = threading.RLock()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._uses.clear()
            self.nbytes, self.clearings = 0, self.clearings + 1

    def bind(self, fingerprint: str) -> None:
        """Forget what was read with other weights."""
        if self._fingerprint not in (None, fingerprint):
            with self._lock:
                for key in list(self._entries):
                    self._drop(key)
        self._fingerprint = fingerprint

    def piece(self, key: Hashable) -> Memory | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0].memory

    def add_piece(self, key: Hashable, memory: Memory) -> None:
        self._put(key, [Span([key], memory)])

    def add_passage(self, text: str, memory: Memory) -> None:
        """Have a retrieved passage read as its stored memory, wherever a prompt quotes it."""
        if len(text.strip()) >= MIN_PASSAGE_CHARACTERS:
            self.add_piece(_Passage(text.strip()), memory)

    def with_passages(self, text: str) -> list[str | Memory]:
        """`text`, with each passage that it quotes replaced by the memory."""
        with self._lock:
            known = {key.text: spans[0].memory for key, spans in self._entries.items() if isinstance(key, _Passage)}
        parts: list[str | Memory] = []
        done = 0
        for at, _, passage in sorted(
            (at, -len(passage), passage) for passage in known if (at := text.find(passage)) >= 0
        ):
            if at >= done:
                parts += [text[done:at], known[passage]]
                done = at + len(passage)
        return [*parts, text[done:]]

    def prefix(self, content: Sequence[Hashable], faithful: bool) -> list[Span]:
        """The spans of the longest cached beginning of `content`. With `faithful`, only such spans count."""
        with self._lock:
            best: list[Span] = []
            longest, used = 0, None
            for key, spans in self._entries.items():
                if isinstance(key, _Prefix) and (common := common_length(key.content, content)) >= longest:
                    length = _usable_length(spans, common, faithful)
                    if length >= longest:
                        best, longest, used = spans, length, key
            if longest < MIN_PREFIX_TOKENS:
                return []
            self._entries.move_to_end(used)
        found = []
        for span in best:
            if longest > 0:
                found.append(span if len(span.content) <= longest else span.first(longest))
            longest -= len(span.content)
        return found

    def add_prefix(self, spans: list[Span], settled: int) -> None:
        """Keep as many of a prompt's first spans as fit, in place of the prompts from which it goes on."""
        sizes = accumulate(map(_size, spans))
        spans = [span for span, size in zip(spans, sizes, strict=True) if size <= self.budget]
        content = [item for span in spans for item in span.content]
        with self._lock:
            for key, known in list(self._entries.items()):
                if isinstance(key, _Prefix):
                    common = common_length(key.content, content)
                    _share_equal_spans(spans, known, common)
                    if common >= key.settled:
                        self._drop(key)
            for span in spans:
                if span.is_text and not span.memory.levels:
                    self._token_bytes = span.memory.slots.nbytes / len(span.memory)
            if spans:
                self._put(_Prefix(content, min(max(settled, 1), len(content))), spans)

    def share(self, conversation: int, system_tokens: int, tokens: int) -> float:
        """Count a conversation's turn. How many tokens of text, after its system prompt, may it keep?

        The cache is shared out evenly among those that have spoken since it began, and what one leaves goes to the
        others. There is no limit at first sight, as nothing shows yet that keeping it would pay.
        """
        now = time.monotonic()
        with self._lock:
            before = self._live.pop(conversation, None)
            began = before.began if before and now - before.spoke < LIVE_SECONDS else now
            self._live[conversation] = _Live(began, now, tokens)
            if len(self._live) > MAX_LIVE:
                self._live.popitem(last=False)
            since = max(began, now - LIVE_SECONDS)
            sizes = sorted(live.tokens for live in self._live.values() if live.spoke >= since)
        if began == now or not self._token_bytes:
            return math.inf
        room = SHARED_OUT * (self.budget / self._token_bytes - system_tokens)
        for served, size in enumerate(sizes):
            if size > (even := room / (len(sizes) - served)):
                return even
            room -= size
        return math.inf

    def _put(self, key: Hashable, spans: list[Span]) -> None:
        with self._lock:
            if key in self._entries:
                self._drop(key)
            if sum(map(_size, spans)) > self.budget:
                return
            self._entries[key] = spans
            for span in spans:
                self.nbytes += _size(span) - held_bytes(span.memory) * (span.memory in self._uses)
                self._uses[span.memory] += 1
            while self.nbytes > self.budget:
                self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        for span in self._entries.pop(key):
            self._uses[span.memory] -= 1
            if not self._uses[span.memory]:
                del self._uses[span.memory]
            self.nbytes -= _size(span) - held_bytes(span.memory) * (span.memory in self._uses)


def _size(span: Span) -> int:
    codes = 0 if span.codes is None else span.codes.nbytes
    return held_bytes(span.memory) + codes + ITEM_BYTES * len(span.content if span.is_text else span.memory)


def _usable_length(spans: list[Span], common: int, faithful: bool) -> int:
    """How many of the first `common` items the spans can stand for."""
    length = usable = 0
    whole_tokens = math.inf  # since the last span without its end. Sliding layers need a window of them
    for span in spans:
        if faithful and not span.is_faithful:
            break
        if (length := length + len(span.content)) > common:
            return common if span.is_text and can_crop(span.memory) else usable
        whole_tokens = whole_tokens + span.memory.num_tokens if span.has_end else 0
        if span.has_end and whole_tokens >= span.memory.window:
            usable = length
    return usable


def _share_equal_spans(spans: list[Span], known: list[Span], common: int) -> None:
    """Prompts that began together have each read their system prompt, and one copy is enough."""
    for at, (span, other) in enumerate(zip(spans, known, strict=False)):
        common -= len(span.content)
        if common < 0 or len(span.content) != len(other.content) or not (span.is_faithful and other.is_faithful):
            return
        spans[at] = other if other.has_end and span.has_end else span
