import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from pic_compressor.engine.contents import ContentCache
from pic_compressor.engine.jobs import Job
from pic_compressor.engine.prompts import Prompter
from pic_compressor.engine.replies import Form, Reply
from pic_compressor.engine.sampling import Sampling
from pic_compressor.engine.scheduler import Engine
from pic_compressor.model.decoder.insertions import to_inputs

from . import tiny
from .serving import wait_until

ENDLESS = {"logit_bias": {2: -100}}


def job_for(model, content, cache=None, ratio=None, **sampling):
    cache = cache or ContentCache()
    return Job(Prompter(model).chat([{"role": "user", "content": content}], cache, ratio), Sampling(**sampling), cache)


def alone(model, job):
    """The stock `generate` on the same prompt: its text, and each token's log-probability."""
    parts = [model.compress(b.tokens, b.ratio) if b.is_piece else b.tokens.ids for b in job.prompt.blocks]
    inputs = to_inputs([parts], 0, model.device)
    options = dict(max_new_tokens=job.sampling.max_tokens, return_dict_in_generate=True, output_logits=True)
    out = model.generate(**inputs, do_sample=False, **options)
    ids = out.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    pairs = zip(out.logits, ids, strict=True)
    return model.layout.text(ids), [float(x[0].log_softmax(0)[id]) for x, id in pairs if id not in model.stop_ids]


def check_batches_and_cache(model, count=20):
    rng, engine, cache = random.Random(0), Engine(model, max_batch=5), ContentCache()
    jobs = []
    for seed in range(count):
        documents = [tiny.text(rng.choice([10, 110, 150]), rng.randrange(4)) for _ in range(rng.randrange(3))]
        options = dict(max_tokens=rng.randint(1, 16), n=rng.choice([1, 1, 3]), top_logprobs=0)
        ratio = rng.choice([4, 8, None if len(documents) < 2 else 2])
        jobs.append(job_for(model, [*documents, tiny.text(rng.randint(1, 20), seed)], cache, ratio, **options))
    long = [job_for(model, tiny.text(words), cache, 1, max_tokens=9, top_logprobs=0) for words in (220, 230, 200)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda job: list(engine.updates(job)), jobs))
    results += [list(engine.updates(job)) for job in long]
    assert len(long[0].prompt.ids) > 256 and long[1].cached_tokens > 100
    assert sum(job.compressed_tokens > 0 for job in jobs) > count / 5
    for job, updates in zip(jobs + long, results, strict=True):
        text, logprobs = alone(model, job)
        for index in range(job.sampling.n):
            reply = [update for update in updates if update.index == index]
            assert "".join(update.text for update in reply) == text
            assert [scored.logprob for u in reply for scored in u.scored] == pytest.approx(logprobs, abs=3e-4)


def test_replies_that_share_a_batch_and_a_cache_equal_generate_alone(model):
    check_batches_and_cache(model)


def test_a_decoder_with_sliding_layers_is_served_as_it_generates():
    decoder = tiny.make_decoder("gemma2", sliding_window=40)
    config = tiny.PicCompressorConfig(segment_size=24, context_slots=16)
    check_batches_and_cache(tiny.PicCompressorModel(config, decoder, tiny.make_tokenizer()), 10)


def test_a_step_is_one_pass_and_goes_on_during_a_long_compression(model, monkeypatch):
    engine, events, read, gate = Engine(model), [], model.reader.read, threading.Event()
    streams = [job_for(model, f"mill {i}", max_tokens=400, **ENDLESS) for i in range(3)]
    long = job_for(model, ["\n\n".join(tiny.text(100, i) for i in range(9)), "Who?"], ratio=8, max_tokens=1)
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
    assert len(slices) == 9 and all(3 in events[start:end] for start, end in pairwise(slices))


