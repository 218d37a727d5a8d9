"""Draws the rivals that a true token is scored against, in place of the whole vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..links import search
from ..network import GraphNetwork
from ..phrases import Phrases, without_a_document

BACKOFF_SHARE = 4  # One of this many draws from the bigrams comes from their unigram part.
# Running sums of millions of probabilities outgrow float32 and some GPUs lack float64, so they are integers.
UNITS, PHASES = 2**32, 2**16
PHASE_TABLE = 65_521


class Candidates(NamedTuple):
    """(N, K) each. The true token comes first."""

    targets: Tensor
    rows: Tensor  # of the table, or -1 for an edge that shares the common matrix
    weights: Tensor  # the prior over the chance of being drawn; 0 marks a repeat


def _systematic(cumulative: Tensor, low: Tensor, high: Tensor, phase: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Evenly spaced draws from the entries [low, high), and which are not repeats."""
    steps = torch.arange(draws, device=low.device) * PHASES + phase[:, None]
    first, last = cumulative[low, None], cumulative[high, None]
    points = first + (last - first) * steps // (draws * PHASES)
    index = (search(cumulative, low[:, None], high[:, None], points + 1) - 1).clamp(min=0, max=len(cumulative) - 2)
    return index, (index.diff(prepend=index[:, :1] - 1) > 0) & (last > first)


class RivalSampler:
    """Samples from each part of the prior, one set for each context.

    An entry whose mass reaches the spacing of the draws is always in the set, and others are in it in proportion to
    their mass. Each candidate, the true one too, is weighted by its prior over that chance, which makes the softmax
    over the set a ranking form of noise-contrastive estimation. A set depends only on the seed and the context, so it
    is the same however a batch is split. The prior was counted on the training text, so the true token is taken out.
    """

    def __init__(self, network: GraphNetwork, draws: int) -> None:
        self.network, (self.edges, self.prior) = network, network.graph.tables()
        self.phrases, levels = network.graph.phrases(), network.config.prior_order - 2
        # The bigrams and the trigrams get like numbers of draws, and each longer phrase half of the one before.
        self.phrase_draws = [max(1, draws // 3 >> level) for level in range(levels)]
        draws -= sum(self.phrase_draws)
        self.backoff_draws = max(1, draws // BACKOFF_SHARE)
        self.seen_draws = max(1, draws - self.backoff_draws)
        self.seen, self.unigram = (
            pad((mass * UNITS).round().long().cumsum(0), (1, 0)) for mass in (self.prior.mass, self.prior.unigram)
        )
        if self.phrases:
            self.rows = self._rows_of_entries(self.phrases)

    def _rows_of_entries(self, phrases: Phrases) -> Tensor:
        """The table's row for the last edge of each phrase."""
        links = phrases.links
        parents = (links.keys // links.size).clamp(max=phrases.unknown)
        last_tokens = torch.cat([torch.arange(links.size, device=parents.device), links.targets])
        return self.edges.find(last_tokens[parents], links.targets)

    def __call__(self, recent: Tensor, signals: Tensor, targets: Tensor, generator: torch.Generator) -> Candidates:
        """(N, prior_order - 1) last tokens, (N, signal) and (N,). The weights have the phrase gate's gradient."""
        prior, sources = self.prior, recent[:, -1]
        phases = torch.randint(PHASES, (2, PHASE_TABLE), generator=generator).to(sources.device)
        nodes, groups = sources.unique(return_inverse=True)
        parts = [Candidates(*(column[groups] for column in self._from_bigrams(nodes, phases[:, nodes])))]
        seen = prior.mass[prior.links.find(sources, targets)] / (1 - prior.backoff[sources]).clamp(min=1e-9)
        chance = seen * self.seen_draws + prior.unigram[targets] * self.backoff_draws
        weight = prior.of(sources, targets, leave_out=True) if self.network.config.bigram_prior else 1

        if self.phrases:
            contexts = self.phrases.contexts(recent)
            target_mass = self.phrases.mass(self.phrases.links.find(contexts, targets[:, None]))
            features, totals = self.phrases.describe(contexts, target_mass)
            share, worth = self.network.phrase_gate(features, totals, signals)
            parts[0] = parts[0]._replace(weights=parts[0].weights * share)
            mass = without_a_document(target_mass)
            weight = weight * share[:, 0] + (mass * worth).sum(1)
            chance = chance + (mass * mass.new_tensor(self.phrase_draws) / totals.clamp(min=1)).sum(1)
            for level, draws in enumerate(self.phrase_draws):
                part = self._from_phrases(self.phrases, contexts[:, level], phases[0], draws)
                parts.append(part._replace(weights=part.weights * worth[:, level, None]))

        true = targets, self.edges.find(sources, targets), weight / chance.clamp(max=1)
        return Candidates(*(torch.cat([first[:, None], *rest], 1) for first, *rest in zip(true, *parts, strict=True)))

    def _from_bigrams(self, sources: Tensor, phases: Tensor) -> Candidates:
        prior, size = self.prior, len(self.prior.unigram)
        low, high = prior.links.starts[sources], prior.links.starts[sources + 1]
        entries, new_entry = _systematic(self.seen, low, high, phases[0], self.seen_draws)
        nodes, new_node = _systematic(self.unigram, low * 0, low * 0 + size, phases[1], self.backoff_draws)
        backoff = prior.backoff[sources, None]
        seen_weights = torch.maximum(prior.mass[entries], (1 - backoff) / self.seen_draws) * new_entry
        node_weights = backoff * prior.unigram[nodes].clamp(min=1 / self.backoff_draws) * new_node
        targets = torch.cat([prior.links.targets[entries], nodes], dim=1)
        weights = torch.cat([seen_weights, node_weights], dim=1)
        if not self.network.config.bigram_prior:
            weights = weights / prior.of(sources[:, None], targets)
        return Candidates(targets, self.edges.find(sources[:, None], targets), weights)

    def _from_phrases(self, phrases: Phrases, contexts: Tensor, phases: Tensor, draws: int) -> Candidates:
        """Weights are in units of mass."""
        links, cumulative = phrases
        contexts, groups = contexts.unique(return_inverse=True)
        low, high = links.starts[contexts], links.starts[contexts + 1]
        entries, is_new = _systematic(cumulative, low, high, phases[contexts % PHASE_TABLE], draws)
        spacing = (cumulative[high] - cumulative[low])[:, None] / draws
        weights = torch.maximum(cumulative[entries + 1] - cumulative[entries], spacing) * is_new
        return Candidates(*(column[groups] for column in (links.targets[entries], self.rows[entries], weights)))
