"""Exact perplexity beside its controls, and the fitting of the heavy-hitter gates."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from .configuration_brillm_cs import BrillmCsConfig
from .fitting import fit_reader, fit_table_gates
from .graph import check_ids
from .heavy_hitters import Evidence, Gates
from .modeling_brillm_cs import TOKENS_PER_MIX, BrillmCsForCausalLM
from .ngrams import KneserNey
from .predictors import GraphPredictor, Predictor
from .sketch_reader import Candidates, SketchEvidence, SketchReader

DOCUMENTS_PER_BATCH = 16

GRAPH_AND_COUNTS = "BriLLM-CS"
GRAPH_ALONE = "BriLLM-CS without heavy hitters"
BIGRAMS = "The bigrams of the model's prior"
FIVE_GRAMS = "Kneser-Ney 5-grams"
FIVE_GRAMS_AND_COUNTS = "Kneser-Ney 5-grams with the same heavy hitters"

Mixer = Gates | SketchReader


def perplexity(log_probabilities: Tensor) -> float:
    return float((-log_probabilities.cpu().double().mean()).exp())


def _batches(documents: Sequence[Tensor]) -> Iterator[list[int]]:
    """Documents of like length together, longest first."""
    batch: list[int] = []
    for index in sorted(range(len(documents)), key=lambda index: -len(documents[index])):
        if batch and (len(batch) == DOCUMENTS_PER_BATCH or len(documents[index]) < 0.6 * len(documents[batch[0]])):
            yield batch
            batch = []
        batch.append(index)
    yield batch


class Scored(NamedTuple):
    """A few predicted tokens of a batch. All but `places` include the padding, which `is_text` leaves out."""

    places: Tensor  # among the tokens of all documents
    is_text: Tensor
    targets: Tensor
    probabilities: Tensor  # (N, V)
    evidence: list[Evidence | SketchEvidence]  # for each mixer


def _read(
    model: BrillmCsForCausalLM, documents: Sequence[Tensor], predictor: Predictor, mixers: Sequence[Mixer]
) -> Iterator[Scored]:
    frequencies = model.network.graph.tables()[1].totals.cpu()
    lengths = torch.tensor([len(document) - 1 for document in documents])
    firsts = lengths.cumsum(0) - lengths
    with tqdm(total=int(lengths.sum()), desc="Scoring", unit="tok", delay=2) as progress:
        for batch in _batches(documents):
            tokens = pad_sequence([documents[index] for index in batch], batch_first=True).long().cpu()
            check_ids(tokens, model.config.vocab_size)
            all_counts = [mixer.empty_counts(len(batch), tokens.device) for mixer in mixers]
            steps = TOKENS_PER_MIX // len(batch)
            for number, prediction in enumerate(predictor(tokens[:, :-1], steps)):
                columns = number * steps + torch.arange(prediction.probabilities.shape[1])
                inputs, is_text = tokens[:, columns], columns < lengths[batch, None]
                probabilities = prediction.probabilities.flatten(0, 1)
                signals = None if prediction.signals is None else prediction.signals.flatten(0, 1)
                evidence = []
                for mixer, counts in zip(mixers, all_counts, strict=True):
                    seen = counts.advance(inputs, is_text, read=True).flatten(0, 1)
                    evidence.append(mixer.evidence(probabilities, seen, frequencies[inputs.flatten()], signals))
                places = (firsts[batch, None] + columns)[is_text]
                yield Scored(places, is_text.flatten(), tokens[:, columns + 1].flatten(), probabilities, evidence)
                progress.update(len(places))


@torch.no_grad()
def log_probabilities(
    model: BrillmCsForCausalLM, documents: Sequence[Tensor], predictor: Predictor, mixers: Sequence[Mixer] = ()
) -> Tensor:
    """Of every token after the first, document after document: a row for `predictor` alone, and one for each mixer."""
    found = torch.empty(1 + len(mixers), sum(len(document) - 1 for document in documents))
    mixers = [copy.deepcopy(mixer).cpu().float() for mixer in mixers]
    for part in _read(model, documents, predictor, mixers):
        targets = part.targets[:, None]
        found[0, part.places] = part.probabilities.gather(1, targets)[part.is_text, 0].log()
        for row, (mixer, evidence) in enumerate(zip(mixers, part.evidence, strict=True), 1):
            found[row, part.places] = mixer(evidence).gather(1, targets)[part.is_text, 0]
    return found


def _describe_tokens(model: BrillmCsForCausalLM, predictor: Predictor) -> Tensor:
    """What a reader may know of each token: how common it is and, for the graph's own reader, its bias as a target."""
    occurrences = model.network.graph.tables()[1].totals.cpu() + 1
    commonness = (occurrences / occurrences.sum()).log()[:, None] / 2 + 4
    if isinstance(predictor, GraphPredictor):
        return torch.cat([commonness, predictor.network.targets().detach().float().cpu()], dim=1)
    return commonness


