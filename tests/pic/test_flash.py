"""The general path's flash attention on a CPU, where a naive kernel stands in for it."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from pic_compressor.model.attention import flash, pages, placement
from pic_compressor.model.attention import reference as attention

from . import tiny

CLOSE = dict(atol=2e-4, rtol=2e-4)


def naive_flash(query, key, value, starts, key_starts, most, most_keys, dropout, is_causal, debugs, **options):
    """Takes only what `mha_varlen_fwd` takes, and answers as it does, with the log-sum-exp as (heads, queries)."""
    lengths = options["seqused_k"]
    assert query.dtype == key.dtype == value.dtype and query.shape[1:] == key.shape[1:] and key.shape == value.shape
    assert query.shape[2] % 8 == 0 and all(x.stride(-1) == 1 for x in (query, key, value))
    assert all(x.dtype is torch.int32 and x.is_contiguous() for x in (starts, key_starts, lengths))
    assert 0 < len(lengths) == len(starts) - 1 == len(key_starts) - 1 <= flash.MOST_SEQUENCES
    assert starts[-1] == len(query) and starts.diff().max() <= most and key_starts[-1] <= len(key)
    assert lengths.min() > 0 and lengths.max() <= most_keys and (lengths <= key_starts.diff()).all()
    assert not is_causal and options["window_size_left"] == options["window_size_right"] == -1
    read, totals = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for first, last, at, length in zip(*(x.tolist() for x in (starts, starts[1:], key_starts, lengths)), strict=False):
        logits = options["scale"] * torch.einsum("qhd,khd->hqk", query[first:last], key[at : at + length])
        read[first:last] = torch.einsum("hqk,khd->qhd", logits.softmax(dim=-1), value[at : at + length])
        totals[:, first:last] = logits.logsumexp(dim=-1)
    return read, totals, *torch.empty(3, 0)


@pytest.fixture
def cuda_path(monkeypatch):
    """Call it to take the CUDA path from then on. It returns the kernel's calls."""
    calls, library = [], torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", lambda *a, **options: calls.append(1) or naive_flash(*a, **options), "CPU")

    def take():
        monkeypatch.setattr(placement, "has_kernel", lambda *_: True)
        return calls

    yield take
    library._destroy()


@pytest.fixture(scope="module")
def kv(base):
    return tiny.make_model(base)


def chats(model):
    """Rows of several lengths: two share a memory, one has two and a text between, and one has none."""
    first, second = model.compress([tiny.text(70), tiny.text(30, 1)])
    contents = [first, "Who?"], [first, "Where was the mill?"], [second, "and", first, "When?"], "a river"
    return model.prepare_inputs([[{"role": "user", "content": content}] for content in contents])


@pytest.mark.parametrize("bits, most_sequences", [(None, 65535), (None, 3), (4, 65535)])
@torch.no_grad()
def test_flash_attention_over_pages_equals_the_masked_products(kv, cuda_path, bits, most_sequences, monkeypatch):
    def logits():
        memories = [x.quantize(bits) if bits else x for x in kv.compress([tiny.text(70), tiny.text(30, 1)])]
        cache = kv(torch.full((4, 1), 9), memory=[*memories, memories[0], None]).cache
        mask = torch.arange(5) >= torch.tensor([[0], [3], [1], [0]])
        return kv(torch.arange(9, 29).view(4, 5), mask, cache=cache).logits[mask]

    expected, calls = logits(), cuda_path()
    monkeypatch.setattr(flash, "MOST_SEQUENCES", most_sequences)
    assert_close(logits(), expected, **CLOSE)
    assert len(calls) == 3 if most_sequences > 3 else len(calls) > 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pytorchs_shape_functions_for_cuda_accept_a_steps_attention(dtype):
    def reading(shape, cells, lengths=None):
        keys, bias = torch.empty(*shape, cells, 128, dtype=dtype), torch.empty(*shape, 1, cells)
        return attention.PageQueries(
            pages.Pages(keys, keys, None, None, bias), torch.empty(*shape, 1).long(), bias, lengths
        )

    layer = SimpleNamespace(scale=0.1, cap=None, sinks=None)
    with torch.no_grad(), FakeTensorMode(), torch.device("cuda"):
        shared = reading([120], 256, torch.empty(120, dtype=torch.int32))
        read = attention._joined(torch.empty(9, 7, 128, dtype=dtype), layer, [reading([2, 4], 48), shared])
    assert (read.shape, read.dtype, read.device.type) == ((9, 7, 128), torch.float32, "cuda")


def test_gradients_gates_and_tokens_before_a_memory_stay_off_the_flash_kernel(base, cuda_path):
    model, calls, ids = tiny.make_model(base), cuda_path(), torch.tensor([[9, 10]])
    model(ids, memory=model.compress(tiny.text(30)))
    (gated,) = model.train().compressor.write([model.layout.tokenize(tiny.text(30))], [8])
    with torch.no_grad():
        model(ids, memory=gated)
        model.eval()(**chats(model))
    assert not calls
