"""What is read once, what stays text, and what becomes memory."""

import json
import random

import pytest

from pic_compressor.engine.blocks import Role
from pic_compressor.engine.chats import ChatRequest, Chats
from pic_compressor.engine.contents import ContentCache
from pic_compressor.engine.planning import PromptTooLong, plan
from pic_compressor.engine.replies import Update
from pic_compressor.engine.sampling import Sampling
from pic_compressor.engine.scheduler import Engine
from pic_compressor.engine.structure import stretches

from . import families, tiny

CODE = "\n\n".join(f"def mill_{i}(river):\n    north = {i}\n\n    return river + north" for i in range(4))
TABLE = "\n".join(f"| mill | {i} | river |" for i in range(12))
JSON = json.dumps([{"mill": i, "river": "Tessel"} for i in range(9)])
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}


@pytest.fixture(scope="module")
def pic(base):
    return tiny.make_model(base)


class Talker:
    def __init__(self, model, budget=10**9):
        self.model, self.chats, self.engine, self.cache = model, Chats(model), Engine(model), ContentCache(budget)

    def send(self, messages, ratio=None, max_tokens=6, **sampling):
        """The job, and the reply."""
        request = ChatRequest(messages, Sampling(max_tokens=max_tokens, top_logprobs=0, **sampling), ratio)
        job = self.chats.job(request, self.cache)
        return job, Update.join(list(self.engine.updates(job)))

    def parts(self, messages, ratio=None):
        prompt = self.chats.job(ChatRequest(messages, ratio=ratio), self.cache).prompt
        return plan(self.model, prompt, self.cache, 8).parts


def turn(role, content):
    return {"role": role, "content": content}


def logprobs(reply):
    return pytest.approx([scored.logprob for scored in reply.scored], abs=2e-4)


def test_a_system_prompt_and_earlier_turns_are_read_once_and_change_no_reply(pic):
    talker, system = Talker(pic), turn("system", tiny.text(120))
    first, _ = talker.send([system, turn("user", "Who?")])
    messages = [system, turn("user", "When was it?")]
    assert first.cached_tokens == 0
    for number in range(3):
        job, reply = talker.send(messages, logit_bias={pic.layout.ids(" mill")[0]: 100})
        assert job.prompt.ids == pic.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert job.prompt.num_tokens - job.cached_tokens < 35 and job.compressed_tokens == 0
        cold = Talker(pic).send(messages, logit_bias={pic.layout.ids(" mill")[0]: 100})[1]
        assert [scored.logprob for scored in cold.scored] == logprobs(reply)
        messages = [*messages, turn("assistant", reply.text), turn("user", f"and {number}?")]
    assert talker.cache.nbytes < 1.5 * job.prompt.num_tokens * 384 * 1.3  # one copy, of 384 bytes a token


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "gpt2"])
def test_decoders_with_other_layers_go_on_from_their_cache_as_if_they_read_everything(family, monkeypatch):
    monkeypatch.setattr("pic_compressor.engine.jobs.EDITED_TOKENS", 64)
    model, rng, messages = families.make(family), random.Random(0), []
    talker = Talker(model)

    def compare(messages, ratio=None):
        job, reply = talker.send(messages, ratio, max_tokens=3)
        assert job.prompt.num_tokens < model.window - 3
        assert [scored.logprob for scored in Talker(model).send(messages, ratio, 3)[1].scored] == logprobs(reply)
        return job

    for number in range(5):
        job = compare(messages := [*messages, turn("user", tiny.text(rng.choice([4, 25]), number))])
        messages.append(turn("assistant", "north"))
    assert job.cached_tokens > job.prompt.num_tokens / 2
    assert family == "gpt2" or not all(span.has_end for span in talker.cache.prefix(job.prompt.content, True))
    for edited in (3, 1):
        compare([*messages[: 2 * edited], turn("user", "Who?")])
    for rest in ([tiny.text(75), "Who?"], ["When?"]):
        compare([turn("system", tiny.text(50)), turn("user", rest)], ratio=4)


