import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from pic_compressor.engine.contents import ContentCache, Piece, split
from pic_compressor.engine.jobs import Job
from pic_compressor.engine.prompts import Prompter
from pic_compressor.engine.replies import Reply, Sampling
from pic_compressor.engine.scheduler import Engine
from pic_compressor.model.decoder.insertions import to_inputs

from . import tiny
from .serving import wait_until


def job_for(model, content, cache=None, ratio=None, **sampling):
    cache = cache or ContentCache()
    return Job(Prompter(model).chat([{"role": "user", "content": content}], cache, ratio), Sampling(**sampling), cache)


def alone(model, job):
    """The stock `generate` on the same prompt: its text, and each token's log-probability."""
    inputs = to_inputs([[part for part, _ in job.read_parts(model)]], 0, model.device)
    options = dict(max_new_tokens=job.sampling.max_tokens, return_dict_in_generate=True, output_logits=True)
    out = model.generate(**inputs, do_sample=False, **options)
    ids = out.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    pairs = zip(out.logits, ids, strict=True)
    return model.layout.text(ids), [float(x[0].log_softmax(0)[id]) for x, id in pairs if id not in model.stop_ids]


def test_replies_that_join_and_leave_a_batch_equal_generate_alone(model):
    rng, engine, cache = random.Random(0), Engine(model, max_batch=5), ContentCache()
    jobs = []
    for seed in range(20):
        documents = [tiny.text(rng.choice([10, 110, 150]), rng.randrange(4)) for _ in range(rng.randrange(3))]
        options = dict(max_tokens=rng.randint(1, 16), n=rng.choice([1, 1, 3]), top_logprobs=0)
        ratio = rng.choice([None, 8, 1 if len(documents) < 2 else 2])
        jobs.append(job_for(model, [*documents, tiny.text(rng.randint(1, 20), seed)], cache, ratio, **options))
    jobs.append(job_for(model, tiny.text(220), ratio=1, max_tokens=9, top_logprobs=0))
    assert len(jobs[-1].prompt.ids) > 256 and sum(job.prompt.compressed_tokens > 0 for job in jobs) > 4
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda job: list(engine.updates(job)), jobs))
    for job, updates in zip(jobs, results, strict=True):
        text, logprobs = alone(model, job)
        for index in range(job.sampling.n):
            own = [update for update in updates if update.index == index]
            assert "".join(update.text for update in own) == text
            assert [update.scored.logprob for update in own if update.scored] == pytest.approx(logprobs, abs=2e-4)


def test_a_decoder_with_sliding_layers_is_served_as_it_generates():
    decoder = tiny.make_decoder("gemma2", sliding_window=40)
    config = tiny.PicCompressorConfig(segment_size=24, context_slots=16)
    test_replies_that_join_and_leave_a_batch_equal_generate_alone(
        tiny.PicCompressorModel(config, decoder, tiny.make_tokenizer())
    )


def test_a_step_is_one_pass_and_goes_on_during_a_long_compression(model, monkeypatch):
    engine, events, read, gate = Engine(model), [], model.reader.read, threading.Event()
    endless = dict(max_tokens=300, logit_bias={2: -100})
    streams = [job_for(model, f"mill {i}", **endless) for i in range(3)]
    long = job_for(model, ["\n\n".join(tiny.text(70, i) for i in range(12)), "Who?"], ratio=8, max_tokens=1)
    compress = model.compress
    monkeypatch.setattr(model.reader, "read", lambda c, rows, **k: (events.append(len(rows)), read(c, rows, **k))[1])
    monkeypatch.setattr(model, "compress", lambda *a, **k: (gate.wait(), events.append("slice"), compress(*a, **k))[2])
    for job in streams:
        engine.submit(job)
    wait_until(lambda: len(engine.running) == 3)
    gate.set()
    assert list(engine.updates(long))[-1].finish_reason
    for job in streams:
        job.cancel()
    wait_until(lambda: not engine.running)
    slices = [at for at, event in enumerate(events) if event == "slice"]
    assert len(slices) == 12 and all(3 in events[start:end] for start, end in pairwise(slices))


