"""The measures that the docs' figures rest on."""

import random

import pytest
import torch

from benchmarks.paper import facts, in_context, runs, settings, tables
from benchmarks.pic import fidelity, harness, llama_cpp_speed, llama_cpp_tables, onednn, peers, peers_tables, strings
from pic_compressor.data import Passage, Question
from pic_compressor.evaluation.metric import words

from . import reference, tiny


@pytest.mark.parametrize(
    "solution, number",
    [("3 + 4 = 7\n#### 1,200\nThen 5", 1200), ("She has 3, so $7.50.", 7.5), ("It is -4 ####", -4), ("None", None)],
)
def test_the_final_number_of_a_solution(solution, number):
    assert in_context.final_number(solution) == number


def test_steps_are_compared_at_the_lowest_loss_that_both_runs_reach():
    quick, slow = {"curve": {"0": 4, "10": 2, "20": 1}}, {"curve": {"0": 4, "10": 3, "20": 1.5, "30": 1.6}}
    assert tables.times_fewer(quick, slow) == pytest.approx(20 / 15) == 1 / tables.times_fewer(slow, quick)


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


def test_runs_of_one_seed_share_their_start_and_differ_by_their_arm(tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "STEPS", 20)
    setting = settings.Plain(tmp_path)
    setting.steps, setting.pretraining_steps, setting.measured_every, setting.batch = 4, 2, 2, 2
    setting.held_out, setting.test = setting.held_out[:2], setting.test[:2]
    curves = {name: runs.run(setting, arm, 0)["curve"] for name, arm in runs.ARMS.items()}
    assert runs.run(setting, runs.ARMS["block"], 0)["curve"] == curves["block"] != curves["global"]
    assert curves["longer"][0] == curves["block"][0] != curves["pre-trained"][0]
    assert list(curves["longer"]) == [0, 2, 4, 6] and list(curves["pre-trained"]) == [0, 2, 4]


def test_a_lead_is_paired_and_an_unfinished_row_is_left_out():
    lines = {"full_text": ["100 50", "10"], "kv 4": ["90 40", "0"], "KVzip 4": ["95 45", "5"], "KVgrad 4": ["0 0"]}
    rows = {name: {"f1": own, "bytes": 80} for name, own in lines.items()}
    timed = {"seconds": {"full_text": 2, "KVzip 4": 5}}
    found = peers_tables.figures({"rows": rows, "documents": 2, "tokens": 10, "time": timed})
    assert list(found) == ["full_text", "kv 4", "KVzip 4"]
    assert found["KVzip 4"]["lead"] == {"mean": -5, "low": -5, "high": -5}
    assert (found["KVzip 4"]["bytes"], found["KVzip 4"]["time"]) == (8, 2.5)


def test_peers_go_on_from_where_they_stopped_and_start_again_when_chosen(model, tmp_path, monkeypatch):
    passages = [Passage(tiny.text(count), [Question("Where?", ["the mill"])]) for count in (20, 30)]
    methods, file, asked = peers.Methods(model, ""), tmp_path / "peers.json", []
    outcomes = methods.outcomes
    monkeypatch.setattr(peers, "ROWS", {"kv": peers.ROWS["kv"]})
    monkeypatch.setattr(methods, "outcomes", lambda method, own: asked.extend(own) or outcomes(method, own))
    peers.quality(methods, passages, None, file)
    whole, stopped = harness.load(file), harness.load(file)
    peers.quality(methods, passages, None, file)
    assert asked == passages and whole["rows"]["kv 4"]["bytes"] > whole["rows"]["kv 16"]["bytes"] > 0

    for row in stopped["rows"].values():
        row["f1"].pop()
    harness.save(file, stopped)
    peers.quality(methods, passages, ["kv"], file)
    assert asked[2:] == passages[1:]
    peers.quality(methods, passages, ["kv"], file)
    assert asked[3:] == passages and harness.load(file) == whole


def test_llama_cpp_gets_its_quickest_setting_for_each_figure():
    trials = [
        {"build": "a", "flash": False, "short": 1, "decode": 4, "stored": 2, "scratch": 9},
        {"build": "b", "flash": True, "short": 2, "decode": 2, "stored": 3, "scratch": 8},
        {"build": "given up", "flash": True, "short": 9},
    ]
    result = {"tokens": 8, "chosen": llama_cpp_speed.quickest(trials)}
    result["llama.cpp"] = {"short": [1], "decode": [2], "stored": [2], "scratch": [8]}
    result["pic"] = {"short": [2], "decode": [0.5], "stored": [1], "scratch_lone": [2], "scratch_in_context": [4]}
    assert [row[2:] for row in llama_cpp_tables.rows("F16", result)] == [
        ["a", "0.5", "1", "0.50"],
        ["b, flash", "2", "0.5", "4.00"],
        ["a", "1", "2", "2.00"],
        ["b, flash", "2", "8", "4.00"],
        ["b, flash", "4", "8", "2.00"],
    ]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_packed_layers_give_the_same_outputs_and_gradients():
    layers, inputs = torch.nn.Sequential(torch.nn.Linear(24, 40)), torch.randn(1, 5, 24, requires_grad=True)
    before = layers(inputs)
    onednn.pack(layers)
    after = layers(inputs)
    assert isinstance(layers[0], onednn.PackedLinear)
    torch.testing.assert_close(after, before)
    torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), inputs) for own in (after, before)))
