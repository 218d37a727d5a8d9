"""The decoding loop and its drafts, against transformers' own loop; and the task prompt that is kept."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close
from transformers import LogitsProcessor

from pic_compressor.model.decoder import drafting
from pic_compressor.model.decoder.drafting import Drafter, propose

from . import tiny
from .test_answer_adapter import adapt

CLOSE = dict(atol=2e-4, rtol=2e-4)
STOCK_LOOP = dict(prefill_chunk_size=10_000)
OUTPUTS = dict(return_dict_in_generate=True, output_logits=True, output_scores=True)


class Script(LogitsProcessor):
    """Has each row write its `replies`, and notes what it was shown."""

    def __init__(self, replies):
        self.replies, self.seen = replies, []

    def __call__(self, input_ids, scores):
        step = len(self.seen)
        self.seen.append(scores.clone())
        tokens = torch.tensor([reply[min(step, len(reply) - 1)] for reply in self.replies])
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0)


@pytest.fixture(scope="module")
def model(base):
    return tiny.make_model(base)


@pytest.fixture
def passes(model, monkeypatch):
    """The number of tokens in each pass."""
    sizes, run = [], model.reader.run
    monkeypatch.setattr(model.reader, "run", lambda forward, x: sizes.append(len(x)) or run(forward, x))
    return sizes


def source(seed):
    return random.Random(seed).sample(range(10, 300), 40)


@pytest.mark.parametrize("lengths", [[36], [36, 5], [9, 36, 20]])
@pytest.mark.parametrize("options", [{}, OUTPUTS])
def test_a_quotation_with_slips_gets_the_stock_loops_logits_in_fewer_passes(model, passes, lengths, options):
    prompts = torch.tensor([source(row) for row in range(len(lengths))])
    replies = [[*ids[:13], 7, *ids[17:]][:length] + [2] for ids, length in zip(prompts.tolist(), lengths, strict=True)]
    options = dict(memory=model.compress(tiny.text(30)), max_new_tokens=50, **options)
    ours, stock = Script(replies), Script(replies)
    expected = model.generate(prompts, logits_processor=[stock], **options, **STOCK_LOOP)
    passes.clear()
    output = model.generate(prompts, logits_processor=[ours], **options)
    assert len(ours.seen) == len(stock.seen) == 37
    for row, reply in enumerate(replies):
        assert_close(*([scores[row] for scores in script.seen[: len(reply)]] for script in (ours, stock)), **CLOSE)
    if "output_logits" not in options:
        assert torch.equal(output, expected) and len(passes) < 12 + 5 * len(lengths)
        return
    assert_close(*((x.sequences, x.logits, x.scores) for x in (output, expected)), **CLOSE)
    assert_close(*(model(prompts[:, :2], cache=x.cache).logits for x in (output, expected)), **CLOSE)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 2},
        {"do_sample": True, "top_k": 2, "num_return_sequences": 2},
        {"repetition_penalty": 1.1, "min_new_tokens": 30},
        {"stop_strings": ["r"], "pad_token_id": None},
    ],
)
def test_other_settings_give_the_stock_loops_tokens_whatever_is_drafted(model, monkeypatch, options):
    monkeypatch.setattr(drafting, "TOKEN_COST", 0)
    ids, outputs = torch.tensor([list(range(3, 320))]), []
    for loop in ({}, STOCK_LOOP):
        torch.manual_seed(0)
        outputs.append(model.generate(ids, max_new_tokens=30, **options, **loop))
    assert torch.equal(*outputs)


def test_an_answer_is_drafted_from_its_context_or_from_the_text_of_its_memory(model, passes):
    text = model.layout.text(source(0))
    reply, memory = [*model.layout.ids(text)[5:17], 2], model.compress(text)

    def count(context, **options):
        passes.clear()
        answer = model.ask("Who?", context, logits_processor=[Script([reply])], **options)
        return len(passes), answer, pytest.approx(answer.log_probability, abs=1e-3)

    for context, options in ((text, {}), (memory, {"draft": text})):
        (few, *answer), (many, *plain) = count(context, **options), count(context, draft=False)
        assert 2 * few < many and answer[0] == plain[0] and answer[0].log_probability == plain[1]


def test_drafts_stay_within_the_window_and_the_limit(model):
    ids = torch.tensor([(source(0) * 20)[: model.window - 5]])
    script = Script([(source(0) * 20)[model.window - 5 :]])
    assert model.generate(ids, max_new_tokens=5, logits_processor=[script]).shape[1] == model.window


def test_a_reply_whose_guesses_miss_stops_drafting():
    drafter, wasted = Drafter([range(1000)]), []
    for start in range(0, 900, 20):
        for token in range(start, start + 3):
            drafter.append(token)
        wasted.append(len(propose([drafter], 10)[0]))
    assert wasted[0] > 0 and not any(wasted[25:])


def test_a_draft_follows_the_longest_match_and_ends_with_its_source():
    drafter = Drafter([[5, 6, 7, 8, 9], [7, 4, 4], []])
    for token in (6, 7):
        drafter.append(token)
    assert drafter.guess(9)[0] == [8, 9]


def test_nothing_is_drafted_where_the_reply_could_change(model):
    assert drafting.can_draft(model.reader)
    hooked = copy.deepcopy(model)
    hooked.decoder.model.norm.register_forward_hook(lambda *_: None)
    hooked.reader.refresh()
    halved = tiny.PicCompressorModel(tiny.PicCompressorConfig(), tiny.make_decoder().bfloat16(), model.tokenizer)
    assert not any(drafting.can_draft(other.reader) for other in (hooked, halved))


def test_a_hook_on_the_model_sees_every_step(model):
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(1)):
        model.generate(torch.tensor([[9, 40]]), max_new_tokens=4, min_new_tokens=4)
    assert len(calls) == 4


@pytest.mark.parametrize("instruction", [None, "Be brief."])
def test_a_memorys_next_question_skips_the_task_prompt_until_anything_changes(base, instruction):
    model = adapt(tiny.make_model(base))
    memory = model.compress(tiny.text(30))

    def ask(context):
        before = model.reader.layer_passes
        answer = model.ask("Who?", context, 3, instruction, decline=False, draft=False)
        return answer.log_probability, model.reader.layer_passes - before

    for weight in (model.answer_adapter.up[0], model.prompt):
        ask(memory)
        weight.data.mul_(2)
        (first, _), (second, skipping), (expected, reading) = ask(memory), ask(memory), ask(copy.copy(memory))
        assert [first, second] == pytest.approx([expected] * 2, abs=1e-4) and skipping < reading
    ask(memory)
    assert ask(["a", memory])[0] == pytest.approx(ask(["a", copy.copy(memory)])[0], abs=1e-4)
