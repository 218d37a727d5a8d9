"""The heavy-hitter memory, the prior and the Kneser-Ney control, against counting by hand."""

import pytest
import torch
from torch.testing import assert_close

from modeling_brillm_cs import BrillmCsConfig
from modeling_brillm_cs.evaluation import GRAPH_ALONE, GRAPH_AND_COUNTS, evaluate, fit_gates, log_probabilities
from modeling_brillm_cs.heavy_hitters import WINDOW_EXPERTS, Counts
from modeling_brillm_cs.ngrams import KneserNey

from . import reference
from .conftest import VOCAB, random_tokens, tiny_model


def count(tokens, mask=None, **settings):
    counts = Counts.empty(BrillmCsConfig(vocab_size=VOCAB, **settings), len(tokens), tokens.device)
    return counts.advance(
        tokens, torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask, read=True
    ), counts


def by_hand(tokens, context, start=0):
    found = reference.followers(tokens, context, start)
    return [found[token] for token in range(VOCAB)]


@pytest.mark.parametrize("window", [8, 120])
def test_counts_are_exact_in_the_window_and_in_a_tail_with_room(window, backend):
    tokens = random_tokens(1, 200) // 6
    tables = count(tokens, window_size=window)[0][0]
    for end in range(1, 201):
        text = tokens[0, :end].tolist()
        expected = [by_hand(text, context, end - min(reach or window, window)) for context, reach in WINDOW_EXPERTS]
        assert tables[end - 1].tolist() == expected + [by_hand(text, context) for context in range(3)]


def test_without_a_tail_only_the_window_is_counted(backend):
    tables = count(random_tokens(1, 60), window_size=8, tail_buckets=0)[0][0]
    assert torch.equal(tables[:, len(WINDOW_EXPERTS) :], tables[:, 1:4]) and tables[-1, -3].sum() == 8


def test_a_full_tail_keeps_heavy_hitters_and_never_counts_too_many(backend):
    tokens = random_tokens(150, 4)
    tokens[:, :2] = torch.tensor([20, 21])
    text = [*tokens.flatten().tolist(), 20]
    tables = count(torch.tensor([text]), window_size=8, tail_buckets=1, tail_slots=8)[0][0]
    exact = torch.tensor([by_hand(text[:end], 1) for end in range(1, len(text) + 1)])
    assert (tables[:, -2] <= exact).all() and (tables[:, -2] < exact).any()
    assert tables[-1, -2, 21] >= 0.9 * exact[-1, 21]


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_counts_as_plain_pytorch_does(seed, monkeypatch):
    pytest.importorskip("numba")
    tokens, results = random_tokens(3, 150, seed=seed), []
    for switch in "01":
        monkeypatch.setenv("BRILLM_CS_KERNELS", switch)
        results.append(count(tokens, random_tokens(3, 150, seed=9) < 15, window_size=9, tail_buckets=3, tail_slots=4))
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_kneser_ney_follows_chen_and_goodman(order):
    stream, documents = random_tokens(3000) // 2, [random_tokens(60, seed=1) // 2, random_tokens(20, seed=2)]
    probability = reference.kneser_ney(stream.tolist(), VOCAB, order)
    expected = [
        probability(text[max(0, i - order + 1) : i], text[i])
        for text in map(torch.Tensor.tolist, documents)
        for i in range(1, len(text))
    ]
    ngrams = KneserNey(stream, VOCAB, order)
    assert_close(log_probabilities(tiny_model(), documents, ngrams)[0].exp(), torch.tensor(expected))
    assert_close(next(ngrams(stream[None, :9], 9)).probabilities.sum(-1), torch.ones(1, 9))


def test_the_prior_sums_to_one_and_can_leave_a_pair_out():
    prior, nodes = tiny_model().network.graph.tables()[1], torch.arange(VOCAB)
    table = prior.after(nodes)
    assert_close(table.sum(1), torch.ones(VOCAB))
    assert_close(prior.of(nodes[:, None], nodes), table)
    once = prior.links.keys[prior.counts == 1]
    sources, targets = once // VOCAB, once % VOCAB
    assert_close(prior.of(sources, targets, leave_out=True), prior.backoff[sources] * prior.unigram[targets])


@torch.no_grad()
def test_evaluate_reports_the_perplexity_of_the_models_own_logits(backend):
    model, documents = tiny_model(), [random_tokens(length, seed=length) for length in (2, 150, 37, 9)]
    results = evaluate(model, documents)
    for name, model.config.heavy_hitters in ((GRAPH_AND_COUNTS, True), (GRAPH_ALONE, False)):
        loss = sum(model(text[None], labels=text[None]).loss * (len(text) - 1) for text in documents) / 194
        assert results["perplexity"][name] == pytest.approx(float(loss.exp()), abs=0.011)
    assert results["tokens"] == evaluate(tiny_model(memory="mean"), documents)["tokens"] == 194


def test_fitted_gates_learn_that_documents_repeat_themselves():
    model, documents = tiny_model(window_size=32), [random_tokens(12, seed=seed).repeat(8) for seed in range(30)]
    before = evaluate(model, documents[20:])["perplexity"]
    fit_gates(model, documents[:20])
    after = evaluate(model, documents[20:])["perplexity"]
    assert after[GRAPH_AND_COUNTS] < 2.5 < before[GRAPH_AND_COUNTS] and after[GRAPH_ALONE] == before[GRAPH_ALONE]
