"""The CUDA path on a CPU: a naive kernel stands in for flash attention, and a traced function for a CUDA graph."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from pic_compressor.backends import cuda_steps as steps
from pic_compressor.model.attention import flash, pages, placement
from pic_compressor.model.attention import reference as attention
from pic_compressor.model.decoder.backend import choose_backend
from pic_compressor.model.decoder.loaded import Loaded

from . import tiny
from .families import make

CLOSE = dict(atol=2e-4, rtol=2e-4)
REPLY = dict(max_new_tokens=10, min_new_tokens=10, output_logits=True, return_dict_in_generate=True)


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
    """Call it to take the CUDA path from then on. It returns the kernel's calls, and the recorded steps."""
    calls, graphs, library = [], [], torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", lambda *a, **own: calls.append(1) or naive_flash(*a, **own), "CPU")

    def record(function, device):
        """As in a CUDA graph, Python runs only now, and the tensors that it touched are used from then on."""
        graphs.append(make_fx(lambda: function())())
        return graphs[-1]

    chosen = functools.cache(lambda decoder: choose_backend(decoder, None))

    def take():
        monkeypatch.setattr(placement, "has_kernel", lambda *_: True)
        monkeypatch.setattr(steps, "can_record", lambda _: True)
        monkeypatch.setattr(steps, "Graph", record)
        monkeypatch.setattr(Loaded, "backend", property(lambda loaded: chosen(loaded.decoder)))
        return calls, graphs

    yield take
    library._destroy()


@pytest.fixture(scope="module")
def kv(base):
    return tiny.make_model(base)


def chats(model, bits=None):
    """Rows of several lengths: two share a memory, one has two and a text between, and one has none."""
    first, second = (own.quantize(bits) if bits else own for own in model.compress([tiny.text(70), tiny.text(30, 1)]))
    contents = [first, "Who?"], [first, "Where was the mill?"], [second, "and", first, "When?"], "a river"
    return model.prepare_inputs([[{"role": "user", "content": content}] for content in contents])


@pytest.mark.parametrize("bits, most_sequences", [(None, 65535), (None, 3), (4, 65535)])
@torch.no_grad()
def test_flash_attention_over_pages_equals_the_masked_products(kv, cuda_path, bits, most_sequences, monkeypatch):
    def logits():
        memories = [own.quantize(bits) if bits else own for own in kv.compress([tiny.text(70), tiny.text(30, 1)])]
        cache = kv(torch.full((4, 1), 9), memory=[*memories, memories[0], None]).cache
        mask = torch.arange(5) >= torch.tensor([[0], [3], [1], [0]])
        return kv(torch.arange(9, 29).view(4, 5), mask, cache=cache).logits[mask]

    expected, (calls, _) = logits(), cuda_path()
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
    model, (calls, _), ids = tiny.make_model(base), cuda_path(), torch.tensor([[9, 10]])
    model(ids, memory=model.compress(tiny.text(30)))
    (gated,) = model.train().compressor.write([model.layout.tokenize(tiny.text(30))], [8])
    with torch.no_grad():
        model(ids, memory=gated)
        model.eval()(**chats(model))
    assert not calls


@pytest.mark.parametrize("family, bits", [("qwen3", None), ("qwen3", 8), ("smollm3", None), ("phi3", None)])
def test_replayed_steps_give_the_plain_steps_logits(family, bits, cuda_path):
    model = make(family, segment_size=24)
    expected = model.generate(**chats(model, bits), **REPLY)
    calls, graphs = cuda_path()
    found = model.generate(**chats(model, bits), **REPLY)
    assert_close(found.logits, expected.logits, **CLOSE)
    assert len(graphs) == 1 and calls


def test_a_long_reply_is_recorded_again_and_its_cache_goes_on(kv, cuda_path, monkeypatch):
    def use():
        first = kv.generate(torch.tensor([[9, 10]]), **REPLY | dict(max_new_tokens=30, min_new_tokens=30))
        twin = copy.deepcopy(first.cache)
        first.cache.crop(-3)
        return [first.logits] + [kv.generate(first.sequences, cache=own, **REPLY).logits for own in (first.cache, twin)]

    expected, (_, graphs) = use(), cuda_path()
    monkeypatch.setattr(steps, "MOST_ROOM", 8)
    assert_close(use(), expected, **CLOSE)
    assert len(graphs) > 3


def test_rows_that_end_early_and_branches_leave_the_other_answers_alone(model, cuda_path):
    def answers(**options):
        contexts = [model.layout.context(own) for own in model.compress([tiny.text(40), tiny.text(20, 1)])]
        trees = [model.question_tree(own) for own in (["Who?", "Where was the mill?"], ["When?"])]
        return model.continue_trees(contexts, trees, 10, **options)

    stop = answers()[0][2]
    expected, (_, graphs) = answers(eos_token_id=stop), cuda_path()
    assert min(map(len, expected)) <= 2 and max(map(len, expected)) > steps.PLAIN_STEPS + 2
    assert answers(eos_token_id=stop) == expected and len(graphs) == 1


def test_beams_sliding_layers_and_disable_compile_record_nothing(kv, cuda_path):
    (_, graphs), ids = cuda_path(), torch.tensor([[9, 10]])
    for model, options in ((kv, {"num_beams": 2}), (kv, {"disable_compile": True}), (make("gemma3_text"), {})):
        model.generate(ids, memory=model.compress("a mill"), **REPLY, **options)
    assert not graphs
