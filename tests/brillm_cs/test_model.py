import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import TextIteratorStreamer

from modeling_brillm_cs import BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.configuration_brillm_cs import MEMORY_NAMES
from modeling_brillm_cs.memories import hadamard

from . import reference
from .conftest import TINY, VOCAB, random_tokens, tiny_model

CLOSE = dict(atol=2e-4, rtol=1e-4)
every_memory = pytest.mark.parametrize("memory", MEMORY_NAMES)


def reference_scores(model, tokens):
    counts = reference.documents_with([(token, at // 6) for at, token in enumerate(random_tokens(400).tolist())])
    strengths, signals = reference.flow(model, text := tokens.tolist())
    priors = [reference.prior(model, counts, text[: i + 1], signal) for i, signal in enumerate(signals)]
    return model.config.energy_scale * strengths + torch.stack(priors).log()


@pytest.mark.parametrize(
    "settings", [{"prior_order": 2}, {"signal_size": 12, "edge_rank": 3, "complete_order": 3}], ids=["narrow", "wide"]
)
@every_memory
def test_logits_and_gradients_follow_the_equations(memory, settings, backend):
    model = tiny_model(
        memory=memory, heavy_hitters=False, recent_steps=2, memory_size=32, position_encoding=True, **settings
    )
    tokens, weights = torch.tensor([3, 0, 0, 0, 0, 1, 0, 22, 7]), torch.randn(9, VOCAB)
    expected = reference_scores(model, tokens)
    with torch.no_grad():
        assert_close(model(tokens[None]).logits[0], expected, **CLOSE)
    parameters = [p for name, p in model.network.named_parameters() if not name.startswith("probe")]
    wanted = torch.autograd.grad((expected * weights).sum(), parameters)
    assert_close(torch.autograd.grad((model(tokens[None]).logits[0] * weights).sum(), parameters), wanted, **CLOSE)


@torch.no_grad()
def test_kernels_and_plain_pytorch_give_the_same_logits(monkeypatch):
    pytest.importorskip("numba")
    model, tokens, logits = tiny_model(), random_tokens(3, 60), []
    for switch in "01":
        monkeypatch.setenv("BRILLM_CS_KERNELS", switch)
        logits.append(model(tokens).logits)
    assert_close(*logits, **CLOSE)
    assert not torch.equal(*logits)


def test_the_published_setting_is_the_mean_with_position_encoding_and_a_bare_norm(backend):
    model = tiny_model(BrillmCsConfig.published(vocab_size=VOCAB, hidden_size=8, max_edges=60))
    tokens, gelu = random_tokens(7).tolist(), torch.nn.functional.gelu
    energies = [gelu(1 / 8 + model.network.start_bias.weight[tokens[0]] + reference.encoding(0, 8))]
    for i, (u, following) in enumerate(zip(tokens, [*tokens[1:], 0], strict=True)):
        z = model.network.memory.position_weights[: i + 1, 0].softmax(0) @ torch.stack(energies)
        edges = [reference.edge(model, u, v) for v in range(VOCAB)]
        flows = torch.stack([gelu(w @ z + b + reference.encoding(i + 1, 8)) for w, b in edges])
        energies.append(flows[following])
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0, -1]
    assert_close(logits, flows.norm(dim=1), **CLOSE)
    rare = [v for v in range(VOCAB) if tokens[-1] * VOCAB + v not in model.network.graph.edges]
    assert len(rare) > 1 and logits[rare].std() < 1e-6


@every_memory
@torch.no_grad()
def test_decoding_equals_one_pass_from_a_state_of_constant_size(memory, backend):
    model, tokens = tiny_model(memory=memory), random_tokens(3, 40)
    state, logits, sizes = None, [], set()
    for part in tokens.split([1, 1, 7, 1, 20, 10], dim=1):
        output = model(part, cache=state)
        state = output.cache
        logits.append(output.logits)
        sizes.add(state.nbytes)
    assert_close(torch.cat(logits, 1), model(tokens).logits, **CLOSE)
    assert_close(model(tokens, logits_to_keep=2).logits, logits[-1][:, -2:], **CLOSE)
    assert_close(logits[-1].exp().sum(-1), torch.ones(3, 10))
    assert len(sizes) == 1


@every_memory
@torch.no_grad()
def test_nothing_looks_ahead(memory, backend):
    model, tokens = tiny_model(memory=memory), random_tokens(2, 30)
    changed = torch.cat([tokens[:, :17], (tokens[:, 17:] + 1) % VOCAB], dim=1)
    before, after = model(tokens).logits, model(changed).logits
    assert_close(before[:, :17], after[:, :17])
    assert not torch.allclose(before[:, 17], after[:, 17])


@every_memory
@torch.no_grad()
def test_padding_anywhere_changes_nothing(memory, backend):
    model, tokens = tiny_model(memory=memory, position_encoding=True), random_tokens(4, 30)
    mask = torch.rand(4, 30) > 0.3
    mask[0, :9] = mask[1, -9:] = False
    logits = model(tokens.masked_fill(~mask, -100), attention_mask=mask.long()).logits
    assert logits.isfinite().all()
    for row in range(4):
        assert_close(logits[row, mask[row]], model(tokens[row, mask[row]][None]).logits[0], **CLOSE)


@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 3}, {"do_sample": True, "return_dict_in_generate": True}], ids=str
)
def test_generate_from_the_state_equals_generate_from_scratch(settings, backend):
    model, tokens, results = tiny_model(), random_tokens(2, 12), []
    for use_cache in (True, False):
        torch.manual_seed(0)
        results.append(
            model.generate(tokens, attention_mask=torch.ones(2, 12), max_new_tokens=9, use_cache=use_cache, **settings)
        )
    results = [getattr(result, "sequences", result) for result in results]
    assert results[0].shape == (2, 21) and torch.equal(*results)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_padded_batch_generates_what_each_prompt_does_alone(beams):
    model, tokens, mask = tiny_model(), random_tokens(2, 12).clamp(min=1), torch.ones(2, 12, dtype=torch.long)
    mask[0, :5] = 0
    together = model.generate(tokens * mask, attention_mask=mask, max_new_tokens=8, num_beams=beams)
    assert torch.equal(together[0, 5:], model.generate(tokens[:1, 5:], max_new_tokens=8, num_beams=beams)[0])
    assert torch.equal(together[1], model.generate(tokens[1:], max_new_tokens=8, num_beams=beams)[0])


