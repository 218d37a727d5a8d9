import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from modeling_brillm_cs.configuration_brillm_cs import MEMORY_NAMES
from modeling_brillm_cs.training.corpus import Windows, hold_out
from modeling_brillm_cs.training.objective import RowGradients, backpropagate
from modeling_brillm_cs.training.optimizer import update_rows
from modeling_brillm_cs.training.sampling import Candidates, RivalSampler
from modeling_brillm_cs.training.trainer import BrillmCsTrainer, BrillmCsTrainingArguments

from .conftest import VOCAB, random_tokens, tiny_model

QUIET = dict(use_cpu=True, disable_tqdm=True, save_strategy="no")


def every_rival(model):
    """Makes the sampled softmax the exact one."""

    def candidates(recent, signals, targets, generator):
        targets = torch.cat([targets[:, None], torch.arange(VOCAB).repeat(len(targets), 1)], dim=1)
        rows = model.network.graph.tables()[0].find(recent[:, -1:], targets)
        return Candidates(targets, rows, model.network.prior(recent, signals).gather(1, targets))

    return candidates


def dense(factors, table):
    gradient = torch.zeros_like(table)
    for row, token, part in zip(*factors[:3], strict=True):
        gradient[row] += torch.outer(torch.cat([factors.signals[token], torch.ones(1)]), part)
    return gradient


def train(model, folder, kind=BrillmCsTrainer, arguments=BrillmCsTrainingArguments, **settings):
    args = arguments(folder, **{"max_steps": 4, "per_device_train_batch_size": 8, **QUIET, **settings})
    trainer = kind(model, args, train_dataset=Windows(random_tokens(400), 6))
    trainer.train()
    return trainer


