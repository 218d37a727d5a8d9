"""Runs a decoder's recurrent and convolutional modules on packed tokens, each sequence from a state of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from ..memory.memory import RecurrentState
from .architecture import RecurrentLayer

Mixer = Callable[[Tensor, Cache], Tensor]  # the module, given (sequences, tokens, hidden) and its cache
Restarts = Sequence[tuple[int, RecurrentState]]  # memories' states, each after the number of a row's tokens before it


def held_states(cache_layer: Any, index: int) -> dict[str, Tensor]:
    """What transformers' cache holds for the decoder's layer `index`, by the names that a `RecurrentState` uses."""
    return {
        f"{index}.{kind}.{number}": tensor
        for kind in ("conv", "recurrent")
        for number, tensor in getattr(cache_layer, f"{kind}_states", {}).items()
        if tensor is not None
    }


class _StateLayer(LinearAttentionLayer):
    """Takes each new recurrent state in place of the old one. Writing over that would spoil its gradient."""

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        self.recurrent_states[state_idx], self.is_recurrent_states_initialized[state_idx] = recurrent_states, True
        return recurrent_states


@dataclass
class _Run:
    """Tokens of one row with no memory among them. `state` is updated as they pass through the layers."""

    row: int
    tokens: slice
    state: dict[str, Tensor]
    is_fresh: bool


class Recurrence:
    """The recurrent layers' part in one pass. After a memory, a row goes on from that memory's state."""

    def __init__(self, lengths: Sequence[int], states: Sequence[RecurrentState], restarts: Sequence[Restarts]) -> None:
        self.runs: list[_Run] = []
        first = 0
        for row, (length, state) in enumerate(zip(lengths, states, strict=True)):
            starts = [(0, state), *(restarts[row] if restarts else ())]
            for (start, before), stop in zip(starts, [*(at for at, _ in starts[1:]), length], strict=True):
                if start < stop:
                    self.runs.append(_Run(row, slice(first + start, first + stop), dict(before), not before))
            first += length
        # These modules have no notion of padding, so only runs of one length go through them together.
        self.batches: dict[tuple[int, bool], list[_Run]] = {}
        for run in self.runs:
            self.batches.setdefault((run.tokens.stop - run.tokens.start, run.is_fresh), []).append(run)

    def mix(self, layer: RecurrentLayer, mixer: Mixer, hidden: Tensor) -> Tensor:
        """The module's output for (tokens, hidden)."""
        outputs: dict[int, Tensor] = {}
        for runs in self.batches.values():
            held = _load(layer, runs)
            mixed = mixer(torch.stack([hidden[run.tokens] for run in runs]), Cache([held] * (layer.index + 1)))
            states = held_states(held, layer.index)
            for number, run in enumerate(runs):
                outputs[run.tokens.start] = mixed[number]
                run.state.update({name: tensor[number] for name, tensor in states.items()})
        return torch.cat([outputs[run.tokens.start] for run in self.runs])

    def last_states(self) -> dict[int, RecurrentState]:
        """Of each row that has tokens."""
        return {run.row: run.state for run in self.runs}


def _load(layer: RecurrentLayer, runs: Sequence[_Run]) -> _StateLayer:
    names = [name.split(".") for name in layer.states]
    held = _StateLayer(number_of_states=1 + max(int(number) for _, _, number in names))
    if not runs[0].is_fresh:
        for (_, kind, number), (name, example) in zip(names, layer.states.items(), strict=True):
            update = held.update_conv_state if kind == "conv" else held.update_recurrent_state
            update(torch.stack([run.state[name].to(example) for run in runs]), state_idx=int(number))
    return held