def test_a_row_that_leaves_takes_its_cells_and_padding_along(base):
    model = tiny.make_model(base)
    engine, sizes = Engine(model), []
    big = job_for(model, [tiny.text(200), tiny.text(80, 1)], ratio=4, max_tokens=30, **ENDLESS)
    small = job_for(model, "mill", max_tokens=120, **ENDLESS)

    def note(update):
        caches = [row.reply_row.cache for row in engine.running if row.job is small]
        sizes.extend((len(c.rows), len(c.shared), int(c.positions.isinf().sum())) for c in caches)

    small.emit = note
    engine.submit(big)
    engine.submit(small)
    wait_until(lambda: small.new_tokens == 120)
    assert any(rows == 2 and shared and padding for rows, shared, padding in sizes) and sizes[-1] == (1, 0, 0)


def test_no_place_stays_idle_and_no_key_waits_for_another(base):
    model = tiny.make_model(base)
    engine, greedy = Engine(model, max_batch=4), ContentCache()
    jobs = [job_for(model, "mill", greedy, n=n, max_tokens=450, **ENDLESS) for n in (1, 4, 4)]
    for job in jobs:
        engine.submit(job)
    wait_until(lambda: jobs[1].new_tokens > 8)
    other = job_for(model, "river", max_tokens=5, top_logprobs=0)
    assert "".join(update.text for update in engine.updates(other)) == alone(model, other)[0]
    assert jobs[0].new_tokens < 450 and list(engine.waiting) == jobs[2:]
    for job in jobs:
        job.cancel()


def test_replies_that_pause_for_a_place_go_on_as_they_would_have(base):
    model = tiny.make_model(base)
    engine, cache = Engine(model, max_batch=3), ContentCache()
    jobs = [job_for(model, f"mill {n}", cache, n=n, max_tokens=20) for n in (2, 3)]
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda job: list(engine.updates(job)), jobs))
    for job, updates in zip(jobs, results, strict=True):
        texts = {"".join(u.text for u in updates if u.index == index) for index in range(job.sampling.n)}
        assert texts == {alone(model, job)[0]}


def test_one_job_that_fails_leaves_the_others_alone(model):
    engine, good = Engine(model), job_for(model, "mill", max_tokens=20)
    bad = job_for(model, "river", max_tokens=20, temperature=1.0, top_k=-1)
    with ThreadPoolExecutor(2) as threads:
        first, second = (threads.submit(lambda job: list(engine.updates(job)), job) for job in (bad, good))
    assert isinstance(first.exception(), ValueError)
    assert "".join(update.text for update in second.result()) == alone(model, good)[0]


def test_streamed_text_has_whole_characters_and_never_shows_a_stop_string(model):
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices(["ab", "a", "长", "é", " mill", "🙂"], k=12))
        stops, ids = rng.sample(["aab", "长é", "mill a", "🙂🙂", "zz"], 2), model.layout.ids(text)
        reply, pieces = Reply(model, [], Sampling(stop=stops), Form(), len(ids), 0), []
        for id in ids:
            pieces.append((update := reply.advance(torch.eye(328)[id])).text)
            if update.finish_reason:
                break
        found = [text.index(stop) for stop in stops if stop in text]
        assert "".join(pieces) == text[: min(found, default=None)]
        assert update.finish_reason == ("stop" if found else "length")


def test_a_sentencepiece_prompt_and_its_completion_keep_their_first_spaces():
    tokenizer = tiny.Tokenizer(tiny.models.BPE())
    tokenizer.pre_tokenizer = tiny.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = tiny.decoders.Metaspace(prepend_scheme="first")
    trainer = tiny.trainers.BpeTrainer(vocab_size=200, special_tokens=["<p>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([tiny.text(300) + "?\n"], trainer)
    wrapped = tiny.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    model = tiny.PicCompressorModel(tiny.PicCompressorConfig(segment_size=24), tiny.make_decoder("llama"), wrapped)
    assert Prompter(model).text("the mill was").ids == wrapped.encode("the mill was")
    for continues, expected in ((True, " north mill"), (False, "north mill")):
        reply = Reply(model, [], Sampling(), Form(continues), 9, 0)
        assert "".join(reply.take(id).text for id in [*wrapped.encode("north mill"), 2]) == expected