@pytest.mark.parametrize("settings", [{}, {"signal_size": 12, "edge_rank": 3}], ids=["narrow", "wide"])
@pytest.mark.parametrize("memory", MEMORY_NAMES)
def test_the_sparse_step_has_the_exact_losss_gradients(memory, settings, backend):
    model = tiny_model(memory=memory, heavy_hitters=False, position_encoding=True, **settings)
    twin, tokens, mask = copy.deepcopy(model), random_tokens(3, 9), torch.ones(3, 9, dtype=torch.bool)
    mask[0, :2] = mask[1, -3:] = False
    labels = tokens.masked_fill(~mask, -100)
    labels[0, 2] = -100
    expected = twin(tokens, attention_mask=mask, labels=labels, num_items_in_batch=1).loss
    expected.backward()
    model.config.orthogonality_weight = 0.0
    measures, rows = backpropagate(model.network, every_rival(model), tokens, mask, labels, dropout=0.0, seed=0)
    assert_close(measures["loss"], expected, atol=1e-3, rtol=1e-5)
    table = model.network.edges.weight
    assert table.grad is None
    table.grad = dense(RowGradients.join(rows), table)
    for (name, found), wanted in zip(model.named_parameters(), twin.parameters(), strict=True):
        if wanted.grad is not None:
            assert_close(found.grad, wanted.grad, atol=3e-4, rtol=1e-3, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("width", [5, 32])
def test_kernels_and_plain_pytorch_train_alike(width, monkeypatch, tmp_path):
    pytest.importorskip("numba")
    weights = []
    for switch in "01":
        monkeypatch.setenv("BRILLM_CS_KERNELS", switch)
        weights.append(
            train(
                tiny_model(hidden_size=width, memory_size=width + 8), tmp_path, num_rivals=8, adam_epsilon=1e-4
            ).model.state_dict()
        )
    assert_close(*weights, atol=2e-4, rtol=1e-3)


def test_a_batch_with_nothing_to_score_has_no_gradient(backend):
    model, tokens = tiny_model(), random_tokens(2, 5)
    sampler = RivalSampler(model.network, 8)
    measures, rows = backpropagate(model.network, sampler, tokens, tokens >= 0, tokens * 0 - 100, dropout=0.1, seed=0)
    assert measures["loss"] == 0 and not RowGradients.join(rows).gradients.any()
    assert not any(parameter.grad.any() for parameter in model.network.parameters() if parameter.grad is not None)


@pytest.mark.parametrize("memory", MEMORY_NAMES)
def test_the_loss_holds_under_autocast(memory):
    model, tokens = tiny_model(memory=memory).train(), random_tokens(2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    assert_close(loss, model(tokens, labels=tokens).loss, atol=0.05, rtol=0)


def test_adagrad_changes_only_the_rows_that_were_touched(backend):
    table, squares = torch.randn(9, 9, 8), torch.full((9,), 3.0)
    factors = RowGradients(torch.tensor([4, 1, 4]), torch.tensor([0, 1, 1]), torch.randn(3, 8), torch.randn(2, 8))
    gradient = dense(factors, table)
    gradient[[1, 4]] += 0.1 * table[[1, 4]]
    summed = squares + gradient.square().sum((1, 2))
    expected = table - 0.5 * gradient / summed.sqrt()[:, None, None]
    update_rows(table, squares, factors, rate=0.5, decay=0.1)
    assert_close((table, squares), (expected, summed))


@pytest.mark.parametrize("settings", [{}, {"prior_order": 2}, {"bigram_prior": False}], ids=str)
@torch.no_grad()
def test_rivals_are_weighted_without_bias(settings, backend):
    network, recent = tiny_model(**settings).network, random_tokens(400).unfold(0, 4, 9)
    recent, signals = recent[:, 1 - network.config.prior_order :], torch.randn(len(recent), 8)
    sampler, generator = RivalSampler(network, 12), torch.Generator().manual_seed(0)
    total = torch.zeros(len(recent), VOCAB)
    if phrases := network.graph.phrases():
        contexts = phrases.contexts(recent)
        share, worth = network.phrase_gate(*phrases.describe(contexts), signals)
        network.phrase_gate.forward = lambda *_: (share, worth)  # the sampler's gate sees one document fewer
    for _ in range(600):
        targets, rows, weights = sampler(recent, signals, recent[:, 0], generator)
        total.scatter_add_(1, targets[:, 1:], weights[:, 1:] / 600)
    assert torch.equal(rows[weights > 0], sampler.edges.find(recent[:, -1:], targets)[weights > 0])
    expected = network.prior(recent, signals) if network.config.bigram_prior else torch.ones_like(total)
    assert_close(total, expected, atol=0, rtol=0.6)
    assert_close(total.sum(1), expected.sum(1), atol=0, rtol=0.05)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_step_makes_no_float64_tensor(bf16, monkeypatch):
    class NoDoubles(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    monkeypatch.setenv("BRILLM_CS_KERNELS", "0")
    network, tokens = tiny_model(signal_size=12, edge_rank=3).network, random_tokens(400)[:18].view(2, 9)
    with NoDoubles():
        measures, _ = backpropagate(network, RivalSampler(network, 8), tokens, tokens >= 0, tokens, 0.1, 0, bf16)
    assert 0 < measures["loss"] < 100


def test_accumulation_equals_one_larger_batch(tmp_path):
    whole = train(tiny_model(), tmp_path, adam_epsilon=1e-4, max_grad_norm=0.1)
    halves = train(
        tiny_model(), tmp_path, adam_epsilon=1e-4, max_grad_norm=0.1,
        per_device_train_batch_size=4, gradient_accumulation_steps=2,
    )  # fmt: skip
    assert_close(halves.model.state_dict(), whole.model.state_dict(), atol=1e-4, rtol=1e-4)
    assert halves.state.log_history[-1]["train_loss"] == pytest.approx(whole.state.log_history[-1]["train_loss"])


@pytest.mark.parametrize("kind", [(), (Trainer, TrainingArguments)], ids=["sparse", "stock"])
@pytest.mark.parametrize("settings", [{}, {"sketch_matrix": "rademacher"}, {"memory": "projection"}])
def test_both_trainers_lower_the_loss_and_leave_fixed_matrices_alone(kind, settings, tmp_path):
    tiny_model(**settings).save_pretrained(tmp_path)
    model, tokens = type(tiny_model()).from_pretrained(tmp_path), random_tokens(400).view(40, 10)
    before, loss = copy.deepcopy(model), model(tokens, labels=tokens).loss
    train(model, tmp_path, *kind, max_steps=20, learning_rate=0.01, weight_decay=0.1)
    assert model.eval()(tokens, labels=tokens).loss < loss - 0.05
    assert not torch.equal(model.network.edges.weight, before.network.edges.weight)
    assert_close(dict(model.named_buffers()), dict(before.named_buffers()), atol=0, rtol=0)


def test_the_stock_trainer_accumulates_exactly(tmp_path):
    settings = dict(optim="sgd", learning_rate=0.1, max_steps=2)
    whole, halves = (
        train(tiny_model(l1_weight=0.3), tmp_path, Trainer, TrainingArguments, **settings, **split).model.state_dict()
        for split in ({}, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2})
    )
    assert_close(halves, whole)


def test_the_penalties_are_logged(tmp_path):
    log = train(tiny_model(memory="learned"), tmp_path, logging_steps=2).state.log_history[0]
    assert min(log["l1"], log["consistency"], log["orthogonality"]) > 0


def test_windows_and_held_out_slices_lose_no_token():
    stream = torch.arange(30)
    assert {int(token) for window in Windows(stream, 8) for token in window["labels"][1:]} == set(range(1, 30))
    training, gates, test = hold_out([torch.arange(1000)], 0.1)
    assert torch.equal(torch.cat([training, *gates, *test]), torch.arange(1000)) and len(training) == 900
