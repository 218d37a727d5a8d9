"""`pytest -m gpu`: the CUDA path on random weights, most of it at Qwen2.5-7B's size. It needs 24 GB."""

import warnings

import pytest
import torch
from accelerate import dispatch_model
from torch.testing import assert_close

from benchmarks.pic import gpu
from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.model.attention import flash, pages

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


def test_the_benchmark_runs_on_a_cpu_at_a_tiny_size():
    model = gpu.random_model(SMALL, torch.device("cpu"), torch.float32)
    result = gpu.measure(model, 80, free_bytes=2 * 80 * (2 * 2 * 4 * 8 * 4))  # two plain rows
    assert (result["pic"]["rows"], result["plain"]["rows"], result["pic_over_plain"]["rows"]) == (8, 2, 4)
    assert all(0 < own < float("inf") for own in result["pic_over_plain"].values())


def test_the_search_for_the_largest_batch_steps_down_past_those_that_do_not_fit(monkeypatch):
    def decode(rows):
        if rows > 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return 5.0 * rows

    monkeypatch.setattr(gpu, "release", lambda: None)
    assert gpu.largest_batch(decode, 40) == (20, 100)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count, width, cells", [(120, 7, 256), (9, 700, 64), (flash.MOST_SEQUENCES + 9, 1, 16)])
def test_the_flash_kernel_reads_pages_as_masked_products_do(dtype, count, width, cells):
    queries, keys, values = (torch.randn(count, own, 128, dtype=dtype, device=CUDA) for own in (width, cells, cells))
    lengths = torch.randint(1, cells + 1, (count,), dtype=torch.int32, device=CUDA)
    assert flash.has_kernel(keys.device, dtype, 128)
    read, totals = flash.read_pages(queries, keys, values, lengths, 0.1)
    is_padding = torch.arange(cells, device=CUDA) >= lengths[:, None, None]
    logits = (0.1 * queries.float() @ keys.float().mT).masked_fill(is_padding, -torch.inf)
    assert_close(read.float(), logits.softmax(dim=-1) @ values.float(), atol=0.03, rtol=0.03)
    assert_close(totals, logits.logsumexp(dim=-1, keepdim=True), atol=0.01, rtol=0)


@on_gpu
@pytest.mark.parametrize("bits", [None, 8])
def test_a_graph_over_flash_attention_gives_the_logits_of_a_plain_pass(large, bits, monkeypatch):
    """Random layers amplify rounding, so the measure is how far another memory moves the logits."""
    memories = [large.compress(gpu.random_text(tokens, tokens)) for tokens in (gpu.TOKENS, 900)]
    memories, ids = [own.quantize(bits) if bits else own for own in memories], torch.ones(2, 4, device=CUDA).long()
    reply = large.generate(ids, memory=memories, **REPLY)
    assert reply.cache.step.graph is not None and reply.cache.shared[0].layers[0].lengths is not None
    monkeypatch.setattr(pages, "has_kernel", lambda *_: False)
    with torch.no_grad():
        other, plain = (large(reply.sequences[:, :-1], memory=own).logits[:, 3:] for own in (memories[::-1], memories))
    for step, logits in enumerate(reply.logits):
        assert error(logits, plain[:, step]) < 0.25 * error(other[:, step], plain[:, step])


@on_gpu
def test_in_float32_a_graph_writes_what_the_cpu_does():
    model, text = gpu.random_model(SMALL, torch.device("cpu"), torch.float32), gpu.random_text(600)
    ids, identity = torch.ones(2, 4).long(), model.fingerprint
    expected = model.generate(ids, memory=model.compress(text, ratio=1), **REPLY)
    found = model.to(CUDA).generate(ids.to(CUDA), memory=model.compress(text, ratio=1), **REPLY)
    assert found.cache.step.graph is not None and model.fingerprint == identity
    assert_close(torch.stack(found.logits).cpu(), torch.stack(expected.logits), atol=1e-3, rtol=1e-3)


@on_gpu
def test_compression_makes_the_host_wait_twice_for_each_segment(large):
    segments, text = 8, gpu.random_text(8 * large.config.segment_size)
    large.compress(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            large.compress(text)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("called a synchronizing" in str(own.message) for own in caught) <= 2 * segments + 1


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
