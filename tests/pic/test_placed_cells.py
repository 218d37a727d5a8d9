"""A memory is placed once, whatever is read between its uses or beside it."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from pic_compressor.model.attention import placed_cells

from . import tiny


@pytest.fixture(scope="module")
def kv(base):
    return tiny.make_model(base, context_slots=12)


@pytest.fixture
def placings(monkeypatch):
    """The number of slots in each call of `place`."""
    slots, place = [], placed_cells.place

    def counted(contexts, architecture):
        slots.append(sum(len(memory) for context in contexts for _, memory in context))
        return place(contexts, architecture)

    monkeypatch.setattr(placed_cells, "place", counted)
    return slots


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_memory_is_placed_once_until_it_is_edited_or_gone(kv, placings, mode):
    def cells(memory):
        return kv.reader.open([[(3, memory)]]).shared[0]

    with mode():
        first, second = kv.compress([tiny.text(40), tiny.text(20, 1)])
        before, _ = cells(first), cells(second)
        kv.compress(tiny.text(40, 2))  # which places what precedes each segment
        placings.clear()
        assert cells(first) is before and cells(second) and not placings
        first.slots.mul_(2)
        assert_close(cells(first).layers[0].values, 2 * before.layers[0].values)
    held = weakref.ref(cells(first))
    assert not held().layers[0].keys.is_inference()
    del first
    gc.collect()
    assert held() is None


@torch.no_grad()
def test_a_long_memory_keeps_its_pages_beside_others_and_is_read_alike(kv, placings, monkeypatch):
    long, short = kv.compress([tiny.text(70), tiny.text(12, 1)])

    def logits(*contents):
        return kv(**kv.prepare_inputs([[{"role": "user", "content": content}] for content in contents])).logits

    contents = [long, "Who?"], [long, "and", short, "When?"], [short, "Where?"], "a river"
    expected = logits(*contents)
    monkeypatch.setattr(placed_cells, "LONG_SLOTS", len(long))
    logits(contents[0])
    placings.clear()
    assert_close(logits(*contents), expected, atol=1e-4, rtol=1e-4)
    assert placings == [2 * len(short)]


def test_pages_that_the_latest_call_did_not_read_are_kept_within_a_limit(kv, placings, monkeypatch):
    memories = [kv.compress("a mill by the river") for _ in range(3)]
    monkeypatch.setattr(placed_cells, "KEPT_BYTES", kv.reader.open([[(0, memories[0])]]).nbytes)
    for number in (1, 2, 1, 0):
        kv.reader.open([[(0, memories[number])]])
    assert len(placings) == 4
