"""The measures that the docs' figures rest on."""

import random
from types import SimpleNamespace

import pytest
import torch

from benchmarks.paper import __main__ as masks
from benchmarks.paper import facts
from benchmarks.pic import (
    answers,
    contenders,
    fidelity,
    llama_cpp_speed,
    onednn,
    pages,
    reads,
    strings,
)
from pic_compressor.data import Passage, Question
from pic_compressor.evaluation.metric import words
from pic_compressor.model.hub.card import current_record
from pic_compressor.store import Answer

from . import reference, tiny


def test_a_block_is_filled_once_and_a_missing_one_is_named():
    page = pages.fill("Before\n<!-- a -->\nold\n<!-- end -->\nAfter", {"a": "new"})
    assert page == "Before\n<!-- a -->\n\nnew\n\n<!-- end -->\nAfter" == pages.fill(page, {"a": "new"})
    with pytest.raises(ValueError, match="named b"):
        pages.fill(page, {"b": ""})


@pytest.mark.parametrize("confidence, is_withheld", [(None, False), (0.49, True), (0.5, False)])
def test_an_answer_is_withheld_as_the_store_would(confidence, is_withheld):
    assert answers.withhold(Answer("1987", confidence=confidence)).declined == is_withheld


def test_a_stopped_run_asks_only_what_is_left(model, tmp_path, monkeypatch):
    monkeypatch.setattr(reads, "cached_assets_path", lambda name: tmp_path)
    passages, read = [Passage(tiny.text(count), [Question("Where?", ["the mill"])]) for count in (20, 30)], []

    def respond(chunk, contexts):
        read.extend(chunk)
        return [[str(len(context))] for context in contexts]

    first = reads.remembered(model, "task", "memory-4", passages[:1], respond)
    assert reads.remembered(model, "task", "memory-4", passages, respond)[:1] == first and read == passages
    assert reads.remembered(model, "task", "memory-16", passages[:1], respond) != first


def test_replies_that_share_a_context_are_those_of_a_chat(model):
    memory, questions = model.compress(tiny.text(30)), [Question(text, [""]) for text in ("Where?", "Who built it?")]
    for question, reply in zip(questions, fidelity.reply(model, [Passage("", questions)], [memory])[0], strict=True):
        inputs = model.prepare_inputs([{"role": "user", "content": [memory, f"\n\n{question.text}"]}])
        written = model.generate(**inputs, max_new_tokens=fidelity.REPLY_TOKENS, do_sample=False)
        assert reply == model.layout.text(written[0, inputs["input_ids"].shape[1] :].tolist())


@torch.no_grad()
def test_every_contender_stores_the_same_text(model):
    text = tiny.text(30)
    stock = contenders.stock(model, model.embed(model.layout.sink + model.layout.ids(text)))
    assert contenders.through_reader(model, text)["bytes"] == stock["bytes"]


def test_a_reply_holds_an_answer_only_as_whole_words_in_order():
    said = words("It was built in the port of Bergen, in 1987.")
    held = [fidelity.holds(said, [answer]) for answer in ("The Port of Bergen", "198", "Bergen port")]
    assert held == [True, False, False]


@pytest.mark.parametrize("kind", strings.KINDS)
def test_each_string_follows_a_cue_that_stands_once(kind):
    text, found = strings.document(kind, random.Random(0))
    assert all(text.count(fact.cue) == 1 and f"{fact.cue} {fact.value}" in text for fact in found)


def test_forced_tokens_are_hits_just_where_greedy_decoding_writes_them(model):
    memory, cue = model.compress(tiny.text(30)), model.layout.ids("the mill")
    written = reference.greedy(model, [model.layout.sink, memory, cue], 4)
    with torch.no_grad():
        (_, right), (_, wrong) = fidelity.forced(model, memory, [(cue, written), (cue, [*written[:-1], 0])])
    assert right.all() and wrong.tolist() == [True] * (len(written) - 1) + [False]


def test_the_two_masks_train_from_one_start(tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "STEPS", 20)
    facts.train_decoder(tmp_path)
    models = [masks.train(tmp_path, mask, steps=2, seed=0) for mask in ("block", "block", "global")]
    block, again, other = (current_record(model)["weights"] for model in models)
    assert block == again != other
    assert 0 <= masks.f1(models[0], [facts.passage(random.Random(0))], 16) <= 100


def test_llama_cpp_gets_its_quicker_attention_for_each_figure():
    times = {True: {"stored": 2, "decode": 8}, False: {"stored": 3, "decode": 4}, None: {"stored": 4, "decode": 1}}
    worker = SimpleNamespace(call=lambda call, count, flash=None: times[flash])
    result = llama_cpp_speed.rounds(worker, worker, "long", count=1, repeats=2)
    cells = [llama_cpp_speed.cell(figure, *llama_cpp_speed.medians(result, figure)) for figure in result]
    assert cells == ["4 (0.50x)", "1 (4.00x)"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_packed_layers_give_the_same_outputs_and_gradients():
    layers, inputs = torch.nn.Sequential(torch.nn.Linear(24, 40)), torch.randn(1, 5, 24, requires_grad=True)
    before = layers(inputs)
    onednn.pack(layers)
    after = layers(inputs)
    assert isinstance(layers[0], onednn.PackedLinear)
    torch.testing.assert_close(after, before)
    torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), inputs) for own in (after, before)))
