"""The prior's longer paths: n-grams of three tokens or more, and the gate that weighs them.

They continue the bigrams' table as a trie. A path of one token has the token's id, entry j has the id V + j, and a key
is (id of the path without its last token) * V + that token. A phrase's count is the number of documents that hold it,
so the document that is being trained on can be taken out again.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_brillm_cs import BrillmCsConfig
from .links import Links, spread

FEATURES_PER_LEVEL = 5
# A document adds this much mass. The first one adds only 1, or nothing at lengths where one document is too few.
DOCUMENT_MASS = 4
LONGEST_PASSAGE, FEWEST_PASSAGES = 16_384, 64


def passage_numbers(tokens: Tensor, end_token: int | None) -> Tensor:
    """Each token's document. A long one counts as several, so that a corpus of one book has phrases too."""
    index = torch.arange(len(tokens), device=tokens.device)
    since_start = index if end_token is None else index - (index * (tokens == end_token)).cummax(0).values
    return (since_start % max(1, min(LONGEST_PASSAGE, len(tokens) // FEWEST_PASSAGES)) == 0).cumsum(0)


def count_paths(tokens: Tensor, passages: Tensor, config: BrillmCsConfig) -> tuple[Tensor, Tensor]:
    """The sorted keys of all bigrams and of the phrases that are kept, and the number of passages that hold each."""
    size, limit = config.vocab_size, config.max_phrases
    ends, ids = torch.arange(len(tokens), device=tokens.device), tokens.long()  # of the kept paths, in the text
    all_keys, all_counts, next_id = [], [], size
    for length in range(2, config.prior_order + 1):
        goes_on = ends + 1 < len(tokens)
        ends = ends[goes_on] + 1
        occurrences, by_key = (ids[goes_on] * size + tokens[ends]).sort(stable=True)
        ends = ends[by_key]
        keys, entries = occurrences.unique_consecutive(return_inverse=True)
        is_new = (entries.diff(prepend=entries[:1] - 1) != 0) | (passages[ends].diff(prepend=ends[:1]) != 0)
        counts = torch.bincount(entries[is_new], minlength=len(keys))
        least = 1 if length <= config.complete_order else 2
        if length > 2:
            if int((counts >= least).sum()) > limit:
                least = int(counts.kthvalue(len(counts) - limit).values) + 1
            limit -= int((counts >= least).sum())
        kept = counts >= least
        all_keys.append(keys[kept])
        all_counts.append(counts[kept])
        ends, in_order = ends[kept[entries]].sort()
        ids = (next_id + kept.cumsum(0) - 1)[entries[kept[entries]]][in_order]
        next_id += len(all_keys[-1])
    return torch.cat(all_keys), torch.cat(all_counts)


def without_a_document(mass: Tensor) -> Tensor:
    return (mass - DOCUMENT_MASS).clamp(min=0)


class Phrases(NamedTuple):
    """A context is the id of a path. The one that no text has, and that nothing follows, is `unknown`."""

    links: Links
    cumulative: Tensor  # the mass of the entries before each one

    @classmethod
    def from_counts(cls, keys: Tensor, counts: Tensor, config: BrillmCsConfig) -> "Phrases":
        links, complete = Links.from_keys(keys, config.vocab_size, sources=config.vocab_size + len(keys) + 1), 0
        for _ in range(2, config.complete_order + 1):  # The paths of one length are the sources of the next.
            complete = int(links.starts[links.size + complete])
        mass = nn.functional.pad(counts, (1, 1), value=1).long().sub_(1).mul_(DOCUMENT_MASS)
        mass[1 : 1 + complete] += 1
        return cls(links, mass.cumsum_(0))

    @property
    def unknown(self) -> int:
        return len(self.links.starts) - 2

    def mass(self, entries: Tensor) -> Tensor:
        """Entry -1 has none."""
        entries = entries % len(self.links.keys)
        return self.cumulative[entries + 1] - self.cumulative[entries]

    def contexts(self, recent: Tensor) -> Tensor:
        """The paths of 2, 3, ... tokens that end each row, where -1 is no token: (N, order - 1) -> (N, order - 2)."""
        paths, found = recent.masked_fill(recent < 0, self.unknown), []
        for length in range(2, recent.shape[1] + 1):
            entries = self.links.find(paths[:, :-1], recent[:, length - 1 :].clamp(min=0))
            paths = torch.where(entries >= 0, entries + self.links.size, self.unknown)
            found.append(paths[:, -1])
        return torch.stack(found, dim=1)

    def describe(self, contexts: Tensor, target_mass: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What the gate sees, and each context's total mass.

        With `target_mass`, the mass of the token that does follow, they are as if this document had not been counted.
        """
        low, high = self.links.starts[contexts], self.links.starts[contexts + 1]
        totals, followers = self.cumulative[high] - self.cumulative[low], high - low
        documents = self.mass(contexts - self.links.size)
        if target_mass is not None:
            left = without_a_document(target_mass)
            totals, followers = totals - target_mass + left, followers - target_mass.sign() + left.sign()
            documents = without_a_document(documents)
        sizes = torch.cat([totals, followers, documents], dim=1).float().log1p() / 2
        return torch.cat([sizes, totals.sign(), totals / (totals + documents + 1)], dim=1), totals

    def add_to(self, probabilities: Tensor, contexts: Tensor, worth: Tensor) -> Tensor:
        """(N, V) probabilities, plus `worth` for each unit of mass that follows a context."""
        entries, owners = spread(self.links.starts[contexts].flatten(), self.links.starts[contexts + 1].flatten())
        places = owners // contexts.shape[1] * self.links.size + self.links.targets[entries]
        added = self.mass(entries) * worth.flatten().index_select(0, owners)
        return probabilities.flatten().index_add(0, places, added).view_as(probabilities)


class PhraseGate(nn.Module):
    """Shares the prior between the bigrams and each length of phrase, from their counts and from the signal."""

    def __init__(self, levels: int, signal_size: int, width: int = 32) -> None:
        super().__init__()
        self.from_counts = nn.Linear(FEATURES_PER_LEVEL * levels, width)
        self.from_signal = nn.Linear(signal_size, width, bias=False)
        self.to_shares = nn.Linear(width, 1 + levels)

    def reset_parameters(self) -> None:
        init.normal_(self.from_counts.weight, std=self.from_counts.in_features**-0.5)
        for tensor in (self.from_counts.bias, self.from_signal.weight, self.to_shares.weight, self.to_shares.bias):
            init.zeros_(tensor)

    def forward(self, features: Tensor, totals: Tensor, signals: Tensor) -> tuple[Tensor, Tensor]:
        """The bigrams' share (N, 1), and the worth of one unit of each level's mass (N, levels)."""
        hidden = (self.from_counts(features.to(signals.dtype)) + self.from_signal(signals)).tanh()
        logits = self.to_shares(hidden).float()
        shares = logits.masked_fill(nn.functional.pad(totals == 0, (1, 0)), -torch.inf).softmax(-1)
        return shares[:, :1], shares[:, 1:] / totals.clamp(min=1)
