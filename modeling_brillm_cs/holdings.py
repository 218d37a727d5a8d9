"""What a state still holds of the text that it has read."""

from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from .graph import check_ids
from .modeling_brillm_cs import BrillmCsForCausalLM

MAX_TOKENS, HEAVIEST, SOURCES_PER_READ = 200_000, 8, 64


class Band(NamedTuple):
    """The part of the text that lies from `nearest` to `farthest` tokens before its end."""

    nearest: int
    farthest: int
    weight: float  # of the nearest token's energy in the network's memory, where the last token's is 1
    pairs: int  # pairs of tokens that last occurred there
    held: int  # those of them that the heavy hitters still count


class Pair(NamedTuple):
    source: int
    target: int
    estimate: float
    occurrences: int


class Holdings(NamedTuple):
    state_bytes: int
    bands: list[Band]
    heaviest: list[Pair]  # by the state's own estimates; empty without heavy hitters
    invented: float  # the share of absent pairs, after the text's tokens, that get a count


def _energy_weights(model: BrillmCsForCausalLM, length: int, distances: Tensor) -> Tensor:
    """Every memory is linear, so row i follows one energy, which enters `distances[i]` tokens before the end."""
    state = model.network.empty_state(len(distances)).memory
    energy = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0)).to(state)
    for position in tqdm(range(length - int(distances.max()), length), desc="Following", unit="tok", delay=2):
        enters = (distances == length - position)[:, None]
        state = model.network.memory(state, energy * enters, torch.full_like(distances, position))
    return state.norm(dim=1) / state[0].norm()


@torch.no_grad()
def holdings(model: BrillmCsForCausalLM, ids: list[int]) -> Holdings:
    """Read `ids`, then ask the state for what it was given.

    Example:
        >>> print(describe_holdings(holdings(model, tokenizer(text).input_ids), tokenizer))
    """
    if not 2 <= len(ids) <= MAX_TOKENS:
        raise ValueError(f"A state is inspected after 2 to {MAX_TOKENS:,} tokens, and this text has {len(ids):,}.")
    tokens, size, state = torch.tensor(ids, device=model.device), model.config.vocab_size, model.empty_state(1)
    check_ids(tokens, size)
    model.network.check_length(len(ids))
    keys, inverse, occurrences = (tokens[:-1] * size + tokens[1:]).unique(return_inverse=True, return_counts=True)
    distances = torch.arange(len(inverse), 0, -1, device=model.device)
    ages = torch.zeros_like(keys).scatter_reduce(0, inverse, distances, "amin", include_self=False)

    estimates, heaviest, invented = torch.zeros(len(keys), device=model.device), [], 0.0
    if state.counts is not None:
        state.counts.advance(tokens[None], torch.ones_like(tokens, dtype=torch.bool)[None], read=False)
        sources, counted = (keys // size).unique(), 0
        for part in sources.split(SOURCES_PER_READ):
            followers, is_here = state.counts.followers(part), torch.isin(keys // size, part)
            estimates[is_here] = followers[torch.searchsorted(part, keys[is_here] // size), keys[is_here] % size]
            counted += int(followers.count_nonzero())
            best = followers.flatten().topk(min(HEAVIEST, size))
            for estimate, place in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                source, target = int(part[place // size]), place % size
                heaviest.append(Pair(source, target, estimate, int(occurrences[keys == source * size + target].sum())))
        heaviest = sorted((pair for pair in heaviest if pair.estimate), key=lambda pair: -pair.estimate)[:HEAVIEST]
        invented = (counted - int(estimates.count_nonzero())) / max(len(sources) * size - len(keys), 1)

    nearest = [4**power for power in range(10) if 4**power < len(ids)]
    weights, bands = _energy_weights(model, len(ids), tokens.new_tensor(nearest)).tolist(), []
    for near, weight in zip(nearest, weights, strict=True):
        inside = (ages >= near) & (ages < 4 * near)
        held = int(estimates[inside].count_nonzero())
        bands.append(Band(near, min(4 * near, len(ids)) - 1, weight, int(inside.sum()), held))
    return Holdings(state.nbytes, bands, heaviest, invented)


def token_name(tokenizer: PreTrainedTokenizerBase, token: int) -> str:
    return repr(tokenizer.convert_ids_to_tokens(token))[1:-1].replace(" ", "␣")


def describe_holdings(found: Holdings, tokenizer: PreTrainedTokenizerBase) -> str:
    lines = [f"What the state of {found.state_bytes:,} bytes still holds", "     tokens back  weight  pairs counted"]
    for band in found.bands:
        lines.append(f"{f'{band.nearest}-{band.farthest}':>16}  {band.weight:6.3f}  {band.held:,} of {band.pairs:,}")
    if found.heaviest:
        lines += [
            f"It also counts {found.invented:.2%} of the pairs that did not occur.",
            "estimate  in the text  pair",
        ]
    for pair in found.heaviest:
        names = f"{token_name(tokenizer, pair.source)} → {token_name(tokenizer, pair.target)}"
        lines.append(f"{pair.estimate:8.1f}  {pair.occurrences:11,}  {names}")
    return "\n".join(lines)
