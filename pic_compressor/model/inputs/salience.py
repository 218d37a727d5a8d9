"""How much each token is worth keeping, judged from the token and its word alone."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .segments import Tokens

CAPITAL_BONUS = 2.0
DIGIT_BONUS = 5.0


def count_rarity(passages: Iterable[list[int]], vocabulary_size: int) -> Tensor:
    """Each token's inverse document frequency. A token that no passage has is the rarest."""
    counts: Counter[int] = Counter()
    total = 0
    for ids in passages:
        counts.update(set(ids))
        total += 1
    frequency = torch.zeros(vocabulary_size)
    frequency[list(counts)] = torch.tensor(list(counts.values()), dtype=frequency.dtype)
    return math.log(total + 1) - frequency.log1p()


def token_salience(tokens: Tokens, rarity: np.ndarray) -> np.ndarray:
    """Rarity, with a bonus for capitals and digits, raised to the maximum over the token's word."""
    pieces = _pieces(tokens)
    firsts = [piece.lstrip()[:1] for piece in pieces]
    salience = rarity + np.array([CAPITAL_BONUS * first.isupper() + DIGIT_BONUS * first.isdigit() for first in firsts])
    words = _word_starts(pieces)
    return np.repeat(np.maximum.reduceat(salience, words), np.diff([*words, len(pieces)])).astype(np.float32)


def word_means(tokens: Tokens, scores: np.ndarray) -> np.ndarray:
    """Each token's score as its word's mean, so that words are kept whole.

    A space that is a token of its own, as before a number, counts with the next word, or two words would run together.
    """
    pieces = _pieces(tokens)
    words = [at for at in _word_starts(pieces) if not at or pieces[at - 1] != " "]
    lengths = np.diff([*words, len(pieces)])
    return np.repeat(np.add.reduceat(scores, words) / lengths, lengths).astype(np.float32)


def _pieces(tokens: Tokens) -> list[str]:
    return [tokens.text[start:end] for start, end in pairwise([*tokens.starts, len(tokens.text)])]


def _word_starts(pieces: list[str]) -> list[int]:
    return [0, *(i for i in range(1, len(pieces)) if not (_in_word(pieces[i - 1][-1:]) and _in_word(pieces[i][:1])))]


def _in_word(character: str) -> bool:
    # Scripts without case, such as Chinese, mostly have no spaces either: there each token stands alone.
    return character.islower() or character.isupper() or character.isdigit()
