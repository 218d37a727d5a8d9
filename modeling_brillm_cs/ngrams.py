"""The control: interpolated modified Kneser-Ney n-grams (Chen and Goodman 1998), unpruned."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .graph import kneser_ney_discounts
from .links import spread
from .predictors import Prediction


class Level(NamedTuple):
    """The n-grams of one length. A key is (index of the first n - 1 tokens in the level below) * V + the last."""

    keys: Tensor
    mass: Tensor  # each n-gram's discounted probability
    backoff: Tensor  # for each context, the weight of the level below


class KneserNey:
    """Counts n-grams of up to `order` tokens in a stream of ids.

    Example:
        >>> evaluate(model, documents, KneserNey(stream, len(tokenizer)))
    """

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

    def _contexts(self, tokens: Tensor) -> list[Tensor]:
        """For each level, the index of the n - 1 tokens that end with each of (B, T), or -1 if they were never seen."""
        contexts = [torch.zeros_like(tokens)]
        for level in self.levels[:-1]:
            before = contexts[-1].roll(1, dims=1)
            before[:, 0] = 0 if len(contexts) == 1 else -1
            wanted = before * self.size + tokens
            index = torch.searchsorted(level.keys, wanted).clamp(max=len(level.keys) - 1)
            contexts.append(torch.where(level.keys[index] == wanted, index, -1))
        return contexts

    def __call__(self, tokens: Tensor, steps: int) -> Iterator[Prediction]:
        """A `Predictor`."""
        unigrams = torch.full((self.size,), float(self.levels[0].backoff[0]) / self.size)
        unigrams[self.levels[0].keys] += self.levels[0].mass
        for start in range(0, tokens.shape[1], steps):
            early = min(start, len(self.levels))
            contexts = [part[:, early:].flatten() for part in self._contexts(tokens[:, start - early : start + steps])]
            # From the longest context down, each level gets the weight that those above it left over.
            left, result = torch.ones(len(contexts[0])), torch.zeros(len(contexts[0]), self.size)
            for level, context in zip(self.levels[:0:-1], contexts[:0:-1], strict=True):
                entries, rows = spread(*torch.searchsorted(level.keys, torch.stack([context, context + 1]) * self.size))
                places = level.keys.index_select(0, entries) + ((torch.arange(len(left)) - context) * self.size)[rows]
                result.view(-1).index_add_(0, places, level.mass.index_select(0, entries) * left.index_select(0, rows))
                left = left * torch.where(context >= 0, level.backoff[context], 1)
            yield Prediction(result.addr_(left, unigrams).view(len(tokens), -1, self.size))
