"""The network that mixes what a Count-Sketch holds into each token's score.

    bias, weight, share = gate(what the estimates look like as a whole, z)
    correction(v)       = weight · ReLU(bias + token_bias[v] + A [log P(v), the estimates for v])
    score(v)            = log(P(v) · exp(correction(v)) + exp(share) · pairs(v)²)

An estimate may be a collision. The reader sees each token's estimates side by side, and beside its probability, so it
learns which to believe. The last term copies from the estimate of pairs, however unlikely the token was before. Its
square makes little of the small readings that faded collisions leave.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .backend import kernels_for
from .configuration_brillm_cs import BrillmCsConfig
from .count_sketch import CountSketch
from .experts import (
    LEAST_PROBABILITY,
    LEAST_READ_LOG,
    NUM_SKETCH_FEATURES,
    ONE_AS_BITS,
    PAIR_VIEW,
    READER_WIDTH,
    SKETCH_VIEWS,
)

NO_SHARE = -100.0
CANDIDATES = 32  # tokens that stand for the vocabulary at each position while the reader is fitted


def rough_log(estimates: Tensor) -> Tensor:
    """log₂(1 + 8x) / 3, linear between powers of two. A float's bits give it far sooner than a logarithm."""
    return ((1 + 8 * estimates).view(torch.int32) - ONE_AS_BITS) / (3 * 2**23)


class Candidates(NamedTuple):
    """A sample of K tokens at each of N positions. The token that came is the first."""

    tokens: Tensor  # (N, K)
    logs: Tensor  # (N, K): their log-probabilities
    log_weights: Tensor  # (N, K): minus the log-probability of being drawn; -inf marks a repeat
    token_features: Tensor  # (N, 1 + views, K)
    features: Tensor
    signals: Tensor


class SketchEvidence(NamedTuple):
    """What the reader sees at N positions."""

    probabilities: Tensor  # (N, V), from a language model
    estimates: Tensor  # (N, views, V)
    features: Tensor  # (N, features): the estimates as a whole
    signals: Tensor  # (N, signal): z, or zeros for a model that has none

    def of(self, targets: Tensor) -> Candidates:
        """Evenly spaced draws from the tokens that the model or the sketch favours, as in `RivalSampler`."""
        probabilities, estimates = self.probabilities, self.estimates
        shares = 1 / (len(SKETCH_VIEWS) * (estimates.sum(-1) + 1))
        favour = torch.baddbmm(probabilities[:, None], shares[:, None], estimates)[:, 0].clamp_(min=1e-12)
        favour = (favour * favour.sqrt()).sqrt_()  # The power 3/4 spreads the draws over less likely tokens.
        cumulative = favour.cumsum(1)
        spacing = cumulative[:, -1:] / (CANDIDATES - 1)
        points = (torch.arange(CANDIDATES - 1) + torch.rand(len(targets), 1)) * spacing
        drawn = torch.searchsorted(cumulative, points).clamp_(max=favour.shape[1] - 1)
        is_repeat = (drawn.diff(prepend=drawn[:, :1] - 1) == 0) | (drawn == targets[:, None])
        tokens = torch.cat([targets[:, None], drawn], dim=1)
        logs = probabilities.gather(1, tokens).clamp_(min=LEAST_PROBABILITY).log_()
        log_weights = -(favour.gather(1, tokens) / spacing).clamp_(max=1).log_()
        log_weights[:, 1:].masked_fill_(is_repeat, -torch.inf)
        features = token_features(logs, estimates.take_along_dim(tokens[:, None], dim=2))
        return Candidates(tokens, logs, log_weights, features, self.features, self.signals)


def token_features(log_probabilities: Tensor, estimates: Tensor) -> Tensor:
    """(N, K) and (N, views, K) -> (N, 1 + views, K), each of about the size of 1."""
    return torch.cat([log_probabilities.clamp(min=LEAST_READ_LOG)[:, None] / 3 + 2, rough_log(estimates)], dim=1)


def with_copies(scores: Tensor, share: Tensor, pairs: Tensor) -> Tensor:
    """`pairs` is the `rough_log` of the estimates of pairs."""
    return torch.logaddexp(scores, share + 2 * pairs.log())


