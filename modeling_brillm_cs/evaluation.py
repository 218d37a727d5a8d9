"""Exact perplexity beside its controls, and the fitting of the heavy-hitter gates."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from .heavy_hitters import Counts, Gates, describe
from .modeling_brillm_cs import TOKENS_PER_MIX, BrillmCsForCausalLM
from .ngrams import KneserNey

DOCUMENTS_PER_BATCH, STEPS_PER_CALL = 32, 32
GATE_STEPS, GATE_BATCH = 1500, 1024

GRAPH_AND_COUNTS = "BriLLM-CS"
GRAPH_ALONE = "BriLLM-CS without heavy hitters"
BIGRAMS = "Kneser-Ney bigrams (the model's prior)"
FIVE_GRAMS = "Kneser-Ney 5-grams"
FIVE_GRAMS_AND_COUNTS = "Kneser-Ney 5-grams with the same heavy hitters"


class Evidence(NamedTuple):
    """For each predicted token: how often each expert had counted it, and what the gates see."""

    counts: Tensor
    features: Tensor
    totals: Tensor

    def mix(self, gates: Gates, probabilities: Tensor) -> Tensor:
        """The log-probability of each token, once a model's `probabilities` are mixed with the counts."""
        return gates(probabilities[:, None], self.counts[..., None], self.features, self.totals)[:, 0]


def perplexity(log_probabilities: Tensor) -> float:
    return float((-log_probabilities.double().mean()).exp())


def _batches(documents: Sequence[Tensor]) -> Iterator[list[int]]:
    """Documents of like length together, longest first."""
    batch: list[int] = []
    for index in sorted(range(len(documents)), key=lambda index: -len(documents[index])):
        if batch and (len(batch) == DOCUMENTS_PER_BATCH or 8 * len(documents[index]) < len(documents[batch[0]])):
            yield batch
            batch = []
        batch.append(index)
    yield batch


@torch.no_grad()
def graph_probabilities(model: BrillmCsForCausalLM, documents: Sequence[Tensor]) -> Tensor:
    """The graph network's exact probability of every token after the first, document after document."""
    network, table = model.network, model.network.edges(model.dtype)
    results: dict[int, Tensor] = {}
    with tqdm(total=sum(len(document) - 1 for document in documents), desc="Scoring", unit="tok", delay=2) as progress:
        for batch in _batches(documents):
            tokens = pad_sequence([documents[index] for index in batch], True, -1).long().to(model.device)
            found, state = torch.zeros_like(tokens[:, 1:], dtype=torch.float32), network.empty_state(len(batch))
            columns = (tensor.split(STEPS_PER_CALL, dim=1) for tensor in (tokens[:, :-1], tokens[:, 1:], found))
            for inputs, targets, out in zip(*columns, strict=True):
                mask = targets >= 0
                trace = network(table, inputs * mask, mask, state)
                scores = network.scores(table, trace.nodes[mask], trace.lengths[mask], trace.signals[mask])
                out[mask] = scores.softmax(-1).gather(1, targets[mask, None])[:, 0]
                progress.update(len(scores))
            results |= {index: row[: len(documents[index]) - 1].cpu() for index, row in zip(batch, found, strict=True)}
    return torch.cat([results[index] for index in range(len(documents))])


def _evidence_in_parts(model: BrillmCsForCausalLM, documents: Sequence[Tensor]) -> Iterator[Evidence]:
    frequencies = model.network.graph.tables()[1].totals.cpu()
    with tqdm(total=sum(len(document) - 1 for document in documents), desc="Counting", unit="tok", delay=2) as progress:
        for document in documents:
            counts, tokens = Counts.empty(model.config, 1, document.device), document.long()
            for inputs, targets in zip(
                *(part.split(TOKENS_PER_MIX) for part in (tokens[:-1], tokens[1:])), strict=True
            ):
                seen = counts.advance(inputs[None], torch.ones_like(inputs[None], dtype=torch.bool), read=True)[0]
                yield Evidence(seen[torch.arange(len(targets)), :, targets], *describe(seen, frequencies[inputs]))
                progress.update(len(targets))


