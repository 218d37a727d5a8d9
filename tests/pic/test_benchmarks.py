"""The measures that the docs' figures rest on."""

import random

import pytest
import torch

from benchmarks.paper import facts, in_context, runs, settings, tables
from benchmarks.pic import fidelity, strings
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
