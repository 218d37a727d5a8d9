"""What evaluation needs of a language model, so that BriLLM-CS and its controls are measured by the same code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .network import GraphNetwork


class Prediction(NamedTuple):
    probabilities: Tensor  # (B, steps, V), of the token after each one
    signals: Tensor | None = None  # (B, steps, signal), which only a graph network has


# From (B, T) tokens, the predictions after each, so many steps at a time.
Predictor = Callable[[Tensor, int], Iterator[Prediction]]


@dataclass(frozen=True)
class GraphPredictor:
    """The graph network and its prior, without the heavy hitters."""

    network: GraphNetwork

    def __call__(self, tokens: Tensor, steps: int) -> Iterator[Prediction]:
        network = self.network
        state = network.empty_state(len(tokens))
        table = network.edges(state.signal.dtype)
        for part in tokens.to(table.device).split(steps, dim=1):
            trace = network(table, part, None, state)
            scores = network.scores(table, *(x.flatten(0, 1) for x in (trace.recent, trace.lengths, trace.signals)))
            yield Prediction(scores.softmax(-1).view(*part.shape, -1).cpu(), trace.signals.float().cpu())
