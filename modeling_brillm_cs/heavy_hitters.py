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
        if left.any():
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
        document[:, 0] += self.unigrams
        codes, bucket = self._locate(self.tokens[:, -2:])
        keys = self.keys[bucket]
        document[:, 1:].scatter_add_(2, keys % size, (self.hits[bucket] * (keys // size == codes[..., None])).float())
        return table


def describe(counts: Tensor, source_frequency: Tensor) -> tuple[Tensor, Tensor]:
    """What the gates see (how much each expert has counted, and how decided it is), and each expert's total."""
    if kernels := kernels_for(counts):
        return kernels.describe(counts, source_frequency)
    totals = counts.sum(-1)
    shape = torch.cat([counts.amax(-1), torch.linalg.vector_norm(counts, dim=-1)], -1) / totals.clamp(min=1).tile(2)
    sizes = torch.cat([totals, source_frequency[..., None]], -1).log1p() / 4
    return torch.cat([sizes, totals.sign(), shape], -1), totals


class Gates(nn.Module):
    """Shares probability between a language model and the experts that have counted anything."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.gate_in = nn.Linear(NUM_FEATURES, width)
        self.gate_out = nn.Linear(width, 1 + NUM_EXPERTS)

    def reset_parameters(self) -> None:
        init.normal_(self.gate_in.weight, std=NUM_FEATURES**-0.5)
        init.zeros_(self.gate_in.bias)
        init.zeros_(self.gate_out.weight)
        init.copy_(self.gate_out.bias, torch.tensor([4.0] + [0.0] * NUM_EXPERTS))

    def forward(self, probabilities: Tensor, counts: Tensor, features: Tensor, totals: Tensor) -> Tensor:
        """Log-probabilities of the mixture, for any K tokens: (N, K), (N, experts, K) -> (N, K)."""
        logits = self.gate_out(self.gate_in(features.to(self.gate_in.weight.dtype)).tanh()).float()
        if not (logits.requires_grad or probabilities.requires_grad) and (kernels := kernels_for(counts)):
            return kernels.mix(logits, probabilities, counts, totals).log_()
        shares = logits.masked_fill(nn.functional.pad(totals == 0, (1, 0)), -torch.inf).softmax(-1)
        worth = shares[:, 1:] / totals.clamp(min=1)  # of one count
        with torch.autocast(counts.device.type, enabled=False):
            mixed = torch.baddbmm((shares[:, :1] * probabilities)[:, None], worth[:, None], counts)[:, 0]
        return mixed.clamp(min=LEAST_PROBABILITY).log()
