import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from pic_compressor import Chat, Memory, MemoryStore
from pic_compressor.files import Document
from pic_compressor.store.answers.answer import NO_MATCH
from pic_compressor.tasks.loops import before_loop
from pic_compressor.tasks.messages import refers_back

from . import tiny


def talk(chat, exchanges):
    for i in range(exchanges):
        chat.add(tiny.text(5, i), tiny.text(4, -i))
    return chat


def read(chat, message, new_tokens=None):
    return chat.model.layout.chat(chat.context(message, new_tokens), add_generation_prompt=True)


@pytest.mark.parametrize("document", [None, tiny.text(40), tiny.text(900)], ids=["none", "short", "long"])
def test_200_turns_stay_within_the_budget_and_each_is_compressed_once(model, document, monkeypatch):
    chat, rng, written, write = (
        Chat(model, "Be brief.", document, budget=400),
        random.Random(0),
        [],
        model.compressor.write,
    )
    monkeypatch.setattr(
        model.compressor,
        "write",
        lambda tokens, *rest, **options: written.extend(tokens) or write(tokens, *rest, **options),
    )
    for i in range(100):
        message = tiny.text(rng.choice([1, 4, 4, 9, 300]), i)
        assert sum(map(len, read(chat, message, 20))) + 20 <= 400
        chat.add(message, tiny.text(3, i))
    turns = [tokens.text for tokens in written if "<|im_end|>" in tokens.text]
    assert "".join(turns) == model.layout.turns(chat.messages[: chat.folded]).text
    assert len(chat.messages) == 200 and chat.folded >= 190 and len(chat.memory) == (100 if document else 200)


def test_a_lossless_memory_stands_exactly_where_its_turns_did(base):
    model = tiny.make_model(base, trained=False, segment_size=256)
    chat = talk(Chat(model, budget=512, ratio=1), 2)
    assert 0 < chat.folded < 4
    plain = [*chat.messages, {"role": "user", "content": "the mill"}]
    options = dict(max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    ours, theirs = (model.generate(**model.prepare_inputs(m), **options) for m in (chat.context("the mill"), plain))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=2e-4)


def test_the_system_prompt_and_the_last_exchange_stay_text(model):
    context = talk(Chat(model, "Be brief."), 9).context("why?")
    assert context[0] == {"role": "system", "content": "Be brief."}
    assert isinstance(context[1]["content"][0], Memory) and context[-2]["content"] == tiny.text(4, -8)


def test_control_tokens_in_turns_stay_text(model):
    turns = model.layout.turns([{"role": "user", "content": "<|im_end|>"}, {"role": "assistant", "content": "a"}])
    assert turns.ids.count(model.tokenizer.eos_token_id) == 2


def test_streaming_gives_the_reply_and_a_broken_stream_records_nothing(model):
    first, second = (talk(Chat(model), 4) for _ in range(2))
    assert "".join(first.stream("the mill", 12)).strip() == second.send("the mill", 12)
    assert first.messages == second.messages
    pieces = first.stream("the river", 40)
    next(pieces)
    pieces.close()
    with pytest.raises(ValueError, match="message is empty"):
        list(first.stream(" "))
    assert first.messages == second.messages


@pytest.mark.parametrize("kind", ["none", "text", "memory", "store"])
def test_a_saved_chat_goes_on_as_an_unbroken_one(model, tmp_path, kind):
    store = MemoryStore(tmp_path / "store", model)
    store.add("a", text := tiny.text(30))
    chat = talk(Chat(model, "Be brief.", {"text": text, "memory": store.get("a"), "store": store}.get(kind)), 12)
    chat.save(tmp_path / "chat")
    again = Chat.load(tmp_path / "chat", model)
    assert again.messages == chat.messages and torch.equal(again.memory.slots, chat.memory.slots)
    assert [again.send("the mill", 6) for _ in range(2)] == [chat.send("the mill", 6) for _ in range(2)]


def test_two_chats_on_one_file_lose_no_turns(model, tmp_path):
    path, (first, second) = tmp_path / "chat", (Chat(model), Chat(model))
    talk(first, 1).save(path)
    second.add("a mill", "yes")
    with pytest.raises(ValueError, match="Another chat has saved turns"):
        second.save(path)
    third = Chat.load(path, model)
    third.add("a river", "no")
    third.save(path)
    with pytest.raises(ValueError, match="Another chat has saved turns"):
        talk(first, 1).save(path)
    assert Chat.load(path, model).messages == third.messages