@torch.no_grad()
def fitted_mixers(
    model: BrillmCsForCausalLM, held_out: Sequence[Tensor], predictor: Predictor, configs: Sequence[BrillmCsConfig]
) -> list[Mixer]:
    """For the heavy hitters of each config, what mixes them into `predictor`, fitted on text that it has not seen."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        mixers = [SketchReader(config) if config.count_sketch_bytes else Gates(config) for config in configs]
        for mixer in mixers:
            if isinstance(mixer, Gates) and mixer.topics:
                mixer.occurrences.copy_(model.gates.occurrences)
        samples = [
            [[column[part.is_text] for column in evidence.of(part.targets)] for evidence in part.evidence]
            for part in _read(model, held_out, predictor, mixers)
        ]
        for mixer, parts in zip(mixers, zip(*samples, strict=True), strict=True):
            columns = [torch.cat(column) for column in zip(*parts, strict=True)]
            torch.default_generator.manual_seed(0)
            mixer.reset_parameters()
            with torch.enable_grad():
                if isinstance(mixer, Gates):
                    fit_table_gates(mixer, Evidence(*columns))
                else:
                    fit_reader(mixer, Candidates(*columns), _describe_tokens(model, predictor))
    return mixers


def fit_gates(model: BrillmCsForCausalLM, held_out: Sequence[Tensor]) -> None:
    """Fit what mixes the heavy hitters into the prediction: the table's gates, or the Count-Sketch's reader.

    Args:
        model: A trained model, which is changed in place.
        held_out: Documents of ids that it was not trained on. On training text the gates would trust it too much.

    Example:
        >>> fit_gates(model, encode(tokenizer, unseen_texts))
    """
    (mixer,) = fitted_mixers(model, within_limit(model, held_out), GraphPredictor(model.network), [model.config])
    model.mixer.load_state_dict(mixer.state_dict())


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
    rows = log_probabilities(model, pieces, GraphPredictor(model.network), [model.mixer] if has_counts else [])
    results = dict(zip((GRAPH_ALONE, GRAPH_AND_COUNTS), rows, strict=False))
    prior = model.network.graph.tables()[1]
    pairs = torch.cat([text.unfold(0, 2, 1) for text in pieces if len(text) > 1]).split(2**20)
    results[BIGRAMS] = torch.cat([prior.of(*part.long().to(model.device).T).log() for part in pairs])
    if ngrams:
        mixers = fitted_mixers(model, gate_documents, ngrams, [model.config]) if has_counts and gate_documents else []
        controls = log_probabilities(model, documents, ngrams, mixers)
        results |= zip((FIVE_GRAMS, FIVE_GRAMS_AND_COUNTS), controls, strict=False)
    perplexities = sorted((perplexity(values), name) for name, values in results.items())
    return {
        "documents": len(documents),
        "tokens": rows.shape[1],
        "longest_context": model.network.memory.max_length,
        "perplexity": {name: round(value, 2) for value, name in perplexities},
    }
