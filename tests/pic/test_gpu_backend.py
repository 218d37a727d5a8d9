"""The GPU backend beside the general path, on a CPU: Triton interprets the kernels, and Python replays the graphs."""

import copy
import functools
import json
import threading
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pic_compressor import PicCompressorConfig, PicCompressorModel, training
from pic_compressor.backends.cuda import compiling, graphs
from pic_compressor.backends.gpu import gpu_kernels
from pic_compressor.engine.rows import join, rows_after
from pic_compressor.model.decoder.backend import UnsuitedBackend
from pic_compressor.model.decoder.reader import Reader

from . import families, simulated, tiny

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="with a GPU, test_gpu.py runs the kernels")

from pic_compressor.backends.cuda import attention, backend, kernels, page_table  # noqa: E402

COMPILE = compiling._compile
CLOSE = dict(atol=3e-4, rtol=3e-4)
PARTLY_TURNED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
STRETCHED = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
DECODERS = {
    "qwen2": {"head_dim": 24, "num_attention_heads": 3, "num_key_value_heads": 1, "rope_parameters": STRETCHED},
    "qwen3": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {"rope_parameters": PARTLY_TURNED},
}


def make(family, dtype=torch.float32, device="cpu", **settings):
    decoder = tiny.make_decoder(family, **{"num_hidden_layers": 2} | DECODERS.get(family, {}) | settings)
    config = PicCompressorConfig(segment_size=24, lora_rank=2, answer_rank=2)
    model = PicCompressorModel(config, decoder.to(device, dtype), tiny.make_tokenizer())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.1 * torch.randn(parameter.shape))
    return model


@pytest.fixture(scope="module")
def qwen():
    return make("qwen2")


@pytest.fixture
def fast(monkeypatch):
    """Call it to take the GPU's path from then on. It returns the recorded graphs. Falling back is an error."""
    recorded, chosen = [], functools.cache(lambda decoder: gpu_kernels(decoder, None))

    def record(graph, sibling):
        """As on a GPU, a replay has nothing but the first call's function, and the graph's own inputs."""
        recorded.append(graph)
        graph.graph = SimpleNamespace(replay=lambda: setattr(graph, "output", graph.function(*graph.inputs)))

    def take():
        monkeypatch.setattr(compiling, "_suits", lambda _: True)
        monkeypatch.setattr(Reader, "_backend_now", lambda reader: chosen(reader.decoder))
        return recorded

    monkeypatch.setattr(compiling, "has_failed", threading.Event())
    monkeypatch.setattr(compiling, "_compile", lambda function: function)
    monkeypatch.setattr(graphs.Graph, "_record", record)
    monkeypatch.setattr(backend, "in_turn", nullcontext)
    for name, size in {"PAGE_CELLS": 16, "FEWEST_PAGES": 8, "ROOM": 2, "PROMPT_ROWS": 16}.items():
        monkeypatch.setattr(page_table, name, size)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "PIC's GPU kernels")
        yield take


@torch.no_grad()
def read(model, rows, passes):
    """The states of each pass, and the cache."""
    cache = model.reader.open(rows)
    return [model.reader.read(cache, tokens) for tokens in passes], cache


@pytest.mark.parametrize("family, bits", [("qwen2", 4), ("qwen3", None), ("smollm3", 8), ("phi3", None)])
def test_a_prompt_and_a_step_give_the_general_paths_states(family, bits, fast):
    """One row has a token between two memories, and the other has none and then ends."""
    model = make(family)
    first, second = (x.quantize(bits) if bits else x for x in model.compress([tiny.text(30), tiny.text(8, 1)]))
    job = model, [[(0, first), (1, second)], []], [[[9, 10, 11], [12]], [[13], []]]
    (expected, _), recorded = read(*job), fast()
    assert_close(read(*job)[0], expected, **CLOSE)
    assert len(recorded) == 2


def test_in_16_bits_the_kernels_are_as_close_as_rounding_allows(fast):
    model = make("llama", torch.float16)
    job = model, [[(0, model.compress(tiny.text(30)).quantize(8))]], [[[9]]]
    (expected, _), recorded = read(*job), fast()
    assert_close(read(*job)[0], expected, atol=0.02, rtol=0.02)
    assert recorded


def test_graphs_serve_other_memories_and_caches_that_grow_or_are_cropped_or_copied(qwen, fast, monkeypatch):
    memories = qwen.compress([tiny.text(20), tiny.text(24, 1)])

    @torch.no_grad()
    def use():
        states, cache = read(qwen, [[(0, memories[0])]], [[[token]] for token in range(9, 15)])
        twin = copy.deepcopy(cache)
        cache.crop(-2)
        states += [qwen.reader.read(x, [[20]]) for x in (cache, twin)]
        return states + read(qwen, [[(0, memories[1])]], [[[9]]])[0]

    expected, recorded = use(), fast()
    assert_close(use(), expected, **CLOSE)
    assert len(recorded) == 1


