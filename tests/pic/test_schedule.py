"""Segments that overlap, as an accelerator writes them, and training that waits and reads no more than it must."""

from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from pic_compressor import PicCompressorConfig, PicCompressorModel, training
from pic_compressor.model.decoder.reader import Reader
from pic_compressor.model.writers import schedule
from pic_compressor.training import objective
from pic_compressor.training.examples import example

from . import families, simulated, tiny


@pytest.fixture
def overlapping(monkeypatch):
    monkeypatch.setattr(schedule, "IN_ORDER_ON", ())
    monkeypatch.setattr(schedule, "OVERLAPPED_SIZE", 40)


def watch_batches(model):
    batches = []
    model.compressor.register_forward_pre_hook(lambda _, given: batches.append(given[0]))
    return batches


@torch.no_grad()
def test_overlapping_segments_are_one_batch_and_hold_the_states_that_follow_their_overlap(base, overlapping):
    model = tiny.make_model(base, context_slots=12)
    batches, tokens = watch_batches(model), model.layout.tokenize(tiny.text(60))
    memory = model.compress(tokens, ratio=1)
    (batch,) = batches
    assert len(batch.segments) > 2 and max(batch.tokens.lengths) > model.config.segment_size
    owners, places = memory.routes.owners, memory.routes.places
    values = memory.values[owners == 5][places[owners == 5].argsort()]  # of the last layer's second head
    for segment in batch.segments:
        start, end = segment.first_slot, segment.first_slot + segment.slots
        ids = model.layout.sink + tokens.ids[max(start - 5, 0) : end]
        expected = model.decoder(torch.tensor([ids]), use_cache=True).cache.layers[2].values[0, 1]
        assert_close(values[start:end], expected[start - end :], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family, is_in_order", [("gemma3_text", False), ("gpt2", True), ("lfm2", True)])
def test_only_absolute_positions_and_recurrent_states_keep_an_accelerator_waiting(family, is_in_order, overlapping):
    model = families.make(family, segment_size=24, context_slots=12)
    batches = watch_batches(model)
    model.ask("Who?", model.compress(tiny.text(40)), 1)
    assert (len(batches) > 1) == is_in_order and sum(len(batch.segments) for batch in batches) > 1


def distilled(model, texts):
    """Rows through the answer adapter, and rows without a stem, in turn."""
    task = model.question_tree(["Who?", "Where was it?"])
    branches = [(branch, [9, 10]) for branch in task.branches]
    rows = [example(parts, 4, task.stem if at % 2 else [], branches, True) for at, parts in enumerate(texts)]
    return training.PicCollator()(rows)


def test_the_teacher_goes_on_from_the_compressors_frozen_pass(base, monkeypatch):
    model, tokens, run = tiny.make_model(base, answer_rank=2).train(), [], Reader.run
    with torch.no_grad():
        for factor in model.answer_adapter.up:
            factor.normal_(std=0.1)
    lone = [tiny.text(6, seed) for seed in range(4)]
    batch = distilled(model, [[lone[0]], [lone[1]], [tiny.text(30)], ["a mill", "a river"], [lone[2]], [lone[3]]])
    model(**batch)  # which reads the sink, once
    monkeypatch.setattr(Reader, "run", lambda *given: tokens.append(len(given[2])) or run(*given))
    shared, with_sharing = model(**batch).loss, sum(tokens)
    teach = objective.teacher_states
    monkeypatch.setattr(
        objective, "teacher_states", lambda m, texts, _, trees: teach(m, texts, [None] * len(texts), trees)
    )
    tokens.clear()
    assert_close(shared, model(**batch).loss)
    assert sum(tokens) - with_sharing == sum(len(model.layout.ids(text)) for text in lone)


def test_a_training_step_makes_the_host_wait_no_more_for_more_rows_but_to_look_up_their_words():
    counts = []
    with simulated.devices() as rules:
        decoder = tiny.make_decoder(num_hidden_layers=1).to("cpu:1")
        model = PicCompressorModel(PicCompressorConfig(lora_rank=2), decoder, tiny.make_tokenizer()).train()
        for rows in (2, 2, 6):
            rules.waits.clear()
            model(**distilled(model, [[tiny.text(6, seed)] for seed in range(rows)]))
            counts.append(Counter(rules.waits) - Counter(counted_segments=rows))
    assert counts[1] == counts[2]
