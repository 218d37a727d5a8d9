import pytest
import torch
from torch.testing import assert_close
from transformers.models.qwen2.modeling_qwen2 import rotate_half

from pic_compressor import Memory
from pic_compressor.model.writers import value_fit
from pic_compressor.model.writers.oracle import repeat_request

from . import families, tiny

TEXT = tiny.text(120)


@pytest.fixture(scope="module")
def model(base):
    return tiny.make_model(base)


def lengths(memory):
    return set(memory.routes.owners.flatten().long().bincount().tolist())


@pytest.mark.parametrize(
    "options", [{"ratio": 2}, {"ratio": 4}, {"slots": 1}, {"ratio": 4, "method": "exact"}], ids=str
)
def test_every_head_of_an_even_memory_holds_a_cell_for_each_slot(model, options):
    memory = model.compress(TEXT, even=True, **options)
    assert memory.is_even and lengths(memory) == {len(memory)}
    assert not model.compress(TEXT, **options).is_even


def test_an_even_memory_stays_even_when_it_is_saved_joined_and_quantised(model, tmp_path):
    joined = model.compress(TEXT, even=True) + model.compress("The mill stands by the river.", 2, even=True)
    joined.quantize(4).save(tmp_path / "memory")
    loaded = model.load_memory(tmp_path / "memory")
    assert isinstance(loaded, Memory) and lengths(loaded) == {len(joined)}


def test_shrinking_evenly_keeps_each_heads_best_cells(model):
    memory = model.compress(TEXT, 2, even=True)
    smaller = model.compress(memory, slots=5, even=True)
    for owner in memory.routes.owners.unique():
        before, after = (each.routes.scores[each.routes.owners == owner] for each in (memory, smaller))
        assert torch.equal(after.sort().values, before.sort().values[-5:])


def test_a_ragged_memory_cannot_become_even(model):
    with pytest.raises(ValueError, match="again with even=True"):
        model.compress(model.compress(TEXT), slots=3, even=True)


@pytest.mark.parametrize("settings", [{"form": "corrected"}, {"carrier": "embeddings"}], ids=str)
def test_other_forms_are_even_already(base, settings):
    model = tiny.make_model(base, **settings)
    assert model.compress(TEXT).is_even
    assert torch.equal(model.compress(TEXT, even=True).slots, model.compress(TEXT).slots)


def head_cells(memory, owner):
    """One head's keys, values and places, in the text's order."""
    is_owned = memory.routes.owners == owner
    places, order = memory.routes.places[is_owned].sort()
    return memory.keys[is_owned][order].float(), memory.values[is_owned][order].float(), places


@torch.no_grad()
def test_the_value_fit_is_the_ridge_regression_on_the_stock_decoders_attention(model, monkeypatch):
    text, decoder = tiny.text(12), model.decoder.model
    fitted = model.compress(["a mill by the river", text], 3, even=True)[1]
    monkeypatch.setattr(model.config, "fit_values", False)
    unfitted, ids = model.compress(text, 3, even=True), model.layout.ids(text)
    assert len(ids) <= model.config.segment_size
    sink, repeat = len(model.layout.sink), repeat_request(model.reader) + ids
    inputs = decoder(torch.tensor([model.layout.sink + ids + repeat]), output_hidden_states=True).hidden_states

    def turned(states, positions):
        cos, sin = decoder.rotary_emb(states, positions[None])
        return states * cos[0] + rotate_half(states) * sin[0]

    def attention(queries, keys, positions):
        logits = turned(queries, positions[-len(repeat) :]) @ turned(keys, positions).T / 8**0.5
        return logits.masked_fill(positions[-len(repeat) :, None] < positions, -torch.inf).softmax(dim=-1)

    for owner in range(6):
        (number, head), end = divmod(owner, 2), sink + len(ids)
        layer = decoder.layers[number]
        projections = layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj
        q, k, v = (project(layer.input_layernorm(inputs[number][0])).unflatten(1, (-1, 8)) for project in projections)
        keys, values, places = head_cells(unfitted, owner)
        short_keys, short_values = (torch.cat([x[:sink, head], y, x[end:, head]]) for x, y in ((k, keys), (v, values)))
        positions = torch.cat([torch.arange(sink), sink + places, sink + len(places) + torch.arange(len(repeat))])
        group = q[end:, 2 * head : 2 * head + 2].unbind(1)
        whole = torch.cat([attention(queries, k[:, head], torch.arange(len(k))) for queries in group])
        short = torch.cat([attention(queries, short_keys, positions) for queries in group])
        design = torch.cat([short[:, sink : sink + len(places)], value_fit.RIDGE**0.5 * torch.eye(len(places))])
        missing = torch.cat([whole @ v[:, head] - short @ short_values, torch.zeros_like(values)])
        change = torch.linalg.lstsq(design, missing).solution
        assert change.abs().max() > 0.01
        assert_close(head_cells(fitted, owner)[1], values + change, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("family", ["lfm2", "gemma4_text", "gpt_oss", "deepseek_v3", "gpt2"])
@torch.no_grad()
def test_in_each_kind_of_decoder_the_fit_finds_nothing_to_mend_where_nothing_was_dropped(family):
    model, text = families.make(family, segment_size=32, lora_rank=2), tiny.text(6)
    ours = model(torch.tensor([model.layout.ids(" the mill")]), memory=model.compress(text, 1, even=True)).logits[0]
    assert_close(ours, families.plain_logits(model, text, " the mill"), atol=2e-3, rtol=2e-3)
    assert model.compress(tiny.text(24), even=True).slots.isfinite().all()
