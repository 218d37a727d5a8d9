"""The Count-Sketch against counting by hand, its reader, and what `inspect` says that a state holds."""

from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from modeling_brillm_cs import BrillmCsConfig
from modeling_brillm_cs.cli import main
from modeling_brillm_cs.count_sketch import CountSketch
from modeling_brillm_cs.evaluation import GRAPH_ALONE, GRAPH_AND_COUNTS, evaluate, fit_gates
from modeling_brillm_cs.experts import PAIR_VIEW, SKETCH_VIEWS
from modeling_brillm_cs.holdings import holdings

from . import reference
from .conftest import VOCAB, random_tokens, tiny_model

CLOSE = dict(atol=2e-4, rtol=1e-4)


def sketched(tokens, size, mask=None):
    sketch = CountSketch.empty(BrillmCsConfig(vocab_size=VOCAB, count_sketch_bytes=size), len(tokens), tokens.device)
    return sketch.advance(tokens, torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask, True), sketch


def test_a_sketch_with_room_gives_back_the_counts(backend):
    text = random_tokens(150).tolist()
    estimates, sketch = sketched(torch.tensor([text]), 2**20)
    assert sketch.cells.nbytes == 2**20
    for number, view in enumerate(SKETCH_VIEWS):
        for end in range(1, 151) if view.half_life > 1000 else ():
            found = reference.followers(text[:end], view.context)
            assert estimates[0, end - 1, number].tolist() == [found[token] for token in range(VOCAB)]


def test_counts_fade_by_half_in_a_half_life_and_a_full_sketch_keeps_what_is_heavy(backend):
    estimates = sketched(torch.tensor([[5] + [1] * 64]), 2**20)[0][0, :, 0, 5]
    assert estimates[[0, 32, 64]].tolist() == [1, 0.5, 0.25] and (estimates.diff() <= 0).all()
    tokens = random_tokens(150, 6)
    tokens[:, -3:] = torch.tensor([20, 21, 20])
    assert sketched(tokens.view(1, -1), 1024)[0][0, -1, PAIR_VIEW].argmax() == 21


@pytest.mark.parametrize("size", [256, 3000, 2**18])
def test_the_kernel_sketches_as_plain_pytorch_does(size, monkeypatch):
    pytest.importorskip("numba")
    tokens, results = random_tokens(3, 120) * (random_tokens(3, 120, seed=1) > 6), []
    for switch in "01":
        monkeypatch.setenv("BRILLM_CS_KERNELS", switch)
        results.append(sketched(tokens, size, random_tokens(3, 120, seed=9) < 15))
    assert torch.equal(results[0][1].cells, results[1][1].cells)
    assert_close(results[0][0], results[1][0])


def test_the_reader_gives_one_answer_by_every_path_and_passes_gradients(monkeypatch):
    model, tokens = tiny_model(count_sketch_bytes=512), random_tokens(3, 40)
    with torch.no_grad():
        first = model(tokens[:, :25])
        in_parts = torch.cat([first.logits, model(tokens[:, 25:], cache=first.cache).logits], dim=1)
    monkeypatch.setenv("BRILLM_CS_KERNELS", "0")
    output = model(tokens, labels=tokens)
    assert_close(in_parts, output.logits, **CLOSE)
    assert_close(output.logits.exp().sum(-1), torch.ones(3, 40))
    output.loss.backward()
    assert all(parameter.grad.any() for parameter in (*model.reader.parameters(), model.network.readout.weight))
    beams = [model.generate(tokens[:1, :5], num_beams=3, max_new_tokens=6, use_cache=keep) for keep in (True, False)]
    assert torch.equal(*beams)


def test_a_fitted_reader_learns_that_documents_repeat_themselves():
    model = tiny_model(count_sketch_bytes=4096)
    documents = [random_tokens(12, seed=seed).repeat(8) for seed in range(40)]
    model.reader.reset_parameters()
    before = evaluate(model, documents[30:])["perplexity"]
    fit_gates(model, documents[:30])
    after = evaluate(model, documents[30:])["perplexity"]
    assert before[GRAPH_AND_COUNTS] == before[GRAPH_ALONE] == after[GRAPH_ALONE] and after[GRAPH_AND_COUNTS] < 2.5


@pytest.mark.parametrize("settings", [{"count_sketch_bytes": 2**20}, {"tail_buckets": 64, "tail_slots": 32}], ids=str)
def test_a_state_with_room_holds_every_pair(settings):
    text = random_tokens(300).tolist()
    found, pairs = holdings(tiny_model(**settings), text), Counter(zip(text, text[1:], strict=False))
    assert sum(band.held for band in found.bands) == sum(band.pairs for band in found.bands) == len(pairs)
    assert [pair.estimate for pair in found.heaviest] == [count for _, count in pairs.most_common(8)]
    assert all(pair.occurrences == pairs[pair[:2]] for pair in found.heaviest) and not found.invented


def test_inspect_shows_what_has_been_forgotten(tmp_path, capsys):
    model, text = tiny_model(memory="sketch", decays=[0.5], tail_buckets=0), random_tokens(100).tolist()
    bands = holdings(model, text).bands
    assert [band.weight for band in bands] == pytest.approx([0.5 ** (band.nearest - 1) for band in bands], abs=1e-6)
    assert bands[0].held == bands[0].pairs and bands[-1].held == 0 < bands[-1].pairs
    (tmp_path / "text.txt").write_text("The river flows to the sea. " * 200)
    main(["inspect", f"--file={tmp_path}/text.txt", "--model=en"])
    assert "␣the → ␣sea" in capsys.readouterr().out