def test_a_row_that_leaves_takes_its_cells_and_padding_along(base):
    model = tiny.make_model(base)
    engine, sizes = Engine(model), []
    big = job_for(model, [tiny.text(200), tiny.text(80, 1)], max_tokens=30, logit_bias={2: -100})
    small = job_for(model, "mill", max_tokens=120, logit_bias={2: -100})

    def note(update):
        caches = [row.seat.cache for row in engine.running if row.job is small]
        sizes.extend((len(c.rows), len(c.shared), int(c.positions.isinf().sum())) for c in caches)

    small.emit = note
    engine.submit(big)
    engine.submit(small)
    wait_until(lambda: small.new_tokens == 120)
    assert any(rows == 2 and shared and padding for rows, shared, padding in sizes) and sizes[-1] == (1, 0, 0)


def test_one_job_that_fails_leaves_the_others_alone(model):
    engine, good = Engine(model), job_for(model, "mill", max_tokens=20)
    bad = job_for(model, "river", max_tokens=20, temperature=1.0, top_k=-1)
    with ThreadPoolExecutor(2) as threads:
        first, second = (threads.submit(lambda job: list(engine.updates(job)), job) for job in (bad, good))
    assert isinstance(first.exception(), ValueError)
    assert "".join(update.text for update in second.result()) == alone(model, good)[0]


@pytest.mark.parametrize("is_last", [False, True])
def test_splitting_loses_no_character(model, is_last):
    rng = random.Random(0)
    for seed in range(40):
        gaps = ["\n\n", "\r\n\r\n", "\n", " ", "\n \n\n\n", "。长江", "\n\n" + " " * 300 + "\n\n"]
        text = "".join(
            rng.choice(gaps) + tiny.text(rng.choice([0, 3, 60, 300]), seed) for _ in range(rng.randint(1, 6))
        )
        items = split(model, text, 4, is_last)
        assert "".join(getattr(item, "text", item) for item in items) == text
        assert all(item.text.strip() and item.slots >= 1 for item in items if isinstance(item, Piece))
        assert not (is_last and text.strip()) or items[-1].strip()


def test_documents_in_one_text_are_the_same_pieces_in_any_order(model):
    a, b, c = ("\n\n".join(tiny.text(130, 10 * i + j) for j in range(2)) for i in range(3))
    first = split(model, "\n\n".join([a, b, c, "Who?"]), 4, True)
    second = split(model, "\n\n".join([c, a, b, "What was by the river?\n\nAnswer:"]), 4, True)
    assert set(first[:-1]) == set(second[:-1]) and len(first) > 6
    assert (first[-1], second[-1]) == ("Who?", "What was by the river?\n\nAnswer:")


def test_the_cache_keeps_to_its_budget_and_drops_the_least_recent(model):
    memory, cache = model.compress(tiny.text(30)), ContentCache()
    cache.put(("a", 1), memory)
    cache.budget = 2.5 * cache.nbytes
    cache.put(("b", 1), memory)
    cache.get(("a", 1))
    cache.put(("c", 1), memory)
    cache.put(("d", 1), model.compress(tiny.text(300)))
    assert [cache.get((name, 1)) is not None for name in "abcd"] == [True, False, True, False]
    assert 2 * memory.nbytes <= cache.nbytes <= cache.budget


def test_streamed_text_has_whole_characters_and_never_shows_a_stop_string(model):
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices(["ab", "a", "长", "é", " mill", "🙂"], k=12))
        stops, ids = rng.sample(["aab", "长é", "mill a", "🙂🙂", "zz"], 2), model.layout.ids(text)
        reply, pieces = Reply(model.layout, {2}, [], Sampling(stop=stops), len(ids), 0), []
        for id in ids:
            pieces.append((update := reply.advance(torch.eye(328)[id])).text)
            if update.finish_reason:
                break
        found = [text.index(stop) for stop in stops if stop in text]
        assert "".join(pieces) == text[: min(found, default=None)]
        assert update.finish_reason == ("stop" if found else "length")
