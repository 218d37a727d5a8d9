import math

import pytest
import torch

from . import tiny

TEXT = tiny.text(120)


@pytest.fixture(scope="module", params=[{}, {"form": "corrected"}, {"carrier": "embeddings"}], ids=str)
def model(request, base):
    return tiny.make_model(base, **request.param)


@pytest.mark.parametrize("slots", [1, 2, 7, 31])
def test_a_memory_compresses_again_and_still_spans_its_text(model, slots):
    memory = model.compress(TEXT, ratio=2)
    before, smaller = memory.slots.clone(), model.compress(memory, slots=slots)
    assert len(smaller) == smaller.slots.shape[-2] == len(smaller.salience) == slots
    assert "".join(TEXT[start:end] for start, end in smaller.spans) == TEXT
    assert smaller.num_tokens == memory.num_tokens and torch.equal(before, memory.slots)
    assert model.ask("Who?", smaller, 6) != model.ask("Who?", None, 6)


def test_a_ratio_counts_the_texts_tokens_and_no_memory_grows(model):
    memory = model.compress(TEXT)
    assert len(model.compress(memory, ratio=16)) == math.ceil(memory.num_tokens / 16)
    assert model.compress([memory, "a mill"], ratio=2)[0] is memory


@pytest.mark.parametrize("slots", [1, 5])
def test_text_far_past_the_window_fits_any_number_of_slots(model, slots):
    memory = model.compress(tiny.text(3000), slots=slots)
    assert len(memory) == slots and memory.num_tokens > 5 * model.window and memory.slots.isfinite().all()


def cells(memory):
    """Each cell's (score, owner, place as a share of the memory), and the cells themselves."""
    owners, places, scores = (x.flatten().tolist() for x in memory.routes.tensors)
    shares = [round((place + 0.5) / len(memory), 4) for place in places]
    return dict(zip(zip(scores, owners, shares, strict=True), memory.slots.movedim(1, 3).flatten(0, 2), strict=True))


def test_the_best_cells_of_the_whole_survive_and_are_corrected_for_the_new_ratio(base):
    model = tiny.make_model(base)
    memory, selector = model.compress(TEXT, slots=80), model.compressor.selector
    before, after = cells(memory), cells(model.compress(memory, slots=20))
    assert min(after)[0] >= max(before.keys() - after.keys())[0]
    for route, cell in after.items():
        key, value = old = before[route]
        size, owner = torch.stack([torch.ones_like(key), value.square().mean().sqrt().expand_as(key)]), route[1]
        torch.testing.assert_close(cell, old + selector.scale[owner] * old + size * selector.shift[owner])


def test_another_decoders_memory_shrinks_without_corrections(bases):
    memory = tiny.make_model(bases["llama"]).compress(TEXT, slots=80)
    before, smaller = cells(memory), tiny.make_model(bases["qwen2"]).compress(memory, slots=20)
    assert all(torch.equal(cell, before[route]) for route, cell in cells(smaller).items())
    assert smaller.fingerprint == memory.fingerprint


def test_corrections_stop_growing_in_a_memory_that_grows_and_shrinks_by_turns(base):
    model = tiny.make_model(base)
    with torch.no_grad():
        model.compressor.selector.shift.zero_()
        model.compressor.selector.scale.fill_(0.5)
    first, more = model.compress([TEXT, tiny.text(60, 1)])
    more.routes.scores.sub_(100)  # so that the first cells outlive all others
    memory, sizes = first, []
    for _ in range(40):
        memory = model.compress(memory + more, slots=len(first))
        sizes.append(float(memory.slots.norm() / first.slots.norm()))
    assert 1.5 < sizes[20] == sizes[-1] < math.exp(0.5 * math.log(64 / 3, 4))


def test_pooled_slots_are_salience_weighted_means(base):
    model = tiny.make_model(base, form="corrected")
    memory = model.compress(TEXT, slots=6)
    expected = (memory.slots[..., 3:, :] * memory.salience[3:].softmax(0)[:, None]).sum(-2)
    torch.testing.assert_close(model.compress(memory, slots=2).slots[..., 1, :], expected)
