"""Ragged attention beside its dense twin, and the matrix products beside the plain one."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from pic_compressor.model.attention import reference as attention
from pic_compressor.model.attention.pages import HIDDEN, Pages
from pic_compressor.model.attention.reference import PageQueries, attend
from pic_compressor.model.decoder import products

from . import tiny

HEADS, GROUP, SIZE = 2, 3, 8
LAYER = SimpleNamespace(scale=0.3, cap=None, sinks=None, group=GROUP)


def dense(query, scale, readings):
    """Each query alone, over every cell of every page that it reads."""
    outputs = []
    for number, asking in enumerate(query.reshape(-1, GROUP, SIZE)):
        logits, values = [], []
        for reading in readings:
            for *page, place in (reading.readers == number).nonzero().tolist():
                bias = reading.bias.expand(*reading.readers.shape[:-1], reading.readers.shape[-1] * GROUP, -1)[*page]
                logits.append(scale * asking @ reading.pages.keys[*page].T + bias[place * GROUP : (place + 1) * GROUP])
                values.append(reading.pages.values[*page])
        outputs.append(torch.cat(logits, dim=1).softmax(dim=1) @ torch.cat(values))
    return torch.stack(outputs).view(len(query), -1)


@pytest.mark.parametrize("pages", [0, 1, 7])
@pytest.mark.parametrize("seed", range(3))
def test_attention_equals_its_dense_twin_in_outputs_and_gradients(pages, seed, monkeypatch):
    monkeypatch.setattr(attention, "STEP_TOKENS", 2)
    torch.manual_seed(seed)
    query, keys, values, cell_keys, cell_values, gates = leaves = [
        (3 * torch.randn(shape)).requires_grad_()
        for shape in [(7, HEADS * GROUP, SIZE), *[(2, HEADS, 6, SIZE)] * 2, *[(pages, 4, SIZE)] * 2, (pages, 1, 4)]
    ]
    tokens = torch.tensor([[0, 1, 2, 3, 4], [5, 6, 7, 7, 7]])  # rows of five and two, after one column of the past
    readers = (tokens[:, None] * HEADS + torch.arange(HEADS)[:, None]).clamp(max=7 * HEADS)
    causal = torch.full((5, 6), HIDDEN).triu(2).repeat_interleave(GROUP, dim=0).expand(2, 1, -1, -1)
    own = PageQueries(Pages(keys, values, None, None, None), readers, causal)
    owners, bias = torch.randint(2 * HEADS, (pages,)), gates.where(torch.rand(pages, 1, 4) < 0.7, HIDDEN)
    shared = [PageQueries(Pages(cell_keys, cell_values, owners, None, bias), readers.flatten(0, 1)[owners], bias)][
        :pages
    ]

    fast, slow, probe = (
        attend(query, LAYER, own, shared).flatten(1),
        dense(query, 0.3, [own, *shared]),
        torch.randn(7, 48),
    )
    assert_close(fast, slow, atol=1e-4, rtol=1e-4)
    gradients = (
        torch.autograd.grad((x * probe).sum(), leaves[: 6 if pages else 3], retain_graph=True) for x in (fast, slow)
    )
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_step_takes_as_many_operations_whatever_the_heads_and_rows(tmp_path):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **(kwargs or {}))

    def step(heads, rows):
        base = tiny.save_base(tmp_path / f"{heads}-{rows}", num_attention_heads=8, num_key_value_heads=heads)
        model, ids = tiny.make_model(base), torch.full((rows, 1), 9)
        cache = model(ids, memory=model.compress([tiny.text(200, row) for row in range(rows)])).cache
        with Count() as count:
            model(ids, cache=cache)
        with FlopCounterMode(display=False) as work:
            model(ids, cache=cache)
        return count.calls, work.get_total_flops()

    with torch.no_grad():
        (few, _), (many, _), (_, shared_heads), (_, own_heads) = step(2, 2), step(8, 5), step(1, 1), step(8, 1)
    assert few == many
    assert own_heads < 1.5 * shared_heads  # each of the 8 query heads scores its own cells, and no others


@pytest.mark.parametrize("convolves", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 9, 70, 300])
def test_every_kernel_gives_the_plain_product_and_gradient(tokens, convolves, monkeypatch):
    monkeypatch.setattr(products, "CONVOLVES", convolves)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    inputs, weight, bias = torch.randn(tokens, 5), torch.randn(8, 5), torch.randn(8)
    assert_close(products.project(inputs, weight, bias), inputs @ weight.T + bias)
    probe = torch.randn(tokens, 8)
    (gradient,) = torch.autograd.grad(products.project(inputs.requires_grad_(), weight, bias), inputs, probe)
    assert_close(gradient, probe @ weight)
