"""The graph's structure: which edges own a matrix, and the bigram prior over all of them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .backend import kernels_for

NO_ROW = -1


def kneser_ney_discounts(counts: Tensor) -> Tensor:
    """Chen and Goodman's discounts for counts of 0, 1, 2 and more, kept inside (0, count) on tiny corpora."""
    n = torch.bincount(counts.clamp(max=5), minlength=6)[1:5].clamp(min=1).float()
    k = torch.arange(1, 4, device=counts.device)
    discounts = k - (k + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
    return nn.functional.pad(torch.minimum(discounts.clamp(min=0.1), k - 0.05), (1, 0))


def spread(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Every index in the ranges [starts, ends), and the number of the range that it came from."""
    lengths = ends - starts
    owner = torch.repeat_interleave(lengths)
    return torch.arange(len(owner), device=owner.device) + (ends - lengths.cumsum(0))[owner], owner


class Links(NamedTuple):
    """A sparse V x V matrix in compressed rows. `keys` are source * V + target, sorted, and end with a sentinel."""

    keys: Tensor
    starts: Tensor
    targets: Tensor

    @classmethod
    def from_keys(cls, keys: Tensor, size: int) -> "Links":
        keys = nn.functional.pad(keys.long(), (0, 1), value=size * size)
        return cls(keys, torch.searchsorted(keys, torch.arange(size + 1, device=keys.device) * size), keys % size)

    def find(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Each pair's index, or -1, which is the sentinel's."""
        wanted = sources * (len(self.starts) - 1) + targets
        index = torch.searchsorted(self.keys, wanted)
        return torch.where(self.keys[index] == wanted, index, NO_ROW)


class Prior(NamedTuple):
    """Interpolated Kneser-Ney bigrams: P(v | u) = mass[u, v] + backoff[u] * unigram[v]."""

    links: Links
    counts: Tensor
    mass: Tensor
    backoff: Tensor
    unigram: Tensor
    totals: Tensor
    discounts: Tensor

    @classmethod
    def from_counts(cls, keys: Tensor, counts: Tensor, size: int) -> "Prior":
        links, counts = Links.from_keys(keys, size), counts.long()
        sources, discounts = keys.long() // size, kneser_ney_discounts(counts)
        taken = discounts[counts.clamp(max=3)]
        totals = taken.new_zeros(size).index_add_(0, sources, counts.float())
        backoff = torch.where(totals > 0, taken.new_zeros(size).index_add_(0, sources, taken) / totals, 1.0)
        unigram = torch.bincount(links.targets[:-1], minlength=size).float() + 0.5
        mass = nn.functional.pad((counts - taken) / totals[sources], (0, 1))
        return cls(links, nn.functional.pad(counts, (0, 1)), mass, backoff, unigram / unigram.sum(), totals, discounts)

    def after(self, sources: Tensor) -> Tensor:
        """P(. | u) for each source: (N,) -> (N, V)."""
        if kernels := kernels_for(sources):
            return kernels.prior_after(self, sources)
        index, owner = spread(self.links.starts[sources], self.links.starts[sources + 1])
        probabilities = self.backoff[sources, None] * self.unigram
        probabilities[owner, self.links.targets[index]] += self.mass[index]
        return probabilities

    def of(self, sources: Tensor, targets: Tensor, leave_out: bool = False) -> Tensor:
        """P(v | u) for each pair. `leave_out` takes one occurrence of the pair out of the counts, as in unseen text."""
        counts = (self.counts[self.links.find(sources, targets)] - int(leave_out)).clamp(min=0)
        mass = (counts - self.discounts[counts.clamp(max=3)]) / (self.totals[sources] - int(leave_out)).clamp(min=1)
        return mass + self.backoff[sources] * self.unigram[targets]


class Graph(nn.Module):
    """Stores only integers, so no dtype rounds it; what is derived from them is rebuilt on each device."""

    edges: Tensor
    bigrams: Tensor
    counts: Tensor

    def __init__(self, size: int, num_edges: int, num_bigrams: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("edges", torch.arange(num_edges, dtype=torch.int32))
        self.register_buffer("bigrams", torch.arange(num_bigrams, dtype=torch.int32))
        self.register_buffer("counts", torch.ones(num_bigrams, dtype=torch.int32))
        self._derived: dict[torch.device, tuple[Links, Prior]] = {}
        self.register_load_state_dict_post_hook(Graph._forget)

    def _forget(self, _keys: object) -> None:
        self._derived.clear()

    def tables(self) -> tuple[Links, Prior]:
        """The edges that own a matrix (edge i owns row i of the table), and the prior."""
        device = self.edges.device
        if device not in self._derived:
            with torch.inference_mode(False):
                prior = Prior.from_counts(self.bigrams, self.counts, self.size)
                self._derived[device] = Links.from_keys(self.edges, self.size), prior
        return self._derived[device]


def count_graph(tokens: Tensor, size: int, max_edges: int) -> dict[str, Tensor]:
    """A `Graph`'s state dict, from a stream of token ids."""
    if len(tokens) < 2:
        raise ValueError("The corpus is empty: a graph needs at least two tokens.")
    check_ids(tokens, size)
    bigrams, counts = torch.unique(tokens[:-1].int() * size + tokens[1:].int(), return_counts=True)
    frequent = counts.argsort(descending=True, stable=True)[:max_edges]
    return {"edges": bigrams[frequent].sort().values, "bigrams": bigrams, "counts": counts.int()}


def check_ids(ids: Tensor, size: int, name: str = "input_ids") -> None:
    low, high = map(int, torch.aminmax(ids))
    if low < 0 or high >= size:
        raise ValueError(
            f"{name} holds {low if low < 0 else high}, outside the vocabulary (0 to {size - 1}). "
            "Use the tokenizer that was saved with this model."
        )
