"""`pytest -m gpu`: the CUDA path on random weights, most of it at Qwen2.5-7B's size. It needs 24 GB."""

import warnings

import pytest
import torch
from accelerate import dispatch_model
from torch.testing import assert_close

from benchmarks.pic import gpu
from pic_compressor import PicCompressorConfig, PicCompressorModel, training
from pic_compressor.backends.cuda.compiling import has_failed
from pic_compressor.model.attention import flash

from . import tiny

CUDA = torch.device("cuda")
SMALL = gpu.QWEN_7B | {"vocab_size": 320, "hidden_size": 224, "intermediate_size": 64, "num_hidden_layers": 2}
REPLY = dict(max_new_tokens=12, output_logits=True, return_dict_in_generate=True)


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")(test))


@pytest.fixture(scope="module")
def large():
    return gpu.random_model(gpu.QWEN_7B, CUDA, torch.bfloat16)


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def test_the_benchmark_runs_on_a_cpu_at_a_tiny_size(monkeypatch):
    monkeypatch.setattr(gpu, "TIMED_STEPS", 2)
    model = gpu.random_model(SMALL, torch.device("cpu"), torch.float32)
    figures = gpu.measure(model, 80, (2,))
    assert [len(column) for column in figures.values()] == [3, 3, 4, 3]
    assert all(0 < figure < float("inf") for column in figures.values() for figure in column.values())
    assert len(gpu.report(figures).splitlines()) == 2 + 4


def test_the_benchmark_leaves_out_the_batches_that_do_not_fit():
    def decode(rows):
        if rows > 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return 5.0 * rows

    assert list(gpu.rates(decode, (1, 16, 96)).values()) == [5, 80]


@on_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count, width, cells", [(120, 7, 256), (9, 700, 64), (flash.MOST_SEQUENCES + 9, 1, 16)])
def test_the_flash_kernel_reads_pages_as_masked_products_do(dtype, count, width, cells):
    queries, keys, values = (torch.randn(count, n, 128, dtype=dtype, device=CUDA) for n in (width, cells, cells))
    lengths = torch.randint(1, cells + 1, (count,), dtype=torch.int32, device=CUDA)
    assert flash.has_kernel(keys.device, dtype, 128)
    read, totals = flash.read_pages(queries, keys, values, lengths, 0.1)
    is_padding = torch.arange(cells, device=CUDA) >= lengths[:, None, None]
    logits = (0.1 * queries.float() @ keys.float().mT).masked_fill(is_padding, -torch.inf)
    assert_close(read.float(), logits.softmax(dim=-1) @ values.float(), atol=0.03, rtol=0.03)
    assert_close(totals, logits.logsumexp(dim=-1, keepdim=True), atol=0.01, rtol=0)


@on_gpu
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_replayed_steps_give_the_logits_of_the_general_path(large, bits, monkeypatch):
    """Random layers amplify rounding, so the measure is how far another memory moves the logits."""
    memories = [large.compress(gpu.random_text(tokens, tokens)) for tokens in (gpu.TOKENS, 900)]
    memories, ids = [x.quantize(bits) if bits else x for x in memories], torch.ones(2, 4, device=CUDA).long()
    reply = large.generate(ids, memory=memories, **REPLY)
    assert large.reader.backend.graphs.graphs and not has_failed.is_set()
    monkeypatch.setenv("PIC_KERNELS", "0")
    with torch.no_grad():
        other, plain = (large(reply.sequences[:, :-1], memory=x).logits[:, 3:] for x in (memories[::-1], memories))
    for step, logits in enumerate(reply.logits):
        assert error(logits, plain[:, step]) < 0.25 * error(other[:, step], plain[:, step])


@on_gpu
def test_in_float32_a_graph_writes_what_the_cpu_does():
    model, text = gpu.random_model(SMALL, torch.device("cpu"), torch.float32), gpu.random_text(600)
    ids, identity = torch.ones(2, 4).long(), model.fingerprint
    expected = model.generate(ids, memory=model.compress(text, ratio=1), **REPLY)
    found = model.to(CUDA).generate(ids.to(CUDA), memory=model.compress(text, ratio=1), **REPLY)
    assert model.reader.backend.graphs.graphs and not has_failed.is_set() and model.fingerprint == identity
    assert_close(torch.stack(found.logits).cpu(), torch.stack(expected.logits), atol=1e-3, rtol=1e-3)


@on_gpu
def test_compression_makes_the_host_wait_once_for_each_batch_of_segments(large):
    text = gpu.random_text(16_000)
    large.compress(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            large.compress(text)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("called a synchronizing" in str(x.message) for x in caught) <= 5
    assert not has_failed.is_set()


@on_gpu
def test_compiled_training_gives_the_general_paths_gradients(base, monkeypatch):
    model = tiny.make_model(base).to(CUDA).train()
    batch = training.PicCollator()(training.qa_examples(model, tiny.passages(4), training.Mix())[:4])

    def gradients():
        weights = [x for x in model.compressor.parameters() if x.requires_grad]
        return torch.autograd.grad(model(**batch).loss, weights)

    found = gradients()
    assert model.reader.backend and not has_failed.is_set()
    monkeypatch.setenv("PIC_KERNELS", "0")
    assert_close(found, gradients(), atol=1e-3, rtol=1e-2)


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_decoder_on_two_gpus_gives_the_logits_of_one():
    def logits(device_map):
        decoder = dispatch_model(tiny.make_decoder(), device_map)
        model = PicCompressorModel(PicCompressorConfig(), decoder, tiny.make_tokenizer())
        return model(model.reader.tensor([9, 10])[None], memory=model.compress(tiny.text(40), ratio=1)).logits

    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    second = dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], 1)
    assert_close(logits(first | second), logits({"": 0}), atol=1e-4, rtol=1e-4)
