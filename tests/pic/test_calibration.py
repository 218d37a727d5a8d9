"""`from_decoder`: the oracle beside a naive one, the regression, the cache, and segments that attend to a memory."""

import random

import pytest
import torch
from torch.testing import assert_close
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from _brillm_pic import terminal
from pic_compressor import MemoryStore, PicCompressorModel
from pic_compressor.calibration import corrections
from pic_compressor.calibration import fitting as calibration
from pic_compressor.model.writers.oracle import Oracle
from pic_compressor.training import Mix, PicCollator, distillation_examples
from pic_compressor_cli.__main__ import main

from . import reference, tiny

TEXTS = [tiny.text(60, seed) for seed in range(3)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "cached_assets_path", lambda *args, **kwargs: tmp_path / "assets")
    monkeypatch.setattr(calibration, "SAMPLE_TOKENS", 40)


def test_the_oracle_equals_its_formula_on_the_stock_decoder(base):
    model = tiny.make_model(base, trained=False)
    oracle, ids, sink = Oracle(model.reader), model.layout.ids(tiny.text(12)), len(model.layout.sink)
    decoder, outputs, ends = reference.eager_copy(model.decoder), [], []
    hooks = [
        layer.self_attn.o_proj.register_forward_hook(lambda _, x, y: outputs.append(y))
        for layer in decoder.model.layers
    ]
    hooks.append(decoder.model.norm.register_forward_hook(lambda _, x, y: ends.append(x[0])))
    embeddings = model.embed(model.layout.sink + ids + oracle.request + ids).requires_grad_()
    read = decoder.model(inputs_embeds=embeddings[None], output_attentions=True)
    text, repeat = slice(sink, sink + len(ids)), slice(sink + len(ids), None)
    last = ends[0][0, repeat]
    pulls = torch.autograd.grad(last.square().sum() / last.norm().detach(), outputs)
    for hook in hooks:
        hook.remove()
    _, ours = oracle(ids)
    for at, layer in enumerate(decoder.model.layers):
        worth = []
        for head, columns in enumerate(layer.self_attn.o_proj.weight.split(8, dim=1)):
            sizes = (read.cache.layers[at].values[0, head // 2, text] @ columns.T).norm(dim=1)
            worth.append(
                (read.attentions[at][0, head, repeat, text] * pulls[at][0, repeat].norm(dim=1)[:, None]).amax(0) * sizes
            )
        assert_close(ours[at].exp(), torch.stack(worth).view(2, 2, -1).amax(1).T, rtol=2e-3, atol=1e-6)


def test_the_regression_finds_a_planted_rule_through_noise_and_offsets():
    torch.manual_seed(0)
    rule, regression = torch.randn(2, 3, 16), calibration.Regression()
    for offset in (-4, 0, 4, 8):
        inputs = torch.randn(2, 500, 16) + offset
        regression.add(inputs, (inputs - offset) @ rule.mT + offset + 0.5 * torch.randn(2, 500, 3))
    weights, means = regression.solve()
    assert_close(weights, rule, atol=0.06, rtol=0)
    assert_close(means, torch.full((2, 3), 2.0), atol=0.3, rtol=0)


def test_calibrated_scores_follow_the_oracle_on_other_text(base):
    model = PicCompressorModel.from_decoder(base, [tiny.text(600)])
    ids = model.layout.ids(tiny.text(18, seed=9))
    routes = model.compress(tiny.text(18, seed=9), ratio=1).routes
    pairs = torch.stack([routes.scores.float().flatten(), Oracle(model.reader)(ids)[1].mT.flatten()])
    assert torch.corrcoef(pairs)[0, 1] > 0.5


@torch.no_grad()
def test_the_fitted_scales_bring_the_decoder_nearer_to_its_reading_of_the_text(base, monkeypatch):
    monkeypatch.setattr(corrections, "EPOCHS", 8)
    model, ids = tiny.make_model(base, trained=False), list(range(20, 80))
    example = corrections._example(model, ids, corrections.RATIOS[0], random.Random(0))
    scales = corrections.fit_scales(model, [ids], tqdm(disable=True), 1)
    before, after = (corrections._divergence(model, example, x) for x in (0 * scales, scales))
    model.compressor.selector.scale.copy_(scales)
    written = corrections._example(model, ids, corrections.RATIOS[0], random.Random(0))
    assert after < 0.98 * before
    assert_close(corrections._divergence(model, written, 0 * scales), after, rtol=5e-3, atol=0)


def test_the_exact_method_keeps_the_oracles_best_cells(base):
    model, text = tiny.make_model(base, trained=False, method="exact"), tiny.text(12)
    memory, worth = model.compress(text), Oracle(model.reader)(model.layout.ids(text))[1]
    best = worth.transpose(0, 1).flatten().topk(memory.routes.owners.numel()).indices.sort().values
    assert memory.routes.owners.permute(2, 0, 1).flatten().tolist() == (best % 6).tolist()
    with pytest.raises(ValueError, match="needs carrier='kv'"):
        tiny.make_model(base, carrier="embeddings").compress(text, method="exact")


def test_a_calibration_is_kept_for_its_decoder_and_data_and_is_an_ordinary_checkpoint(
    base, bases, tmp_path, monkeypatch
):
    fits, fit = [], calibration._fit
    monkeypatch.setattr(calibration, "_fit", lambda *arguments: fits.append(1) or fit(*arguments))
    state = torch.get_rng_state()
    first = PicCompressorModel.from_decoder(base)
    again = PicCompressorModel.from_decoder(AutoModelForCausalLM.from_pretrained(base))
    assert len(fits) == 1 and torch.equal(state, torch.get_rng_state())
    for file in (tmp_path / "assets").iterdir():
        file.write_bytes(b"torn")
    first.save_pretrained(tmp_path / "checkpoint")
    for model in (
        again,
        PicCompressorModel.from_decoder(base),
        AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint"),
    ):
        assert torch.equal(model.compress(TEXTS[0]).slots, first.compress(TEXTS[0]).slots)
        assert len(model.config.focus_heads) == 6 and model.config.focus_heads == first.config.focus_heads
    PicCompressorModel.from_decoder(base, TEXTS)
    PicCompressorModel.from_decoder(bases["llama"], TEXTS)
    assert len(fits) == 4 and "calibration" in (tmp_path / "checkpoint" / "README.md").read_text()


def test_bad_data_is_named(base):
    with pytest.raises(ValueError, match="Give the texts themselves"):
        PicCompressorModel.from_decoder(base, "notes.txt")
    with pytest.raises(TypeError, match="not dict"):
        PicCompressorModel.from_decoder(base, [{"text": "a"}])
    with pytest.raises(ValueError, match="give its tokenizer"):
        PicCompressorModel.from_decoder(tiny.make_decoder())


def test_a_segment_attends_to_the_slots_before_it_and_no_others(base, monkeypatch):
    model, seen = tiny.make_model(base, context_slots=14), []
    read = model.compressor.read_segments
    with monkeypatch.context() as patch:
        patch.setattr(model.compressor, "read_segments", lambda batch, **own: seen.append(batch) or read(batch, **own))
        memory = model.compress(tiny.text(90))
    assert len(seen) > 4 and seen[0].preceding[0].memory is None
    for (segment,), (preceding,) in ((batch.segments, batch.preceding) for batch in seen[1:]):
        context = preceding.memory
        first, last = segment.first_slot - len(context), segment.first_slot
        assert min(last, 9) <= len(context) <= 14 and torch.equal(context.slots, memory.slots[..., first:last, :])
        assert_close(context.routes.places + first, memory.routes.places[..., first:last])
    texts = [tiny.text(words, words) for words in (70, 5, 40)]
    for text, together in zip(texts, model.compress(texts), strict=True):
        assert_close(together.slots, model.compress(text).slots, atol=2e-4, rtol=2e-4)


def test_chained_segments_train_and_a_stores_stand_alone(base, tmp_path):
    model = tiny.make_model(base, context_slots=16)
    store = MemoryStore(tmp_path / "store", model, bits=16)
    store.add("a", TEXTS[0])
    alone = MemoryStore(tmp_path / "alone", tiny.make_model(base), bits=16)
    alone.add("a", TEXTS[0])
    assert torch.equal(store.get("a").slots, alone.get("a").slots)
    model.train()(**PicCollator()(distillation_examples(model, TEXTS, Mix(group_sizes=(3,)))[:2])).loss.backward()
    assert model.compressor.selector.token_score.grad.abs().max() > 0


def test_the_command_line_takes_a_plain_decoder_and_asks_for_it_again(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(TEXTS[0])
    tiny.save_base(tmp_path / "folder")
    assert main(["compress", "a.txt", "--model", "folder"]) == 0
    model = PicCompressorModel.from_decoder(base)
    assert torch.equal(model.load_memory("a.txt.memory").slots, model.compress(TEXTS[0]).slots)

    capsys.readouterr()
    assert main(["ask", "a.txt.memory", "Who?"]) == 1 and "Name it with --model" in capsys.readouterr().err
    assert main(["ask", "a.txt.memory", "Who?", "--max_new_tokens", "3", "--model", "folder"]) == 0
    printed = capsys.readouterr().out
    terminal.show(model.ask("Who?", model.compress(TEXTS[0]), 3))
    assert printed == capsys.readouterr().out != "\n"


def test_without_a_task_prompt_an_answer_is_short_and_stops(shipped):
    config = tiny.PicCompressorConfig(**calibration.CALIBRATED_SETTINGS)
    model, text = (
        PicCompressorModel(config, shipped.decoder),
        "The night ferry reaches Bergen at dawn. It was built in 1987.",
    )
    assert model.ask_many([["When was the ferry built?", "Which city does it reach?"]], [text]) == [["1987.", "Bergen"]]
    assert "Hugging Face" not in model.layout.text(model.layout.sink)