def test_a_long_conversation_keeps_few_recurrent_states():
    talker, messages = Talker(families.make("qwen3_5_text")), []
    for number in range(14):
        job, _ = talker.send(messages := [*messages, turn("user", tiny.text(40, number))], max_tokens=1)
        messages.append(turn("assistant", "north"))
    assert job.compressed_tokens and job.prompt.num_tokens - job.cached_tokens < 300
    spans = talker.cache.prefix(job.prompt.content, faithful=False)
    assert sum(span.has_end for span in spans) <= 5 < len(spans) / 2


def test_a_long_conversation_goes_on_and_ages_without_a_token_being_read_again(pic, monkeypatch):
    talker, messages, read, counts = Talker(pic), [turn("system", "Be brief.")], pic.reader.read, []
    monkeypatch.setattr(pic.reader, "read", lambda c, rows, **k: (counts.append(len(rows[0])), read(c, rows, **k))[1])
    monkeypatch.setattr(pic.compressor, "read_segments", None)
    for number in range(30):
        messages.append(turn("user", tiny.text(40, number)))
        job, reply = talker.send(messages, logit_bias={pic.layout.ids(" mill")[0]: 100})
        messages.append(turn("assistant", reply.text))
    assert job.prompt.num_tokens > 5 * pic.window and sum(counts) <= job.prompt.num_tokens + 6
    parts = talker.parts(messages[:-1])
    ratios = [part.block.num_tokens / part.slots for part in parts if part.block.num_tokens > 50]
    assert ratios[1] > 10 and any(3 < ratio < 5 for ratio in ratios) and ratios[-1] == 1
    assert job.compressed_tokens == sum(part.block.num_tokens for part in parts if not part.is_text)
    with pytest.raises(PromptTooLong, match="prompt is too long"):
        talker.send(messages[:-1], ratio=1)


def test_conversations_that_outgrow_the_cache_stay_in_it_and_ratio_one_is_still_exact(tmp_path):
    pic = tiny.make_model(tiny.save_base(tmp_path, max_position_embeddings=4096, head_dim=32))
    talker, chats = Talker(pic, budget=1300 * 1536), [[] for _ in range(3)]
    for number in range(16):
        for seed, messages in enumerate(chats):
            messages.append(turn("user", tiny.text(60, 100 * seed + number)))
            job, reply = talker.send(messages, logit_bias={pic.layout.ids(" mill")[0]: 100})
            assert job.prompt.num_tokens - job.cached_tokens < len(pic.layout.ids(messages[-1]["content"])) + 30
            assert talker.cache.nbytes <= talker.cache.budget
            messages.append(turn("assistant", reply.text))
    assert job.compressed_tokens > 500 and job.prompt.num_tokens > 1500
    job, reply = talker.send(messages[:-1], ratio=1)
    assert job.compressed_tokens == 0
    assert [scored.logprob for scored in Talker(pic).send(messages[:-1])[1].scored] == logprobs(reply)


@pytest.mark.parametrize("ratio", [None, 4])
@pytest.mark.parametrize(
    "exact", [f"```python\n{CODE}\n```", CODE, TABLE, JSON, json.dumps(json.loads(JSON), indent=1)]
)
def test_what_must_be_exact_is_never_split_and_instructions_stay_text(pic, exact, ratio):
    content = f"Repeat this.\n\n{tiny.text(400)}\n\n{exact}\n\nThen say who opened it."
    parts = Talker(pic).parts([turn("user", content)], ratio)
    assert "".join(part.block.tokens.text for part in parts).count(content) == 1
    assert any(exact in part.block.tokens.text for part in parts) and not all(part.is_text for part in parts)
    text = "".join(part.block.tokens.text for part in parts if part.is_text)
    assert "Repeat this." in text and "Then say who opened it." in text