def test_generate_streams_and_continues_from_a_returned_state():
    class Digits:
        def decode(self, ids, **_):
            return "".join(f"{token} " for token in ids)

    model, tokens, streamer = tiny_model(pad_token_id=None), random_tokens(1, 6), TextIteratorStreamer(Digits())
    whole = model.generate(tokens, max_new_tokens=10, streamer=streamer)
    assert "".join(streamer) == Digits().decode(whole[0].tolist())
    first = model.generate(tokens, max_new_tokens=4, return_dict_in_generate=True)
    assert torch.equal(model.generate(first.sequences, cache=copy.deepcopy(first.cache), max_new_tokens=6), whole)


def test_generate_refuses_what_would_misread_the_state():
    model, tokens = tiny_model(pad_token_id=None), random_tokens(1, 6)
    with pytest.raises(ValueError, match="only supports"):
        model.generate(tokens, max_new_tokens=2, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="read all of input_ids"):
        model.generate(tokens, max_new_tokens=2, cache=model(tokens).cache)
    with pytest.raises(ValueError, match="as cache"):
        model(tokens, past_key_values=model(tokens).cache)


def test_the_loss_is_the_cross_entropy_and_training_adds_the_penalties():
    model = tiny_model(memory="learned", l1_weight=0.5, orthogonality_weight=0.25, consistency_weight=0.1)
    tokens = random_tokens(2, 10)
    labels = tokens.masked_fill(tokens == 1, -100)
    output = model(tokens, labels=labels)
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:]))
    network = model.network
    trace = network(network.edges.weight, tokens, None, network.empty_state(2))
    phi, means = network.memory.up @ network.memory.down, trace.energies.cumsum(1) / torch.arange(1, 11)[:, None]
    error = ((network.probe(trace.memories) - means).square().sum(-1) / (means.square().sum(-1) + 0.01)).mean()
    penalty = 0.5 * trace.energies.abs().mean() + 0.25 * (phi.T @ phi - torch.eye(8)).square().sum() + 0.1 * error
    assert_close(model.train()(tokens, labels=labels).loss, output.loss + penalty)


