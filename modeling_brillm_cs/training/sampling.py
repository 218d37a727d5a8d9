"""Draws the rivals that a true token is scored against, in place of the whole vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import Links, Prior

BACKOFF_SHARE = 4  # One draw in this many comes from the unigram part of the prior.


class Candidates(NamedTuple):
    targets: Tensor
    rows: Tensor  # of the table, or -1 for an edge that shares the common matrix
    log_weights: Tensor  # log of the prior over the chance of being drawn; -inf marks a repeat


def _systematic(cumulative: Tensor, low: Tensor, high: Tensor, phase: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Evenly spaced draws from the entries [low, high), and which are not repeats."""
    steps = (torch.arange(draws, device=low.device) + phase[:, None]) / draws
    points = torch.lerp(cumulative[low, None], cumulative[high, None], steps)
    index = (torch.searchsorted(cumulative, points, right=True) - 1).clamp(max=len(cumulative) - 2)
    return index, (index.diff(prepend=index[:, :1] - 1) > 0) & (high > low)[:, None]


class RivalSampler:
    """Samples from the bigram prior, one set for each source.

    An entry whose mass reaches the spacing of the draws is always in the set, and others are in it in proportion to
    their mass. Each candidate, the true one too, is weighted by its prior over that chance, which makes the softmax
    over the set a ranking form of noise-contrastive estimation. A set depends only on the seed and the source, so it is
    the same however a batch is split.
    """

    def __init__(self, edges: Links, prior: Prior, draws: int, weigh_by_prior: bool) -> None:
        self.edges, self.prior, self.weigh_by_prior = edges, prior, weigh_by_prior
        self.backoff_draws = max(1, draws // BACKOFF_SHARE)
        self.seen_draws = max(1, draws - self.backoff_draws)
        self.seen, self.unigram = (
            torch.nn.functional.pad(mass.double().cumsum(0), (1, 0)) for mass in (prior.mass, prior.unigram)
        )

    def rivals(self, sources: Tensor, generator: torch.Generator) -> Candidates:
        """(S,) -> (S, draws)."""
        prior, size = self.prior, len(self.prior.unigram)
        phases = torch.rand(2, size, generator=generator, dtype=torch.float64).to(sources.device)[:, sources]
        low, high = prior.links.starts[sources], prior.links.starts[sources + 1]
        entries, new_entry = _systematic(self.seen, low, high, phases[0], self.seen_draws)
        nodes, new_node = _systematic(self.unigram, low * 0, low * 0 + size, phases[1], self.backoff_draws)
        backoff = prior.backoff[sources, None]
        seen_weights = torch.maximum(prior.mass[entries], (1 - backoff) / self.seen_draws) * new_entry
        node_weights = backoff * prior.unigram[nodes].clamp(min=1 / self.backoff_draws) * new_node
        targets = torch.cat([prior.links.targets[entries], nodes], dim=1)
        weights = torch.cat([seen_weights, node_weights], dim=1)
        if not self.weigh_by_prior:
            weights = weights / prior.of(sources[:, None], targets)
        return Candidates(targets, self.edges.find(sources[:, None], targets), weights.log())

    def true(self, sources: Tensor, targets: Tensor) -> Candidates:
        """(N,) -> (N,). The prior was counted on the training text, so the pair itself is left out of it."""
        prior = self.prior
        seen = prior.mass[prior.links.find(sources, targets)] / (1 - prior.backoff[sources]).clamp(min=1e-9)
        chance = (seen * self.seen_draws + prior.unigram[targets] * self.backoff_draws).clamp(max=1)
        weights = prior.of(sources, targets, leave_out=True) if self.weigh_by_prior else 1
        return Candidates(targets, self.edges.find(sources, targets), (weights / chance).log())