def test_prose_is_compressed_before_older_code_and_the_latest_result_stays_text(pic):
    messages = [turn("user", "Look."), CALL, turn("tool", TABLE), turn("assistant", tiny.text(100))]
    messages += [turn("user", "Again."), CALL, turn("tool", tiny.text(70, 1))]
    for ratio in (None, 4):
        parts = Talker(pic).parts(messages, ratio)
        text = "".join(part.block.tokens.text for part in parts if part.is_text)
        assert tiny.text(70, 1) in text and tiny.text(100) not in text and (ratio or TABLE in text)
    huge = Talker(pic).parts([*messages[:-1], turn("tool", tiny.text(600))])
    assert any(part.block.role == Role.RESULT and not part.is_text for part in huge)
    with pytest.raises(PromptTooLong, match="instructions"):
        Talker(pic).parts([turn("system", tiny.text(600)), turn("user", "Who?")])


def test_documents_are_the_same_pieces_in_any_order_behind_any_system_prompt(pic):
    talker = Talker(pic)
    a, b, c = ("\n\n".join(tiny.text(110, 10 * i + j) for j in range(2)) + "\n\n" for i in range(3))
    first, _ = talker.send([turn("user", a + b + c + "Who?")], ratio=8)
    second, _ = talker.send([turn("system", "Hi."), turn("user", [c, a, b, "What was by the river?"])], ratio=8)
    assert second.cached_tokens == second.compressed_tokens == first.compressed_tokens > 900


def test_any_chat_is_laid_out_whole_and_runs(pic):
    rng, talker = random.Random(0), Talker(pic, budget=300_000)
    pieces = ["\n\n", "\r\n\r\n", " ", "。长江", "\n\n" + " " * 90, "```", CODE, TABLE, JSON, "<|im_end|>", "user", ""]
    for seed in range(40):
        messages = []
        for _ in range(rng.randint(1, 4)):
            chosen = [rng.choice([rng.choice(pieces), tiny.text(rng.choice([2, 150]), seed)]) for _ in range(3)]
            assert "".join(stretch.text for stretch in stretches("".join(chosen))) == "".join(chosen)
            messages.append(turn(rng.choice(["user", "assistant", "tool"]), "".join(chosen)))
        ratio = rng.choice([None, None, 4])
        job, reply = talker.send(messages, ratio, max_tokens=2)
        assert reply.finish_reason and job.positions < pic.window
        if ratio is None:
            assert job.prompt.ids == pic.layout.chat(messages, add_generation_prompt=True)[0]
        plain = talker.chats.prompter.text(messages[0]["content"] + "?", ratio)
        assert "".join(block.tokens.text for block in plain.blocks).endswith(messages[0]["content"] + "?")


@pytest.mark.parametrize("unit", ["[", "[ ", "{", "`", "``` ", "|", "A. ", " ", "\n", "a,", "\t"])
def test_long_runs_of_one_mark_are_told_apart_in_linear_time(unit):
    text = "A\n" + unit * 100_000 + "x"
    assert "".join(stretch.text for stretch in stretches(text)) == text


def test_the_cache_keeps_to_its_budget_and_drops_the_least_recent(pic):
    cache = ContentCache()
    cache.add_piece("a", pic.compress(tiny.text(30)))
    cache.budget = 2.5 * cache.nbytes
    cache.add_piece("b", pic.compress(tiny.text(30)))
    cache.piece("a")
    cache.add_piece("c", pic.compress(tiny.text(30)))
    cache.add_piece("d", pic.compress(tiny.text(300)))
    assert [cache.piece(name) is not None for name in "abcd"] == [True, False, True, False]


def test_edited_weights_empty_the_cache(base):
    pic, messages = tiny.make_model(base), [turn("user", tiny.text(30))]
    talker = Talker(pic)
    talker.send(messages)
    pic.decoder.model.layers[0].self_attn.o_proj.weight.data[:, 8:] = 0
    assert [talker.send(messages)[0].cached_tokens > 0 for _ in range(2)] == [False, True]