@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_consistency_trains_the_memory_only_when_it_has_a_weight(weight):
    network, tokens = tiny_model(consistency_weight=weight).network, random_tokens(2, 10)
    trace = network(network.edges.weight, tokens, None, network.empty_state(2))
    network.penalties(trace, torch.ones(2, 10, dtype=torch.bool))[0].backward()
    assert network.probe.weight.grad.any() and bool(network.node_vectors.weight.grad.any()) == bool(weight)


def test_frequent_edges_own_a_matrix_and_self_edges_are_among_them():
    stream = torch.tensor([3, 3, 3, 3, 1, 2, 1, 2, 5])
    model = BrillmCsForCausalLM.from_corpus(BrillmCsConfig(**{**TINY, "max_edges": 2}), stream)
    assert model.network.graph.edges.tolist() == [1 * VOCAB + 2, 3 * VOCAB + 3]
    assert len(model.network.edges.weight) == 2 + VOCAB


@pytest.mark.parametrize("node_terms", [True, False])
def test_a_model_without_a_corpus_runs(node_terms, backend):
    model, tokens = BrillmCsForCausalLM(BrillmCsConfig(**TINY, node_terms=node_terms)), random_tokens(2, 5)
    assert model(tokens, labels=tokens).loss.isfinite()
    assert model.generate(tokens, max_new_tokens=2).shape == (2, 7)


def test_hadamard_is_orthogonal_and_the_learned_memory_starts_from_it():
    matrix = hadamard(16, 8)
    assert_close(matrix.T @ matrix, 16 * torch.eye(8))
    memory = BrillmCsForCausalLM(BrillmCsConfig(**{**TINY, "memory": "learned", "sketch_rank": 8})).network.memory
    assert_close((memory.up @ memory.down).abs(), torch.full((16, 8), 0.25))
    assert memory.orthogonality() < 1e-10


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"memory_size": 48}, "power of two"),
        ({"memory": "hybrid", "memory_size": 128, "recent_steps": 1}, "leaves it 96"),
        ({"memory": "hybrid", "memory_size": 32, "recent_steps": 2}, "cannot hold"),
        ({"memory": "mean", "memory_size": 40}, "multiple of 32"),
        ({"memory": "lstm"}, "must be one of"),
        ({"decays": [1.5]}, "from 0 to 1"),
        ({"vocab_size": 50_000}, "at most 46,340"),
        ({"hidden_size": 0}, "hidden_size must be at least 1"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        BrillmCsConfig(**{"memory": "sketch", **settings})


def test_rademacher_takes_any_size():
    assert tiny_model(memory_size=11, sketch_matrix="rademacher")(random_tokens(1, 4)).cache.memory.shape == (1, 11)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"input_ids": torch.zeros(1, 0)}, "prompt is empty"),
        ({"input_ids": torch.ones(2, 2).long(), "attention_mask": torch.tensor([[1, 1], [0, 0]])}, "batch is empty"),
        ({"input_ids": torch.tensor([[1, VOCAB]])}, f"holds {VOCAB}, outside the vocabulary"),
        ({"input_ids": torch.tensor([[-1, 2]])}, "holds -1, outside the vocabulary"),
    ],
)
def test_bad_prompts_are_named(inputs, message):
    for call in (tiny_model(), lambda **inputs: tiny_model().generate(**inputs, max_new_tokens=2)):
        with pytest.raises(ValueError, match=message):
            call(**inputs)


def test_bad_labels_states_and_corpora_are_named():
    with pytest.raises(ValueError, match="a state that this model returned"):
        tiny_model()(torch.tensor([[1]]), cache=tiny_model(vocab_size=99)(torch.tensor([[98]])).cache)
    with pytest.raises(ValueError, match="labels holds 99"):
        tiny_model()(torch.tensor([[1, 2]]), labels=torch.tensor([[1, 99]]))
    with pytest.raises(ValueError, match="corpus is empty"):
        BrillmCsForCausalLM.from_corpus(BrillmCsConfig(), torch.tensor([], dtype=torch.long))


@every_memory
@torch.no_grad()
def test_text_past_a_limit_is_refused_and_the_state_survives(memory):
    model = tiny_model(memory=memory)
    state = model(random_tokens(1, 64)).cache
    if memory in ("mean", "projection"):
        with pytest.raises(ValueError, match="65 tokens.*at most 64"):
            model(random_tokens(1, 1), cache=state)
        assert state.length == 64
    else:
        assert model(random_tokens(1, 300), cache=state).logits.isfinite().all()