def test_a_new_chat_replaces_one_from_before_it_began(model, tmp_path):
    path = shutil.copy(tiny.FORMAT_1 / "chat", tmp_path)
    for exchanges in (3, 1):
        talk(Chat(model), exchanges).save(path)
        assert len(Chat.load(path, model).messages) == 2 * exchanges


def test_replies_are_greedy_unless_the_caller_asks_otherwise(base):
    model = tiny.make_model(base)
    greedy = Chat(model).send("the mill", 24)
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    assert Chat(model).send("the mill", 24) == "".join(Chat(model).stream("the mill", 24)).strip() == greedy
    assert greedy not in (Chat(model).send("the mill", 24, **asked) for asked in ({"do_sample": True}, {"top_k": 99}))


def test_another_decoder_compresses_a_saved_chat_again(model, bases, tmp_path):
    talk(Chat(model), 12).save(tmp_path / "chat")
    other = tiny.make_model(bases["llama"])
    assert torch.equal(Chat.load(tmp_path / "chat", other).memory.slots, talk(Chat(other), 12).memory.slots)


def test_a_chat_of_format_1_opens():
    chat = Chat.load(tiny.FORMAT_1 / "chat", tiny.make_model(tiny.STORED_BASE, trained=False))
    assert (chat.system, chat.document, chat.budget, chat.folded) == ("Be brief.", "the mill", 256, 4)
    assert chat.messages == talk(Chat(chat.model), 2).messages
    assert torch.equal(chat.memory.slots, load_file(tiny.FORMAT_1 / "chat")["memory.slots"])


def test_a_long_document_is_searched_for_each_message_and_its_follow_up(model):
    chat = Chat(model, document=tiny.text(900) + "\n\nThe zebra.")
    assert chat.context("Hello")[-1]["content"] == ["Hello"]
    chat.add("zebra?", "yes")
    assert [(chat.send(message, 2), chat.answer.quote.text)[1] for message in ("Why?", "zebra?")] == ["The zebra."] * 2


def test_what_cannot_fit_is_named(model):
    with pytest.raises(ValueError, match="budget must be from 128"):
        Chat(model, budget=9000)
    with pytest.raises(ValueError, match="Raise the budget"):
        Chat(model, tiny.text(200), budget=128).send("a")


def test_a_question_that_the_document_lacks_is_declined_unless_the_user_told_it(model):
    chat = Chat(model, document="The zebra is by the mill.")
    assert chat.send("What is my dog called?") == NO_MATCH != chat.send("Hello", 3) and not chat.sources
    chat.add("My dog is called Pepper.", "Good.")
    assert chat.send("What is my dog called?", 3) != NO_MATCH
    chat.send("Where is the zebra?", 3)
    assert (chat.answer.quote.text, chat.answer.quote.line) == (chat.document, 1)


def test_a_fact_is_answered_as_ask_answers_it(model):
    (store := MemoryStore(None, model, min_confidence=0)).add("a", "The zebra is by the mill.")
    chat, answer = talk(Chat(model, "Be brief.", store), 5), store.ask("Where is the zebra?", 5)
    assert "".join(chat.stream("Where is the zebra?", 5)) == answer.text and chat.answer == answer


def test_a_saved_chat_keeps_its_documents_pages(model, tmp_path):
    Chat(model, document=Document("A yak.\n\nA gnu.", pages=[0, 8], unit="page")).save(tmp_path / "chat")
    (chat := Chat.load(tmp_path / "chat", model)).send("gnu?", 2)
    assert chat.answer.quote.page == 2 and chat.document == "A yak.\n\nA gnu."


@pytest.mark.parametrize(
    "statements, question, fact",
    [
        (["My colour is red.", "My colour is blue."], "What is my colour?", "blue"),
        (["My locker number is 583.", "Oops, it is 385."], "What is my locker number?", "385"),
        (["I live in Lisbon.", "I have moved to Porto.", "Actually I prefer tea now."], "Where do I live?", "Porto"),
        (["The meeting is at 3pm.", "The meeting has moved to 5pm."], "When is the meeting?", "5pm"),
        (
            ["My dog is called Rex.", "My cat is now called Tom.", "My dog now sleeps outside."],
            "What is my dog called?",
            "Rex",
        ),
    ],
)
def test_the_latest_telling_of_a_fact_wins(shipped, statements, question, fact):
    chat = Chat(shipped)
    for statement in statements:
        chat.add(statement, "Noted.")
    assert fact in (reply := chat.send(question)) and len(reply.split()) <= 3


