"""The document's own n-gram counts, in constant space, and the gates that mix them into a prediction.

The last `window_size` tokens are kept as they are, so their counts are exact. A token that leaves the window enters
the tail: plain counters for 1-grams, and for 2- and 3-grams a Space-Saving sketch (Metwally et al. 2005) in each
bucket of contexts. A full bucket drops its lightest n-gram, so the tail may count too few but never too many.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .backend import kernels_for
from .configuration_brillm_cs import BrillmCsConfig
from .experts import (
    EMPTY,
    HASH_MODULUS,
    HASH_MULTIPLIER,
    LEAST_PROBABILITY,
    LONGEST_CONTEXT,
    NUM_EXPERTS,
    NUM_FEATURES,
    NUM_TOPIC_FEATURES,
    TOPIC_PARTS,
    WINDOW_EXPERTS,
    WINDOW_PARTS,
)


class Counts(NamedTuple):
    """One row a document. All are int64 and are updated in place."""

    tokens: Tensor  # (B, 2 + window): the window, oldest first, after the two tokens that last left it
    matches: Tensor  # (B, window): how many tokens before each one equal the newest tokens
    unigrams: Tensor  # (B, V)
    keys: Tensor  # (B, 2, buckets, slots): context * V + token
    weights: Tensor  # Space-Saving's upper bound, which decides what is dropped
    hits: Tensor  # occurrences since the n-gram took its slot

    @classmethod
    def empty(cls, config: BrillmCsConfig, rows: int, device: torch.device) -> "Counts":
        def full(value: int, *shape: int) -> Tensor:
            return torch.full((rows, *shape), value, device=device)

        tail, window = (2, config.tail_buckets, config.tail_slots), config.window_size
        return cls(
            full(EMPTY, 2 + window), full(0, window), full(0, config.vocab_size),
            full(EMPTY, *tail), full(0, *tail), full(0, *tail),
        )  # fmt: skip

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)

    def select(self, documents: Tensor) -> "Counts":
        return Counts(*(tensor[documents] for tensor in self))

    def followers(self, sources: Tensor) -> Tensor:
        """The counts that it holds of what followed each of `sources`, in a batch of one: (N,) -> (N, V)."""
        size, tokens = self.unigrams.shape[1], self.tokens[0]
        keys = torch.cat([tokens[1:-1] * size + tokens[2:], self.keys[0, 0].flatten()])
        hits = torch.cat([torch.ones_like(tokens[2:]), self.hits[0, 0].flatten()])
        votes = (hits * (keys // size == sources[:, None])).float()
        return votes.new_zeros(len(sources), size).index_add_(1, keys % size, votes)

    def advance(self, tokens: Tensor, mask: Tensor, read: bool) -> Tensor:
        """Take in (B, T) tokens, skipping masked ones. With `read`, give the counts after each: (B, T, experts, V)."""
        if kernels := kernels_for(self.tokens):
            return kernels.advance_counts(self, tokens, mask, read)
        tables = []
        for token, active in zip(tokens.unbind(1), mask.unbind(1), strict=True):
            self._write(token, active)
            if read:
                tables.append(self._read())
        return torch.stack(tables, dim=1) if read else torch.empty(0)

    def _locate(self, pair: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The codes of the 1- and 2-token contexts that end with `pair` (negative if incomplete), and their buckets."""
        older, newer = pair.unbind(1)
        contexts = torch.stack([newer, older * self.unigrams.shape[1] + newer], dim=1)
        buckets = contexts.clamp(min=0) * HASH_MULTIPLIER % HASH_MODULUS % self.keys.shape[2]
        rows, orders = (torch.arange(size, device=pair.device) for size in buckets.shape)
        return contexts, (rows[:, None], orders, buckets)

    def _write(self, token: Tensor, active: Tensor) -> None:
        token, active, leaving = token[:, None], active[:, None], self.tokens[:, 2:3]
        left = active & (leaving != EMPTY)
        if self.keys.numel() and left.any():
            self.unigrams.scatter_add_(1, leaving.clamp(min=0), left.long())
            contexts, bucket = self._locate(self.tokens[:, :2])
            key, counted = contexts * self.unigrams.shape[1] + leaving, left & (contexts >= 0)
            slot = (*bucket, torch.where(self.keys[bucket] == key[..., None], -1, self.weights[bucket]).argmin(-1))
            self.hits[slot] = torch.where(counted & (self.keys[slot] != key), 0, self.hits[slot]) + counted
            self.weights[slot] += counted
            self.keys[slot] = torch.where(counted, key, self.keys[slot])
        # The window shifts by one, so entry j now describes the token after the one that it described before.
        matches = (self.matches + 1).clamp(max=LONGEST_CONTEXT) * (self.tokens[:, 2:] == token)
        self.matches.copy_(torch.where(active, matches, self.matches))
        self.tokens.copy_(torch.where(active, torch.cat([self.tokens[:, 1:], token], dim=1), self.tokens))

    def _read(self) -> Tensor:
        window, size = self.tokens[:, 2:], self.unigrams.shape[1]
        contexts = window.new_tensor([context for context, _ in WINDOW_EXPERTS])[:, None]
        votes = ((self.matches[:, None] >= contexts) & (window != EMPTY)[:, None]).float()
        for expert, (_, reach) in enumerate(WINDOW_EXPERTS):
            if reach:
                votes[:, expert, :-reach] = 0
        table = votes.new_zeros(len(window), NUM_EXPERTS, size)
        table.scatter_add_(2, window.clamp(min=0)[:, None].expand_as(votes), votes)
        document = table[:, len(WINDOW_EXPERTS) :]
        document += table[:, WINDOW_PARTS]
        if not self.keys.numel():
            return table
        document[:, 0] += self.unigrams
        codes, bucket = self._locate(self.tokens[:, -2:])
        keys = self.keys[bucket]
        document[:, 1:].scatter_add_(2, keys % size, (self.hits[bucket] * (keys // size == codes[..., None])).float())
        return table


class Evidence(NamedTuple):
    """What the gates mix at N positions, for K tokens at each: the whole vocabulary, or only the token that came."""

    probabilities: Tensor  # (N, K), from a language model
    counts: Tensor  # (N, experts, K)
    rarity: Tensor  # (N, K): one over each token's frequency in the corpus. Only topics read it.
    features: Tensor  # (N, features)
    totals: Tensor  # (N, experts + topics), over the whole vocabulary

    def of(self, targets: Tensor) -> "Evidence":
        rows = torch.arange(len(targets), device=targets.device)
        probabilities, counts, rarity = (column[rows, ..., targets, None] for column in self[:3])
        return Evidence(probabilities, counts, rarity, self.features, self.totals)


class Gates(nn.Module):
    """Shares probability between a language model, the experts that have counted anything, and the topics."""

    occurrences: Tensor  # of each token in the corpus

    def __init__(self, config: BrillmCsConfig, width: int = 48) -> None:
        super().__init__()
        self.config, self.topics = config, config.topics
        self.gate_in = nn.Linear(NUM_FEATURES + self.topics * NUM_TOPIC_FEATURES, width)
        self.gate_out = nn.Linear(width, 1 + NUM_EXPERTS + self.topics * len(TOPIC_PARTS))
        if self.topics:
            self.register_buffer("occurrences", torch.zeros(config.vocab_size, dtype=torch.long))

    def reset_parameters(self) -> None:
        init.normal_(self.gate_in.weight, std=self.gate_in.in_features**-0.5)
        init.zeros_(self.gate_in.bias)
        init.zeros_(self.gate_out.weight)
        init.copy_(self.gate_out.bias, torch.tensor([4.0] + [0.0] * (self.gate_out.out_features - 1)))

    def empty_counts(self, batch: int, device: torch.device) -> Counts:
        return Counts.empty(self.config, batch, device)

    def rarity(self) -> Tensor:
        if not self.topics:
            return torch.ones(1, device=self.gate_in.weight.device)
        return (self.occurrences + 1).sum() / (self.occurrences + 1).float()

    def evidence(
        self, probabilities: Tensor, counts: Tensor, source_frequency: Tensor, signals: Tensor | None
    ) -> Evidence:
        """The gates see how much each expert has counted and how decided it is, and not the `signals`.

        With topics, they also see how far each expert agrees with the model, and how decided the model is.
        """
        rarity = self.rarity()
        tables = probabilities, counts, rarity.expand_as(probabilities)
        if not probabilities.requires_grad and (kernels := kernels_for(counts)):
            sizes = self.gate_in.in_features, self.gate_out.out_features - 1
            return Evidence(*tables, *kernels.describe(probabilities, counts, rarity, source_frequency, *sizes))
        totals = counts.sum(-1)
        shape = torch.cat([counts.amax(-1), torch.linalg.vector_norm(counts, dim=-1)], -1) / totals.clamp(min=1).tile(2)
        features = [torch.cat([totals, source_frequency[:, None]], -1).log1p() / 4, totals.sign(), shape]
        if self.topics:
            agreement = (counts * probabilities[:, None]).sum(-1) / totals.clamp(min=1)
            topic_totals = (counts[:, TOPIC_PARTS] * (probabilities * rarity)[:, None]).sum(-1)
            decided = torch.stack([probabilities.amax(-1), probabilities.square().sum(-1).log() / 3], -1)
            features += [(agreement + 1e-4).log() / 4 + 1, decided, (topic_totals + 1e-3).log() / 3]
            totals = torch.cat([totals, topic_totals], -1)
        return Evidence(*tables, torch.cat(features, -1), totals)

    def forward(self, evidence: Evidence) -> Tensor:
        """Log-probabilities of the mixture: (N, K)."""
        probabilities, counts, rarity, features, totals = evidence
        logits = self.gate_out(self.gate_in(features.to(self.gate_in.weight.dtype)).tanh()).float()
        shares = logits.masked_fill(nn.functional.pad(totals == 0, (1, 0)), -torch.inf).softmax(-1)
        model_share, worth = shares[:, :1], shares[:, 1:] / totals.masked_fill(totals == 0, 1)  # of one count
        for topic, expert in enumerate(TOPIC_PARTS if self.topics else ()):
            model_share = model_share + worth[:, NUM_EXPERTS + topic, None] * counts[:, expert] * rarity
        with torch.autocast(counts.device.type, enabled=False):
            mixed = torch.baddbmm((model_share * probabilities)[:, None], worth[:, None, :NUM_EXPERTS], counts)[:, 0]
        return mixed.clamp(min=LEAST_PROBABILITY).log()
