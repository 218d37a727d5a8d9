"""The `answers` objective: its examples, its loss, and the threshold for declining."""

import random

import pytest
import torch
from torch.testing import assert_close

from pic_compressor import PicCompressorModel, training
from pic_compressor.data import Passage, Question
from pic_compressor.training import AnswerSources, AnswerStream, Mix, PicCollator, PicTrainer
from pic_compressor.training.declining import DECLINED_SHARE, unanswered
from pic_compressor.training.examples import example, with_branches
from pic_compressor.training.lookups import table_passage, with_series
from pic_compressor.training.objective import TrainingText
from pic_compressor.training.quizzes import Planter
from pic_compressor.training.sentence_questions import sentence_questions

from . import tiny
from .test_answer_adapter import adapt
from .test_training import arguments

PASSAGES = [Passage(f"{tiny.text(20, at)} Key k{at}x.", [Question("Which key?", [f"k{at}x"])] * 3) for at in range(12)]
TABLE = [["Town", "River"], ["Tessel", "Maple"], ["North", "Copper"], ["Mill", "Lantern"]]


def stream(model, length=60, shares=(6, 0, 0)):
    return AnswerStream(model, AnswerSources([PASSAGES], shares=shares), Mix([4, 2, 0], [1, 2]), length)


def summed_loss(model, rows):
    return model(**PicCollator()(rows), num_items_in_batch=1).loss


@pytest.fixture
def adapted(base):
    return adapt(tiny.make_model(base)).train()


def test_the_stream_is_repeatable_and_has_every_kind_of_example(adapted):
    rows, end = list(stream(adapted)), adapted.tokenizer.eos_token_id
    assert [stream(adapted)[at] for at in (7, 3)] == [rows[7], rows[3]]
    texts = [text for row in rows for text in row["context"] if isinstance(text, TrainingText)]
    assert {row["ratio"] for row in rows} == {0, 2, 4} and {text.even for text in texts} == {False, True}
    assert [text.is_final for text in texts] == sorted(text.is_final for text in texts) and texts[-1].is_final
    assert any(min(row["branch_ids"]) < -1 for row in rows)
    assert any(pair == (-100, end) for row in rows for pair in zip(row["labels"], row["labels"][1:], strict=False))


def test_a_frozen_compressor_gets_no_distillation_and_no_gradient(adapted):
    adapted.compressor.requires_grad_(False)
    rows = list(stream(adapted, 12))
    assert all(min(row["branch_ids"]) == 0 for row in rows)
    summed_loss(adapted, rows[:4]).backward()
    assert all(p.grad is not None and p.grad.any() for p in adapted.answer_adapter.parameters())


def test_plain_branches_are_distilled_without_the_adapter_from_the_same_memory(adapted):
    tree, plain = adapted.question_tree(["Who?"]), [([9, 10], [11, 12]), ([13], [14])]
    asked = example([PASSAGES[0].text], 4, tree.stem, [(tree.branches[0], [20, 21])])
    distilled = summed_loss(adapted, [example([PASSAGES[0].text], 4, [], plain, distill=True)])
    both = summed_loss(adapted, [with_branches(asked, plain, are_plain=True)])
    assert_close(both, summed_loss(adapted, [asked]) + distilled)
    assert torch.autograd.grad(distilled, adapted.answer_adapter.up[0], allow_unused=True) == (None,)
    assert all(
        torch.autograd.grad(both, p, retain_graph=True)[0].any()
        for p in (adapted.answer_adapter.up[0], adapted.compressor.selector.head_score)
    )


def test_even_heads_keep_as_many_cells_each(adapted):
    tokens = [adapted.layout.tokenize(tiny.text(words)) for words in (40, 9)]
    with torch.no_grad():
        for memory in adapted.compressor.write(tokens, [12, 3], even=True):
            assert memory.routes.owners.flatten().bincount().tolist() == [len(memory)] * 6
        assert len(set(adapted.compressor.write(tokens, [12, 3])[0].routes.owners.flatten().bincount().tolist())) > 1


def test_an_excerpt_hides_the_rest_of_its_text(adapted):
    def loss(ending):
        tokens = adapted.layout.tokenize(f"{tiny.text(40)}.\n\n{tiny.text(20)} {ending}")
        text = TrainingText(**vars(tokens), is_final=True, characters=range(10, 60))
        return summed_loss(adapted, [example([text], 1, [], [([9], [10, 11])])])

    assert_close(loss("mill"), loss("river"))


def test_a_run_resumes_with_its_adapter(base, tmp_path):
    def run(resume):
        model = adapt(tiny.make_model(base))
        args = arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1, learning_rate=0.01)
        PicTrainer(model, args, train_dataset=stream(model, 4)).train(resume_from_checkpoint=resume)
        return model.state_dict()

    whole = run(None)
    assert_close(run(str(tmp_path / "checkpoint-1")), whole)
    assert_close(PicCompressorModel.from_pretrained(tmp_path / "checkpoint-2").state_dict(), whole)


def test_the_threshold_declines_the_wanted_share(adapted, monkeypatch):
    monkeypatch.setattr(training.declining, "THRESHOLDS", (0, 1))
    monkeypatch.setattr(training.declining, "round", lambda value, digits: value, raising=False)
    training.fit_decline_threshold(adapted.eval(), PASSAGES)
    answers = adapted.ask_many([["Which key?"]] * 11, adapted.compress([p.text for p in PASSAGES[:11]]), 1)
    assert sum(answer.declined for (answer,) in answers) / 11 == pytest.approx(DECLINED_SHARE, abs=0.1)


def test_a_question_is_unanswered_only_if_the_text_lacks_its_answer():
    questions = [Question(answer, [answer]) for answer in ("Bergen", "the port of Bergen", "Oslo", "at dawn")]
    assert unanswered("It reaches Bergen at\ndawn.", questions) == [Question("Oslo", [""])]


@pytest.mark.parametrize("seed", range(10))
def test_a_lookups_answer_stands_in_its_passage_or_is_empty(seed):
    planter = Planter([tiny.text(200), "to Lisbon and Oslo, by Anna Tessel"], random.Random(seed))
    for passage in (table_passage([TABLE], planter), with_series(Passage(tiny.text(30)), planter)):
        assert passage.questions and all(question.answers[0] in passage.text for question in passage.questions)
    absent, *present = passage.questions
    number = lambda question: next(word for word in question.text.strip("?").split() if word.isdigit())  # noqa: E731
    assert number(absent) not in passage.text and all(number(question) in passage.text for question in present)


@pytest.mark.parametrize(
    ("sentence", "opening"),
    [
        ("The client does not follow redirects by default.", "Does the client follow"),
        ("You may not sell copies of the work to anyone.", ("Can I sell", "Am I allowed to sell")),
        ("To close the pool, call `shutdown` on it.", ("How", "What is the way")),
    ],
)
def test_a_yes_no_or_how_to_question_is_answered_by_its_sentence(sentence, opening):
    (question,) = sentence_questions(f"Short. {sentence.replace(' the ', chr(10) + 'the ')}", 3, random.Random(0))
    assert question.text.startswith(opening) and question.answers == [sentence]


def test_bad_shares_are_refused():
    with pytest.raises(ValueError, match="3 numbers"):
        AnswerSources([PASSAGES], shares=(1, 1))
