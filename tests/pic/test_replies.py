import pytest
from torch.testing import assert_close

from pic_compressor import training
from pic_compressor.training import Mix, PicCollator, replies

from . import reference, tiny
from .test_training import slow_loss


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    monkeypatch.setattr(replies, "REPLY_TOKENS", 5)
    monkeypatch.setattr(replies, "BATCH_CHARACTERS", 300)


def branches(row):
    columns = list(zip(row["input_ids"], row["branch_ids"], row["labels"], strict=True))
    return [
        [[token for token, own, label in columns if own == number and (label != -100) == scored] for scored in (0, 1)]
        for number in range(1, max(row["branch_ids"]) + 1)
    ]


def test_each_reply_is_what_the_decoder_writes_from_the_text_in_its_chat_template(model):
    passages = tiny.passages(4)
    rows = training.add_replies(model, training.question_examples(passages, Mix()), 1)
    for passage, row in zip(passages, rows, strict=True):
        own, asked = [question.text for question in passage.questions], []
        for given, scored in branches(row):
            request = model.layout.text(given[: -len(model.layout.turn_end)]).strip()
            message = {"role": "user", "content": [passage.text, "\n\n", request]}
            parts = model.layout.chat([message], add_generation_prompt=True)
            assert sum(parts, []) == model.layout.sink + model.layout.ids(passage.text) + given
            assert scored[:-1] == [token for token in reference.greedy(model, parts, 5) if token not in model.stop_ids]
            asked.append(request)
        assert sorted(asked[:2]) == sorted(own) and len(asked) == 3 and asked[2] in replies.REQUESTS


def test_replies_join_an_examples_own_branches_and_are_distilled(base):
    model = tiny.make_model(base).train()
    plain = training.distillation_examples(model, [tiny.text(90)], Mix())[:2]
    rows = training.add_replies(model, plain, 2)
    assert [branches(row)[:-2] for row in rows] == list(map(branches, plain))
    assert_close(model(**PicCollator()(rows)).loss, slow_loss(model, rows), atol=1e-4, rtol=1e-4)