@torch.no_grad()
def test_the_servers_rows_and_an_adapters_branches_are_replayed(qwen, fast):
    memory = qwen.compress(tiny.text(20))

    def use():
        (_, first), (_, second) = read(qwen, [[(0, memory)]], [[[9, 10]]]), read(qwen, [[]], [[[11]]])
        served = qwen.reader.read(join([*rows_after(first, 2), *rows_after(second, 1)]), [[12], [13], [14]])
        first.adapter = qwen.answer_adapter.factors()
        return served, qwen.reader.read(first.fork([0]), [[12]])

    expected, recorded = use(), fast()
    assert_close(use(), expected, **CLOSE)
    assert len(recorded) == 4


def test_the_layers_compress_and_train_as_the_modules_do(fast, monkeypatch):
    model = make("qwen3")
    model.answer_adapter.requires_grad_(True)
    batch = training.PicCollator()([training.qa_examples(model, tiny.passages(1), training.Mix())[0]])

    def use():
        loss = model.train()(**batch).loss
        weights = [x for x in model.parameters() if x.requires_grad]
        return loss, [x for x in torch.autograd.grad(loss, weights, allow_unused=True) if x is not None]

    expected, _, ran = use(), fast(), set()
    monkeypatch.setattr(backend, "MOST_REPLAYED_TOKENS", 0)
    monkeypatch.setattr(compiling, "_compile", lambda function: ran.add(function.__name__) or function)
    assert_close(use(), expected, **CLOSE)
    assert ran == {"before_attention", "after_attention", "_losses"}


def test_a_layer_compiles_once_into_two_whole_graphs_whatever_the_tokens(qwen, fast, monkeypatch):
    """An input from the host, such as a number that the compiler left variable, could not be recorded."""
    inputs = []

    def keep(graph, examples):
        inputs.append(examples)
        return graph

    fast()
    monkeypatch.setattr(backend, "MOST_REPLAYED_TOKENS", 0)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, fullgraph=True, backend=keep))
    monkeypatch.setattr(compiling, "_compile", functools.cache(COMPILE.__wrapped__))
    read(qwen, [[]], [[list(range(9, 14))], [list(range(9, 16))]])
    assert len(inputs) == 2
    assert all(x.dim() for examples in inputs for x in examples if isinstance(x, torch.Tensor))


@pytest.mark.parametrize("fault", ["compiler", "graph", "kernel"])
def test_a_fast_path_that_fails_or_is_wrong_gives_way_with_one_warning(qwen, fault, fast, monkeypatch):
    def fail(*_):
        raise RuntimeError("no such device")

    job = qwen, [[]], [[[9]], [[10]]]
    (expected, _), _ = read(*job), fast()
    faults = {
        "compiler": (compiling, "_compile", fail),
        "graph": (graphs.Graph, "_record", fail),
        "kernel": (attention.PagedAttention, "store", lambda *_: None),
    }
    monkeypatch.setattr(*faults[fault])
    with pytest.warns(UserWarning, match="general path") as caught:
        assert_close(read(*job)[0], expected, **CLOSE)
    assert len(caught) == 1


def test_disable_compile_and_sliding_layers_take_the_general_path(fast):
    model, recorded = make("llama"), fast()
    model.generate(torch.tensor([[9, 10]]), max_new_tokens=2, disable_compile=True)
    model.ask("Who?", "a mill", 2, disable_compile=True)
    assert not recorded
    with pytest.raises(UnsuitedBackend):
        gpu_kernels(families.make("gemma3_text").reader.decoder, None)


def test_a_step_takes_a_few_launches_and_no_wait_whatever_the_layers_and_rows(fast, monkeypatch):
    class Launches(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.count += isinstance(result, simulated.Remote) and not function.is_view
            return result

    def record(graph, sibling):
        graph.graph, graph.output = SimpleNamespace(replay=lambda: None), graph.inputs[0]

    monkeypatch.setattr(graphs.Graph, "_record", record)
    monkeypatch.setattr(backend, "run_trial", lambda *_: None)
    counts = []
    with simulated.devices() as rules, torch.no_grad():
        models = [make("llama", device="cpu:1", num_hidden_layers=layers) for layers in (1, 3)]
        memories = [model.compress("a mill by the river") for model in models]
        fast()
        for model, memory, rows in zip(models, memories, (1, 4), strict=True):
            _, cache = read(model, [[(0, memory)]] * rows, [[[9]] * rows])
            rules.waits.clear()
            with Launches() as launches:
                model.reader.read(cache, [[10]] * rows)
            counts.append(launches.count)
            assert not rules.waits
    assert counts[0] == counts[1] <= 20


def test_the_kernels_compile_for_ampere_and_hopper(python, tmp_path):
    """The interpreter passes over types and limits that the compiler does not."""
    layer = SimpleNamespace(kv_heads=4, group=7, head_size=128)
    variants = [attention.reading_options(layer, torch.bfloat16, 16, 4)]
    script = Path(__file__).with_name("compile_kernels.py").read_text()
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = python(script, kernels.__file__, "bf16", json.dumps(variants), env=environment)
    shared_bytes = list(map(int, printed.split()))
    assert len(shared_bytes) == 6 and max(shared_bytes) <= 99 * 1024  # what the smallest Ampere gives a program
