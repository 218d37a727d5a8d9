"""Cuts long content into pieces that recur from prompt to prompt, and keeps the pieces' memories."""

import re
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise

from ..model.inputs.segments import PARAGRAPH_END, SENTENCE_END, count_slots, text_edges
from ..model.inputs.vision import Picture
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel

LONG_TOKENS = 128  # shorter content stays text
TAIL_TOKENS = 128  # the most that stays text at the end of a prompt
MIN_PIECE_TOKENS = 64
MAX_PIECE_TOKENS = 256  # or a segment, if that is longer
MIN_PASSAGE_CHARACTERS = 32  # a shorter passage could turn up in a prompt by chance
BREAKS = (PARAGRAPH_END, re.compile(r"\n"), SENTENCE_END, re.compile(r"(?= )"))
DEFAULT_BYTES = 10**9

Key = tuple[str, int | None]  # a text, and its number of slots: negated for a picture, None for a store's passage


@dataclass(frozen=True)
class Piece:
    """Text that will be read as a memory, and has that memory's length. Of a `picture`, the text is its digest."""

    text: str
    num_tokens: int
    slots: int
    picture: Picture | None = None

    @property
    def key(self) -> Key:
        return self.text, -self.slots if self.picture else self.slots

    def __len__(self) -> int:
        return self.slots


def split(model: PicCompressorModel, text: str, ratio: float, is_last: bool = False) -> list[str | Piece]:
    """`text` as pieces if it is long. The end of a prompt's last text, where the question stands, stays as it is."""
    if ratio == 1:
        return [text]
    end = _tail_start(model, text) if is_last else len(text)
    pieces = [piece for run in _paragraph_runs(model, text[:end]) for piece in _pieces(model, run, ratio)]
    return [*pieces, text[end:]] if sum(piece.num_tokens for piece in pieces) >= LONG_TOKENS else [text]


def _tail_start(model: PicCompressorModel, text: str) -> int:
    """The first of the strongest kind of break among the last tokens."""
    text = text.rstrip()
    offset = max(len(text) - 32 * TAIL_TOKENS, 0)
    starts = model.source_layout.tokenize(text[offset:]).starts
    if len(starts) <= TAIL_TOKENS:
        return offset
    first = offset + starts[-TAIL_TOKENS]
    found = (pattern.search(text, first, len(text) - 1) for pattern in BREAKS)
    return next((match.end() for match in found if match), first)


def _paragraph_runs(model: PicCompressorModel, text: str) -> list[str]:
    """Every long paragraph ends a run, so a document gives the same runs whatever text it is joined to."""
    if not text.strip():
        return []
    edges, size, last_word = [0], 0, len(text.rstrip())
    for start, end in pairwise([0, *(match.end() for match in PARAGRAPH_END.finditer(text, 0, last_word))]):
        if text[start:end].strip():
            size += len(model.source_layout.ids(text[start:end]))
        if size >= MIN_PIECE_TOKENS:
            edges.append(end)
            size = 0
    return [text[start:end] for start, end in pairwise([*edges, len(text)])]


def _pieces(model: PicCompressorModel, run: str, ratio: float) -> list[Piece]:
    edges = text_edges(model.source_layout.tokenize(run), max(MAX_PIECE_TOKENS, model.config.segment_size))
    return [
        Piece(run[start:end], last - first, count_slots(last - first, ratio, None))
        for (first, start), (last, end) in pairwise(edges)
    ]


class ContentCache:
    """Memories by their text, within `budget` bytes. Those used longest ago make room. Threads may share it."""

    def __init__(self, budget: float = DEFAULT_BYTES) -> None:
        self.budget, self.nbytes = budget, 0
        self._memories: OrderedDict[Key, Memory] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Memory | None:
        with self._lock:
            if key in self._memories:
                self._memories.move_to_end(key)
            return self._memories.get(key)

    def put(self, key: Key, memory: Memory) -> None:
        with self._lock:
            if key in self._memories:
                self.nbytes -= _size(key, self._memories.pop(key))
            if _size(key, memory) <= self.budget:
                self._memories[key] = memory
                self.nbytes += _size(key, memory)
            while self.nbytes > self.budget:
                self.nbytes -= _size(*self._memories.popitem(last=False))

    def add_passage(self, text: str, memory: Memory) -> None:
        """Have a retrieved passage read as its stored memory, wherever a prompt quotes it."""
        if len(text.strip()) >= MIN_PASSAGE_CHARACTERS:
            self.put((text.strip(), None), memory)

    def with_passages(self, text: str) -> list[str | Memory]:
        """`text`, with each passage that it quotes replaced by the memory."""
        with self._lock:
            known = {own: memory for (own, slots), memory in self._memories.items() if slots is None}
        parts: list[str | Memory] = []
        found = sorted((at, -len(own), own) for own in known if (at := text.find(own)) >= 0)
        done = 0
        for at, _, own in found:
            if at >= done:
                parts += [text[done:at], known[own]]
                done = at + len(own)
        return [*parts, text[done:]]


def _size(key: Key, memory: Memory) -> int:
    return sys.getsizeof(key[0]) + memory.nbytes
