import random

import pytest
from torch.utils.flop_counter import FlopCounterMode

from pic_compressor.data import Passage, Question
from pic_compressor.training import ExampleStream, Mix, PicCollator, PicTrainer
from pic_compressor.training.quizzes import Planter
from pic_compressor.training.throughput import Throughput

from . import tiny
from .test_training import TEXTS, arguments

PASSAGES = tiny.passages(12)


def test_an_example_depends_on_its_number_alone(model):
    first, second = (ExampleStream(model, PASSAGES, TEXTS, Mix([2, 4], planted=0.5), (1, 1, 1, 1), 60) for _ in "ab")
    rows = list(first)
    assert len(rows) == 60 and [second[at] for at in reversed(range(60))] == rows[::-1]
    kinds = {(row["distill"], "quotes" in row, model.rebuild_id in row["input_ids"]) for row in rows}
    assert len(kinds) == 4 and model(**PicCollator()(rows[:8])).loss > 0


def test_every_passage_comes_once_before_any_comes_changed(model):
    texts = [row["context"][0] for row in ExampleStream(model, PASSAGES, [], Mix(), (1, 0, 0, 0), 24)]
    assert sorted(texts[:12]) == sorted(passage.text for passage in PASSAGES)
    assert len(set(texts[12:]) - set(texts[:12])) >= 9


@pytest.mark.parametrize("seed", range(20))
def test_a_swapped_answer_still_stands_in_its_text(seed):
    text = "In 1874 the engineer Anna Tessel left New Maple for Bergen with 12,500 crowns."
    passage = Passage(text, [Question("?", [answer]) for answer in ("1874", "Anna Tessel", "Maple", "12,500")])
    swapped = Planter([text, "to Lisbon and Oslo"], random.Random(seed)).swap(passage)
    assert swapped.text != text and swapped.text.startswith("In 18")
    assert all(question.answers[0] in swapped.text for question in swapped.questions)


@pytest.mark.parametrize("shares", [(1, 1), (0, 0, 0, 0), (2, -1, 0, 0)])
def test_bad_shares_are_refused(model, shares):
    with pytest.raises(ValueError, match="shares are those of"):
        ExampleStream(model, PASSAGES, [], Mix(), shares, 1)


def test_the_share_of_the_limit_counts_no_work_that_was_not_done(base, monkeypatch):
    model = tiny.make_model(base, carrier="embeddings", lora_rank=1).train()
    batch = PicCollator()(list(ExampleStream(model, PASSAGES, TEXTS, Mix(), (1, 1, 1, 1), 8)))
    model(**batch)  # reads the sink
    meter = Throughput(model, model.dtype)
    meter.add(batch)
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    meter.limit = counter.get_total_flops()
    monkeypatch.setattr("time.perf_counter", lambda: meter.start + 1)
    rates = meter.rates()
    assert 0.6 < rates["share_of_limit"] <= 1
    assert rates["tokens_per_second"] == sum(len(model.layout.ids(text)) for row in batch["context"] for text in row)


def test_a_run_logs_its_speed(base, tmp_path):
    model = tiny.make_model(base, carrier="embeddings")
    examples = ExampleStream(model, PASSAGES, TEXTS, Mix(), (1, 0, 0, 0), 4)
    (trainer := PicTrainer(model, arguments(tmp_path), train_dataset=examples)).train()
    assert [entry["tokens_per_second"] > 0 for entry in trainer.state.log_history if "share_of_limit" in entry] == [
        1,
        1,
    ]
