import pytest
import torch

from pic_compressor import Memory
from pic_compressor.data import Passage, Question
from pic_compressor.evaluation import evaluate_answers, evaluate_divergence, join_passages, sample_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.conditions import conditions
from pic_compressor.evaluation.report import summarize
from pic_compressor.training.preparation import set_prompt

from . import tiny


@pytest.mark.parametrize(
    "answer, references, f1, exact",
    [
        ("The Eiffel Tower.", ["eiffel tower"], 100, 100),
        ("tower of London", ["Paris", "London"], 50, 0),
        ("x x x", ["x"], 50, 0),
        ("", ["Paris"], 0, 0),
        ("长江。", ["长江流域"], 200 / 3, 0),
    ],
)
def test_f1_and_exact_match(answer, references, f1, exact):
    scores = answer_scores([Passage("text", [Question("?", references)])], [[answer]])
    assert scores == {"f1": [[pytest.approx(f1)]], "exact_match": [[exact]]}


def test_intervals_resample_documents_and_pair_the_share():
    full = [[100.0] * 10, [0.0] * 10] * 50
    result = summarize({"full_text": {"f1": full}, "memory": {"f1": [[v / 2 for v in d] for d in full]}})
    assert result["full_text"]["f1"] == pytest.approx({"mean": 50, "low": 40, "high": 60}, abs=1.1)
    assert result["memory"]["share_of_full_text"] == {"mean": 50, "low": 50, "high": 50}


@pytest.mark.parametrize("count", [2, 3, 17, 35])
def test_controls_have_the_right_document_and_budget(model, count):
    texts, seen = [tiny.text(12 + i, i) for i in range(count)], []
    for indices, contexts in conditions(model, texts, 4):
        seen += indices
        for index, own, other, short in zip(
            indices, contexts["memory"], contexts["other_memory"], contexts["truncation"], strict=True
        ):
            assert own.spans[-1][1] == len(texts[index])
            assert other.spans != own.spans and other.spans[-1][1] in map(len, texts)
            assert model.layout.ids(short) == model.layout.ids(texts[index])[: len(own)]
    assert sorted(seen) == list(range(count))


def test_controls_are_cached_until_the_prompt_changes(base, tmp_path, monkeypatch):
    model, passages, read = tiny.make_model(base), tiny.passages(4), []
    for passage in passages:
        for question in passage.questions:
            question.answers = ["word " + model.ask(question.text, passage.text, 6)]
    ask = model.ask_many
    monkeypatch.setattr(model, "ask_many", lambda q, given, n, **kw: read.extend(given) or ask(q, given, n, **kw))

    def run():
        read.clear()
        return evaluate_answers(model, passages, cache=tmp_path / "cache", max_new_tokens=6)

    first = run()
    assert first["conditions"]["full_text"]["f1"]["mean"] > 30 + first["conditions"]["no_context"]["f1"]["mean"]
    assert run() == first and {type(context) for context in read} == {Memory}
    set_prompt(model, torch.randn(3, 32), 1)
    run()
    assert passages[0].text in read


def test_samples_are_fixed_and_joining_keeps_every_question():
    passages = tiny.passages(12)
    assert sample_passages(passages, 7) == sample_passages(passages, 7)
    assert sum(len(passage.questions) for passage in sample_passages(passages, 7)) == 7
    joined = join_passages(passages, 5)
    assert [len(document.questions) for document in joined] == [10, 10, 4]
    assert sorted(joined[0].text.split("\n\n")) == sorted(passage.text for passage in passages[:5])


def test_a_lossless_memory_does_not_diverge_and_the_controls_do(base):
    model = tiny.make_model(base, trained=False)
    result = evaluate_divergence(model, ["the river was north. " * 30, tiny.text(60)], ratio=1, documents=4)[
        "conditions"
    ]
    for metric in ("kl_quotation", "kl_continuation"):
        assert result["memory"][metric]["mean"] < 0.1 * result["no_context"][metric]["mean"]
