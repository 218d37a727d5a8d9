"""The graph's structure: which edges own a matrix, and the prior over all of them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .backend import kernels_for
from .configuration_brillm_cs import BrillmCsConfig
from .links import Links, pack, spread, unpack
from .phrases import Phrases, count_paths, passage_numbers


def kneser_ney_discounts(counts: Tensor) -> Tensor:
    """Chen and Goodman's discounts for counts of 0, 1, 2 and more, kept inside (0, count) on tiny corpora."""
    n = torch.bincount(counts.clamp(max=5), minlength=6)[1:5].clamp(min=1).float()
    k = torch.arange(1, 4, device=counts.device)
    discounts = k - (k + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
    return nn.functional.pad(torch.minimum(discounts.clamp(min=0.1), k - 0.05), (1, 0))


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
    paths: Tensor  # the keys and counts of bigrams and phrases, packed

    def __init__(self, config: BrillmCsConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("edges", torch.arange(config.num_edges, dtype=torch.int32))
        if config.path_bytes:
            self.register_buffer("paths", torch.zeros(config.path_bytes, dtype=torch.uint8))
        else:
            self.register_buffer("bigrams", torch.arange(config.num_bigrams, dtype=torch.int32))
            self.register_buffer("counts", torch.ones(config.num_bigrams, dtype=torch.int32))
        self._derived: dict[torch.device, tuple[Links, Prior, Phrases | None]] = {}
        self.register_load_state_dict_post_hook(Graph._forget)

    def _forget(self, _keys: object) -> None:
        self._derived.clear()

    def _derive(self) -> tuple[Links, Prior, Phrases | None]:
        config, device = self.config, self.edges.device
        if device not in self._derived:
            with torch.inference_mode(False):
                size, bigrams = config.vocab_size, config.num_bigrams
                if config.path_bytes:
                    keys, counts = unpack(self.paths, bigrams + config.num_phrases, size)
                else:
                    keys, counts = self.bigrams, self.counts
                prior = Prior.from_counts(keys[:bigrams], counts[:bigrams], size)
                phrases = Phrases.from_counts(keys, counts, config) if config.prior_order > 2 else None
                self._derived[device] = Links.from_keys(self.edges, size), prior, phrases
        return self._derived[device]

    def tables(self) -> tuple[Links, Prior]:
        """The edges that own a matrix (edge i owns row i of the table), and the bigram prior."""
        return self._derive()[:2]

    def phrases(self) -> Phrases | None:
        return self._derive()[2]


def count_graph(tokens: Tensor, config: BrillmCsConfig) -> tuple[dict[str, Tensor], dict[str, int]]:
    """A `Graph`'s state dict, and the sizes that its config needs, from a stream of token ids."""
    if len(tokens) < 2:
        raise ValueError("The corpus is empty: a graph needs at least two tokens.")
    size = config.vocab_size
    check_ids(tokens, size)
    bigrams, counts = torch.unique(tokens[:-1].int() * size + tokens[1:].int(), return_counts=True)
    edges = bigrams[counts.argsort(descending=True, stable=True)[: config.max_edges]].sort().values
    sizes = {"num_edges": len(edges), "num_bigrams": len(bigrams), "num_phrases": 0, "path_bytes": 0}
    if config.prior_order == 2:
        return {"edges": edges, "bigrams": bigrams, "counts": counts.int()}, sizes
    passages = passage_numbers(tokens, config.eos_token_id)
    keys, counts = count_paths(tokens, passages, config)
    paths = pack(keys, counts, size)
    return {"edges": edges, "paths": paths}, {
        **sizes,
        "num_phrases": len(keys) - len(bigrams),
        "path_bytes": len(paths),
    }


def check_ids(ids: Tensor, size: int, name: str = "input_ids") -> None:
    low, high = map(int, torch.aminmax(ids))
    if low < 0 or high >= size:
        raise ValueError(
            f"{name} holds {low if low < 0 else high}, outside the vocabulary (0 to {size - 1}). "
            "Use the tokenizer that was saved with this model."
        )
