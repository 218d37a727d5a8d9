"""Cuts a text into segments, and each segment into one block for each slot."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from ..configuration_pic import PicCompressorConfig
from ..portable import Portable

PARAGRAPH_END = re.compile(r"(?<=\n)[^\S\n]*\n")
SENTENCE_END = re.compile(r"[.!?][\"'”’)\]]*(?=\s)|[。！？][”’」』）]*|\n")
# Added to each token's salience, so that a run of common words still fills a block.
DENSE_FLOOR = 1.0


@dataclass
class Tokens(Portable):
    text: str
    ids: list[int]
    starts: list[int]  # the character at which each token starts


@dataclass
class Segment:
    ids: np.ndarray  # (tokens,)
    salience: np.ndarray  # (tokens,)
    edges: np.ndarray  # (slots + 1,): block t is tokens edges[t] to edges[t + 1]
    first_slot: int  # of its text's memory
    blocks: np.ndarray | None = (
        None  # (tokens,): each token's block, where blocks are no runs. `edges` gives their sizes
    )
    embeddings: Tensor | None = None  # of a picture, whose ids do not give them

    @property
    def slots(self) -> int:
        return len(self.edges) - 1


def equal_blocks(salience: np.ndarray, slots: int) -> np.ndarray:
    """Blocks of one length, to within a token: the paper's cut."""
    return np.arange(slots + 1) * len(salience) // slots


def dense_blocks(salience: np.ndarray, slots: int) -> np.ndarray:
    """Blocks of equal summed salience: short over names and numbers, long over common words."""
    weight = salience.astype(np.float64) + DENSE_FLOOR
    middles = weight.cumsum() - weight / 2
    order = np.arange(slots + 1)
    edges = np.searchsorted(middles, order * weight.sum() / slots)
    return np.minimum(np.maximum.accumulate(edges - order), len(salience) - slots) + order  # none is empty


def salient_blocks(salience: np.ndarray, slots: int) -> np.ndarray:
    """Each block ends on one of the most salient tokens; the last also takes whatever follows it."""
    ends = np.sort(np.argsort(-salience, kind="stable")[:slots]) + 1
    return np.concatenate([[0], ends[:-1], [len(salience)]])


BLOCK_CUTS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "equal": equal_blocks,
    "dense": dense_blocks,
    "salient": salient_blocks,
}


def check_ratio(ratio: float) -> float:
    if not 1 <= ratio < math.inf:
        raise ValueError(f"The ratio is tokens for each slot, and must be a finite number of at least 1, not {ratio}.")
    return ratio


def count_slots(tokens: int, ratio: float, slots: int | None) -> int:
    """⌈tokens / ratio⌉, or `slots` where that is given. No text gets more slots than it has tokens."""
    if slots is not None:
        if not isinstance(slots, int | np.integer) or slots < 1:
            raise ValueError(f"slots must be a whole number of at least 1, not {slots!r}.")
        return min(int(slots), tokens)
    return math.ceil(tokens / check_ratio(ratio))


def segment_edges(tokens: Tokens, size: int) -> list[int]:
    """Cut at the last paragraph end, or else sentence end, in the second half of each run of `size` tokens."""
    edges = [0]
    while len(tokens.ids) - edges[-1] > size:
        low, high = edges[-1] + (size + 1) // 2, edges[-1] + size
        edge = high
        for pattern in (PARAGRAPH_END, SENTENCE_END):
            if ends := [
                match.end() for match in pattern.finditer(tokens.text, tokens.starts[low], tokens.starts[high])
            ]:
                edge = bisect_right(tokens.starts, ends[-1], low, high + 1) - 1
                break
        edges.append(edge)
    return [*edges, len(tokens.ids)]


def text_edges(tokens: Tokens, size: int) -> list[tuple[int, int]]:
    """`segment_edges` as (token, character), for pieces that are used apart. None of them is blank."""
    text, edges = tokens.text, [(0, 0)]
    last_word = len(text.rstrip())
    for previous, edge in pairwise(segment_edges(tokens, size)[:-1]):
        if tokens.starts[edge] < last_word and text[tokens.starts[previous] : tokens.starts[edge]].strip():
            edges.append((edge, tokens.starts[edge]))
    return [*edges, (len(tokens.ids), len(text))]


def cut(tokens: Tokens, salience: np.ndarray, slots: int, config: PicCompressorConfig) -> list[Segment]:
    """Segments whose slots follow their length, and add up to `slots`."""
    total, ids = len(tokens.ids), np.array(tokens.ids)
    # Tokens before an edge -> slots before it. A segment too short to earn a slot joins the one before it.
    shares = {-(-edge * slots // total): edge for edge in segment_edges(tokens, config.segment_size)}
    firsts, edges = list(shares), list(shares.values())
    return [
        Segment(
            ids[start:end], salience[start:end], BLOCK_CUTS[config.blocks](salience[start:end], last - first), first
        )
        for (first, last), (start, end) in zip(pairwise(firsts), pairwise(edges), strict=True)
    ]


def block_spans(tokens: Tokens, segments: list[Segment]) -> list[tuple[int, int]]:
    """Each block's characters. Together they are the whole text."""
    ends = np.concatenate([np.diff(segment.edges) for segment in segments]).cumsum()
    return list(pairwise([0, *(tokens.starts[end] for end in ends[:-1]), len(tokens.text)]))