class SketchReader(nn.Module):
    """Until it is fitted, it corrects nothing."""

    def __init__(self, config: BrillmCsConfig, width: int = 48) -> None:
        super().__init__()
        self.config = config
        self.gate_in = nn.Linear(NUM_SKETCH_FEATURES, width)
        self.from_signal = nn.Linear(config.signal_size or config.hidden_size, width, bias=False)
        self.gate_out = nn.Linear(width, 2 * READER_WIDTH + 1)
        self.token_weight = nn.Parameter(torch.empty(READER_WIDTH, 1 + len(SKETCH_VIEWS)))
        self.token_bias = nn.Parameter(torch.empty(READER_WIDTH, config.vocab_size))

    def reset_parameters(self) -> None:
        for weight in (self.gate_in.weight, self.token_weight):
            init.normal_(weight, std=(3 * weight.shape[1]) ** -0.5)
        for tensor in (self.gate_in.bias, self.from_signal.weight, self.gate_out.weight, self.token_bias):
            init.zeros_(tensor)
        init.copy_(self.gate_out.bias, torch.tensor([0.0] * 2 * READER_WIDTH + [NO_SHARE]))

    def empty_counts(self, batch: int, device: torch.device) -> CountSketch:
        return CountSketch.empty(self.config, batch, device)

    def evidence(
        self, probabilities: Tensor, estimates: Tensor, source_frequency: Tensor, signals: Tensor | None
    ) -> SketchEvidence:
        """The gate sees how much each view holds, how decided it is, and how far it agrees with the model."""
        if signals is None:
            signals = probabilities.new_zeros(len(probabilities), self.from_signal.in_features)
        if not probabilities.requires_grad and (kernels := kernels_for(estimates)):
            features = kernels.describe_sketch(probabilities, estimates, source_frequency)
            return SketchEvidence(probabilities, estimates, features, signals)
        totals = estimates.sum(-1)
        features = [
            totals.log1p() / 4,
            torch.linalg.vector_norm(estimates, dim=-1) / (totals + 1),
            ((estimates * probabilities[:, None]).sum(-1) + 1e-3).log() / 4,
            (estimates.clamp(max=1) * probabilities[:, None]).sum(-1),
            probabilities.square().sum(-1, keepdim=True).log() / 3,
            source_frequency[:, None].log1p() / 3 - 3,
        ]
        return SketchEvidence(probabilities, estimates, torch.cat(features, dim=-1), signals)

    def gate(self, features: Tensor, signals: Tensor) -> tuple[Tensor, Tensor]:
        """The bias and the output weight of each hidden unit, (N, 2, READER_WIDTH), and the copy's share, (N, 1)."""
        hidden = self.gate_in(features.to(self.token_bias.dtype)) + self.from_signal(signals)
        outputs = self.gate_out(hidden.tanh()).float()
        return outputs[:, :-1].unflatten(1, (2, -1)), outputs[:, -1:]

    def corrections(self, gate: Tensor, features: Tensor, token_bias: Tensor) -> Tensor:
        """For K tokens: (N, 2, units), (N, 1 + views, K), and (units, K) or a batch of those -> (N, K)."""
        weight = self.token_weight.float().expand(len(gate), -1, -1)
        with torch.autocast(gate.device.type, enabled=False):
            hidden = torch.baddbmm(token_bias.float() + gate[:, 0, :, None], weight, features)
            return torch.bmm(gate[:, 1:], hidden.relu_())[:, 0]

    def forward(self, evidence: SketchEvidence) -> Tensor:
        """Log-probabilities with the corrections: (N, V)."""
        logs = evidence.probabilities.clamp(min=LEAST_PROBABILITY).log()
        gate, share = self.gate(evidence.features, evidence.signals)
        if not torch.is_grad_enabled() and (kernels := kernels_for(self.token_bias)):
            corrections = kernels.corrections(logs, evidence.estimates, gate, self.token_weight, self.token_bias)
        else:
            corrections = self.corrections(gate, token_features(logs, evidence.estimates), self.token_bias)
        return with_copies(logs + corrections, share, rough_log(evidence.estimates[:, PAIR_VIEW])).log_softmax(-1)