def count_evidence(model: BrillmCsForCausalLM, documents: Sequence[Tensor]) -> Evidence:
    return Evidence(*(torch.cat(column) for column in zip(*_evidence_in_parts(model, documents), strict=True)))


@torch.no_grad()
def with_heavy_hitters(
    model: BrillmCsForCausalLM, documents: Sequence[Tensor], mixtures: dict[str, tuple[Gates, Tensor]]
) -> dict[str, Tensor]:
    """Log-probabilities of each (gates, probabilities). The evidence is 220 bytes a token, so none of it is kept."""
    mixed, start = {name: torch.empty_like(probabilities) for name, (_, probabilities) in mixtures.items()}, 0
    for evidence in _evidence_in_parts(model, documents):
        span = slice(start, start := start + len(evidence.counts))
        for name, (gates, probabilities) in mixtures.items():
            mixed[name][span] = evidence.mix(gates, probabilities[span])
    return mixed


def fitted_gates(probabilities: Tensor, evidence: Evidence) -> Gates:
    """Gates that maximise the likelihood of text which the model behind `probabilities` was not trained on."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        gates = Gates()
        gates.reset_parameters()
        optimizer = torch.optim.AdamW(gates.parameters(), lr=0.01, weight_decay=0.02, fused=True)
        steps = min(GATE_STEPS, 50 + len(probabilities) // 50)  # A small slice is soon learned by heart.
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        for rows in torch.randint(len(probabilities), (steps, GATE_BATCH)):
            loss = -Evidence(*(column[rows] for column in evidence)).mix(gates, probabilities[rows]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return gates


def fit_gates(model: BrillmCsForCausalLM, held_out: Sequence[Tensor]) -> None:
    """Fit the model's gates on documents that it was not trained on. On training text they would trust it too much."""
    gates = fitted_gates(graph_probabilities(model, held_out), count_evidence(model, held_out))
    model.gates.load_state_dict(gates.state_dict())


def within_limit(model: BrillmCsForCausalLM, documents: Sequence[Tensor]) -> list[Tensor]:
    """The documents, cut into pieces where the memory has a limit. Every token is still predicted once."""
    limit = model.network.memory.max_length
    if limit is None:
        return list(documents)
    return [text[start : start + limit + 1] for text in documents for start in range(0, len(text) - 1, limit)]


@torch.no_grad()
def evaluate(
    model: BrillmCsForCausalLM,
    documents: Sequence[Tensor],
    ngrams: KneserNey | None = None,
    gate_documents: Sequence[Tensor] = (),
) -> dict[str, Any]:
    """Perplexity with the exact softmax, on the same tokens for the model and its controls.

    With `gate_documents`, the n-grams are also given the heavy-hitter memory, with gates of their own.
    """
    if not documents:
        raise ValueError("There is no text to evaluate on.")
    pieces = within_limit(model, documents)
    graph = graph_probabilities(model, pieces)
    sources = torch.cat([piece[:-1] for piece in pieces]).long().to(model.device)
    targets = torch.cat([piece[1:] for piece in pieces]).long().to(model.device)
    results = {GRAPH_ALONE: graph.log(), BIGRAMS: model.network.graph.tables()[1].of(sources, targets).log()}
    if ngrams:
        results[FIVE_GRAMS] = ngrams.probabilities(documents).log()
    if model.config.heavy_hitters:
        mixtures = {GRAPH_AND_COUNTS: (copy.deepcopy(model.gates).cpu(), graph)}
        if ngrams and gate_documents:
            gates = fitted_gates(ngrams.probabilities(gate_documents), count_evidence(model, gate_documents))
            mixtures[FIVE_GRAMS_AND_COUNTS] = gates, results[FIVE_GRAMS].exp()
        results |= with_heavy_hitters(model, pieces, mixtures)
    perplexities = sorted((perplexity(values), name) for name, values in results.items())
    return {
        "documents": len(documents),
        "tokens": len(graph),
        "longest_context": model.network.memory.max_length,
        "perplexity": {name: round(value, 2) for value, name in perplexities},
    }
