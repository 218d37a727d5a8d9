"""The control: interpolated modified Kneser-Ney n-grams (Chen and Goodman 1998), unpruned."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .graph import kneser_ney_discounts


class Level(NamedTuple):
    """The n-grams of one length. A key is (index of the first n - 1 tokens in the level below) * V + the last."""

    keys: Tensor
    mass: Tensor  # each n-gram's discounted probability
    backoff: Tensor  # for each context, the weight of the level below


class KneserNey:
    def __init__(self, stream: Tensor, vocab_size: int, order: int = 5) -> None:
        self.size, self.levels = vocab_size, []
        stream = stream.long()
        index = torch.zeros(len(stream) + 1, dtype=torch.long)  # of the (n - 1)-gram that starts at each position
        tables: list[tuple[Tensor, Tensor]] = []
        for n in range(min(order, len(stream))):
            keys, longer, counts = (index[:-1] * vocab_size + stream[n:]).unique(
                return_inverse=True, return_counts=True
            )
            if tables:
                # Below the top level, an n-gram counts the different tokens that come before it.
                suffixes = torch.empty_like(keys).scatter_(0, longer, index[1:])
                tables[-1] = tables[-1][0], torch.bincount(suffixes, minlength=len(tables[-1][0]))
            tables.append((keys, counts))
            index = longer
        num_contexts = 1
        for keys, counts in tables:
            contexts, taken = keys // vocab_size, kneser_ney_discounts(counts)[counts.clamp(max=3)].double()
            totals = torch.bincount(contexts, counts.double(), num_contexts)
            backoff = torch.where(totals > 0, torch.bincount(contexts, taken, num_contexts) / totals, 1.0)
            self.levels.append(Level(keys, ((counts - taken) / totals[contexts].clamp(min=1)).float(), backoff.float()))
            num_contexts = len(keys)

    def probabilities(self, documents: Sequence[Tensor]) -> Tensor:
        """The probability of every token after the first, document after document."""
        tokens = torch.cat(list(documents)).long()
        follows = torch.cat([torch.arange(len(document)) > 0 for document in documents])
        result = torch.full((len(tokens),), 1 / self.size)
        context = torch.zeros_like(tokens)  # the index of the n - 1 tokens before each, or -1 if never seen
        for level in self.levels:
            wanted = context * self.size + tokens
            index = torch.searchsorted(level.keys, wanted).clamp(max=len(level.keys) - 1)
            found = level.keys[index] == wanted
            result = torch.where(context >= 0, level.mass[index] * found + level.backoff[context] * result, result)
            context = torch.where((found.roll(1)) & follows, index.roll(1), -1)
        return result[follows]
