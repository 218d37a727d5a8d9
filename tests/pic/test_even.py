import pytest
import torch

from pic_compressor import Memory

from . import tiny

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
