"""Exact perplexity beside its controls, and the fitting of the heavy-hitter gates."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from .heavy_hitters import Counts, Evidence, Gates
from .modeling_brillm_cs import TOKENS_PER_MIX, BrillmCsForCausalLM
from .ngrams import KneserNey

DOCUMENTS_PER_BATCH = 16
GATE_STEPS, GATE_BATCH = 1500, 1024

GRAPH_AND_COUNTS = "BriLLM-CS"
GRAPH_ALONE = "BriLLM-CS without heavy hitters"
BIGRAMS = "The bigrams of the model's prior"
FIVE_GRAMS = "Kneser-Ney 5-grams"
FIVE_GRAMS_AND_COUNTS = "Kneser-Ney 5-grams with the same heavy hitters"

# Any language model: from (B, T) tokens, the probabilities after each, so many steps at a time: (B, steps, V).
Predictor = Callable[[Tensor, int], Iterator[Tensor]]


def perplexity(log_probabilities: Tensor) -> float:
    return float((-log_probabilities.cpu().double().mean()).exp())


def graph_predictor(model: BrillmCsForCausalLM) -> Predictor:
    """The graph network and its prior, without the heavy hitters."""

    def predict(tokens: Tensor, steps: int) -> Iterator[Tensor]:
        network, table = model.network, model.network.edges(model.dtype)
        state = network.empty_state(len(tokens))
        for part in tokens.to(model.device).split(steps, dim=1):
            trace = network(table, part, None, state)
            scores = network.scores(table, *(x.flatten(0, 1) for x in (trace.recent, trace.lengths, trace.signals)))
            yield scores.softmax(-1).view(*part.shape, -1).cpu()

    return predict


def _batches(documents: Sequence[Tensor]) -> Iterator[list[int]]:
    """Documents of like length together, longest first."""
    batch: list[int] = []
    for index in sorted(range(len(documents)), key=lambda index: -len(documents[index])):
        if batch and (len(batch) == DOCUMENTS_PER_BATCH or len(documents[index]) < 0.6 * len(documents[batch[0]])):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _read(
    model: BrillmCsForCausalLM, documents: Sequence[Tensor], predictor: Predictor, gates: Gates | None
) -> Iterator[tuple[Tensor, Tensor, Evidence | None]]:
    """A few predicted tokens at a time: their places among all, their probabilities, and the evidence for `gates`."""
    frequencies = model.network.graph.tables()[1].totals.cpu()
    lengths = torch.tensor([len(document) - 1 for document in documents])
    firsts = lengths.cumsum(0) - lengths
    with tqdm(total=int(lengths.sum()), desc="Scoring", unit="tok", delay=2) as progress:
        for batch in _batches(documents):
            tokens = pad_sequence([documents[index] for index in batch], batch_first=True).long().cpu()
            counts, steps = Counts.empty(model.config, len(batch), tokens.device), TOKENS_PER_MIX // len(batch)
            for number, distributions in enumerate(predictor(tokens[:, :-1], steps)):
                columns = number * steps + torch.arange(distributions.shape[1])
                inputs, targets = tokens[:, columns], tokens[:, columns + 1].flatten()
                is_text = columns < lengths[batch, None]
                kept, distributions, evidence = is_text.flatten(), distributions.flatten(0, 1), None
                if gates is not None:
                    seen = counts.advance(inputs, is_text, read=True).flatten(0, 1)
                    evidence = gates.evidence(distributions, seen, frequencies[inputs.flatten()]).of(targets)
                    evidence = Evidence(*(column[kept] for column in evidence))
                places = (firsts[batch, None] + columns)[is_text]
                yield places, distributions.gather(1, targets[:, None])[kept, 0], evidence
                progress.update(len(places))


@torch.no_grad()
def log_probabilities(
    model: BrillmCsForCausalLM, documents: Sequence[Tensor], predictor: Predictor, gates: Gates | None = None
) -> Tensor:
    """Of every token after the first, document after document: a row alone, and with `gates` a row mixed."""
    found = torch.empty(1 if gates is None else 2, sum(len(document) - 1 for document in documents))
    gates = copy.deepcopy(gates).cpu() if gates else None
    for places, probabilities, evidence in _read(model, documents, predictor, gates):
        found[0, places] = probabilities.log()
        if gates is not None:
            found[1, places] = gates(evidence)[:, 0]
    return found


@torch.no_grad()
def fitted_gates(model: BrillmCsForCausalLM, held_out: Sequence[Tensor], predictor: Predictor) -> Gates:
    """Gates that give the model's heavy hitters to `predictor`, fitted on text that it was not trained on."""
    gates = Gates(model.config)
    if gates.topics:
        gates.occurrences.copy_(model.gates.occurrences)
    parts = [evidence for _, _, evidence in _read(model, held_out, predictor, gates) if evidence]
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        gates.reset_parameters()
        optimizer = torch.optim.AdamW(gates.parameters(), lr=0.01, weight_decay=0.02, fused=True)
        steps = min(GATE_STEPS, 50 + len(columns[0]) // 50)  # A small slice is soon learned by heart.
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        for rows in torch.randint(len(columns[0]), (steps, GATE_BATCH)):
            loss = -gates(Evidence(*(column.index_select(0, rows) for column in columns))).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return gates


def fit_gates(model: BrillmCsForCausalLM, held_out: Sequence[Tensor]) -> None:
    """Fit the gates that mix the heavy hitters into the model's prediction.

    Args:
        model: A trained model, which is changed in place.
        held_out: Documents of ids that it was not trained on. On training text the gates would trust it too much.

    Example:
        >>> fit_gates(model, encode(tokenizer, unseen_texts))
    """
    gates = fitted_gates(model, within_limit(model, held_out), graph_predictor(model))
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

    Args:
        model: It is measured with and without its heavy hitters.
        documents: Ids, one tensor a document.
        ngrams: A control, counted on the model's training text.
        gate_documents: Held-out text. With it, `ngrams` also gets the heavy hitters, with gates of its own.

    Returns:
        The numbers of `documents` and `tokens`, the memory's `longest_context`, and each model's `perplexity`.

    Example:
        >>> evaluate(model, encode(tokenizer, texts))["perplexity"]["BriLLM-CS"]
    """
    if not documents:
        raise ValueError("There is no text to evaluate on.")
    pieces, has_counts = within_limit(model, documents), model.config.heavy_hitters
    rows = log_probabilities(model, pieces, graph_predictor(model), model.gates if has_counts else None)
    results = dict(zip((GRAPH_ALONE, GRAPH_AND_COUNTS), rows, strict=False))
    prior = model.network.graph.tables()[1]
    pairs = torch.cat([text.unfold(0, 2, 1) for text in pieces if len(text) > 1]).split(2**20)
    results[BIGRAMS] = torch.cat([prior.of(*part.long().to(model.device).T).log() for part in pairs])
    if ngrams:
        gates = fitted_gates(model, gate_documents, ngrams) if has_counts and gate_documents else None
        controls = log_probabilities(model, documents, ngrams, gates)
        results |= zip((FIVE_GRAMS, FIVE_GRAMS_AND_COUNTS), controls, strict=False)
    perplexities = sorted((perplexity(values), name) for name, values in results.items())
    return {
        "documents": len(documents),
        "tokens": rows.shape[1],
        "longest_context": model.network.memory.max_length,
        "perplexity": {name: round(value, 2) for value, name in perplexities},
    }
