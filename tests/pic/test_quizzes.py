import random

import pytest
import torch

from pic_compressor import training
from pic_compressor.data import Passage
from pic_compressor.training.quizzes import Planter, gap_questions

from . import tiny

TEXT = "The ferry was built by Anna Holm in 1987. It sails from the harbour of Bergen, and carries 412 people."


@pytest.mark.parametrize("seed", range(40))
def test_every_answer_stands_in_its_text_and_no_word_is_lost(seed):
    rng = random.Random(seed)
    planted = Planter([TEXT], rng)(Passage(TEXT, gap_questions(TEXT, 3, rng)))
    assert len(planted.questions) >= 5
    assert all(question.answers[0] in planted.text for question in planted.questions)
    assert all(sentence in planted.text for sentence in TEXT.split(". "))


def test_a_gap_question_leaves_its_answer_out():
    questions = [question for seed in range(12) for question in gap_questions(TEXT, 20, random.Random(seed))]
    assert {"Anna Holm", "1987", "Bergen", "412"} <= {question.answers[0] for question in questions}
    assert not any(question.answers[0] in question.text for question in questions)


def test_quizzes_distil_and_reach_the_compressor(base):
    model = tiny.make_model(base, segment_size=128).train()
    rows = training.quiz_examples(model, [TEXT, TEXT.lower(), "。" * 40], training.Mix(planted=0.5))
    assert rows and all(row["distill"] for row in rows)
    model(**training.PicCollator()(rows)).loss.backward()
    assert torch.count_nonzero(model.compressor.selector.token_score.grad)


def test_a_share_past_one_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        training.Mix(planted=40)
