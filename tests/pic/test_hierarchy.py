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


def test_the_best_cells_of_the_whole_survive_unchanged(base):
    def cells(memory):
        owners, places, scores = (x.flatten().tolist() for x in memory.routes.tensors)
        shares = [round((place + 0.5) / len(memory), 3) for place in places]
        return list(zip(scores, owners, shares, memory.slots.movedim(1, 3).flatten(0, 2).tolist(), strict=True))

    model = tiny.make_model(base)
    memory = model.compress(TEXT, slots=41)
    before, after = cells(memory), cells(model.compress(memory, slots=9))
    assert all(cell in before for cell in after)
    assert min(after)[0] >= max(cell for cell in before if cell not in after)[0]


def test_pooled_slots_are_salience_weighted_means(base):
    model = tiny.make_model(base, form="corrected")
    memory = model.compress(TEXT, slots=6)
    expected = (memory.slots[..., 3:, :] * memory.salience[3:].softmax(0)[:, None]).sum(-2)
    torch.testing.assert_close(model.compress(memory, slots=2).slots[..., 1, :], expected)
