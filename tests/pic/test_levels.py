"""Quantised memories, and the cells that are kept for the next question."""

import pytest
import torch
from torch.testing import assert_close

from pic_compressor.model.excerpts import excerpt
from pic_compressor.model.focus import Finder
from pic_compressor.model.memory.quantization import Levels, from_codes, to_codes

from . import tiny


def test_four_bit_codes_are_the_sixteen_levels_in_order():
    levels = torch.arange(16.0) - 7.5
    codes, peaks = to_codes(2 * levels, 4)
    assert codes.shape == (8,) and peaks.tolist() == [15]
    assert from_codes(codes, torch.tensor(1.0), 4).tolist() == levels.tolist()


@pytest.mark.parametrize("bits, error", [(8, 0.01), (4, 0.15)])
def test_a_quantised_memory_is_close_small_and_saved_whole(model, bits, error, tmp_path):
    memory = model.compress(tiny.text(300))
    coded = memory.quantize(bits)
    assert 0 < (coded.dequantize().slots - memory.slots).norm() / memory.slots.norm() < error
    assert coded.slots.nbytes == memory.slots.nbytes * bits // 32
    coded.save(tmp_path / "a.memory")
    loaded = model.load_memory(tmp_path / "a.memory").to(torch.bfloat16)
    assert loaded.levels.bits == bits and loaded.dequantize().slots.equal(coded.dequantize().slots)


@pytest.mark.parametrize("bits", [8, 4])
def test_whatever_takes_a_memory_takes_a_quantised_one(model, bits):
    coded = model.compress(tiny.text(200)).quantize(bits)
    floats, ids = coded.dequantize(), torch.tensor([[5, 6, 7]])
    uses = (
        lambda own: model(ids, memory=own).logits,
        lambda own: (own + floats).slots,
        lambda own: model.compress(own, slots=5).slots,
        lambda own: excerpt(own, [slice(2, 9)]).slots,
        lambda own: Finder(model.reader, [[1, 3]], [own]).keys,
    )
    for use in uses:
        assert_close(use(coded), use(floats), atol=1e-4, rtol=1e-4)


def test_other_widths_are_refused(model):
    with pytest.raises(ValueError, match="8 or 4 bits, not 3"):
        model.compress("a mill").quantize(3)


@pytest.mark.parametrize("slots", [1, 40])
def test_a_few_large_numbers_of_embeddings_do_not_take_the_others_levels(slots):
    states = torch.randn(slots, 64, generator=torch.manual_seed(0))
    states[:, 3] = 60 + 20 * states[:, 3]
    codes, levels = Levels.encode(states, None, 4)
    assert (levels.decode(codes, None) - states)[:, 4:].abs().max() < 0.4