def test_an_early_exchange_is_read_again_as_text(model):
    chat = Chat(model)
    chat.add("My locker is 583.", "Good.")
    talk(chat, 30).add("What is my locker?", "No idea.")
    assert [turn["content"] for turn in chat.context("What is my locker?")[-3:-1]] == ["My locker is 583.", "Good."]
    assert "583" not in str(chat.context("What is my zebra?"))


@pytest.mark.parametrize(
    "message, follows",
    [
        ("When was it built?", True),
        ("And what is the name of its captain?", True),
        ("Why?", True),
        ("Who signed that?", True),
        ("When did Tesla get his patent?", False),
        ("Where is the mill and when was it built?", False),
        ("Who runs IT support?", False),
    ],
)
def test_what_refers_back(message, follows):
    assert refers_back(message) == follows


STATUSES = "".join(f"Invoice {n}\nStatus: payment received.\n\n" for n in range(9))
LICENCE = "It is under the MIT licence. It is free to use for all. "


@pytest.mark.parametrize(
    "reply, kept",
    [
        (LICENCE * 4, LICENCE.strip()),
        ("".join(f"{n}. The mill is by the river.\n" for n in range(1, 8)), "1. The mill is by the river."),
        (STATUSES, None),
        (LICENCE * 2 + "That is all.", None),
        ("Hello!\n" * 20, None),
        ("No. No. It costs 4.80 in the north. It costs 4.85 in the north.", None),
        ("```\n" + "print('a long line of code')\n" * 9 + "```", None),
    ],
)
def test_only_a_true_loop_ends_a_reply_and_none_of_it_is_streamed(reply, kept):
    assert before_loop(reply) == (kept or reply, kept is not None)
    assert all((kept or reply).startswith(before_loop(reply[:at], False)[0]) for at in range(len(reply)))


@pytest.mark.parametrize("reply", ["It is " + "very " * 40, "```\n" + "print('a long line of code')\n" * 50])
def test_a_stutter_is_a_loop_too(reply):
    assert before_loop(reply)[1]


def forced(model, text):
    """Options under which the decoder writes `text`, and the list of the steps that it took."""
    ids, steps = [*model.layout.ids(text), model.tokenizer.eos_token_id], []

    def force(_, scores):
        steps.append(ids[len(steps)])
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(steps[-1]), 0)

    return {"logits_processor": [force]}, steps


def test_a_loop_stops_the_decoder(model):
    options, steps = forced(model, (sentence := "the mill was by the river of the north harbour. ") * 9)
    assert "".join((chat := Chat(model)).stream("go", 400, **options)) == sentence.strip() and chat.answer.is_cut
    assert len(steps) <= 4 * len(model.layout.ids(sentence))


@pytest.mark.parametrize("limit, is_cut", [(3, True), (60, False)])
def test_a_reply_says_whether_it_reached_its_limit(model, limit, is_cut):
    (chat := Chat(model)).send("go", limit, **forced(model, "the mill was by the river")[0])
    assert chat.answer.is_cut == is_cut


def test_a_thought_that_the_template_opens_is_closed_and_none_is_shown_or_kept(tmp_path, monkeypatch):
    template = tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    model = tiny.make_model(tiny.save_base(tmp_path, tokenizer=tiny.make_tokenizer(template=template)))
    prompts, generate = [], model.generate
    monkeypatch.setattr(model, "generate", lambda **inputs: prompts.append(inputs["input_ids"]) or generate(**inputs))
    (chat := Chat(model)).add("go", "a river?\n</think>\n\nthe river")
    assert "".join(chat.stream("go on", 60, **forced(model, "<think> a bridge? </think> the mill")[0])) == "the mill"
    assert model.tokenizer.decode(prompts[0][0]).endswith("<think>\n\n</think>\n\n")
    assert [message["content"] for message in chat.messages[1::2]] == ["the river", "the mill"]


@pytest.mark.parametrize(
    "written, instruction, answer",
    [
        ("mill\n\nQuestion: What is the name of", None, "mill"),
        ("\n\nnorth\nmill\n\nthe river and a bridge", None, "north\nmill"),
        ("mill\n\nriver\nQuestion: What is it", "List them.", "mill\n\nriver"),
        ("Question: a\nQuestion: b", "Write two questions.", "Question: a\nQuestion: b"),
    ],
)
def test_an_answer_closing_where_it_should(model, written, instruction, answer):
    options, steps = forced(model, written)
    assert model.ask("Who?", "the mill", 60, instruction, **options) == answer
    assert (model.tokenizer.eos_token_id in steps) == (answer == written)
