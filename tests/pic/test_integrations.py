"""LangChain's standard suites, and what is particular to memories in each library."""

import asyncio
import json

import pytest
import torch
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_tests import integration_tests, unit_tests
from llama_index.core.llms import ChatMessage
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.response_synthesizers import CompactAndRefine
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

from pic_compressor import MemoryStore
from pic_compressor.integrations import langchain, llama_index
from pic_compressor.integrations.lm_eval import PicLM

from . import tiny
from .serving import script, tool_model

LONG = tiny.text(150)
PASSAGES = {f"doc{i}": f"{word} {tiny.text(25, i)} mill" for i, word in enumerate(["zebra", "ferry", "quay", "yak"])}


@pytest.fixture(scope="module")
def pic(tmp_path_factory):
    return tiny.make_model(
        tiny.save_base(tmp_path_factory.mktemp("wide"), max_position_embeddings=2048), segment_size=99
    )


@pytest.fixture(scope="module")
def store(pic):
    own = MemoryStore(None, pic)
    for name, text in PASSAGES.items():
        own.add(name, text)
    return own


def reply(pic, content, count=8):
    inputs = pic.prepare_inputs([{"role": "user", "content": content}])
    return pic.layout.text(pic.generate(**inputs, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :].tolist())


class Suite:
    @pytest.fixture(autouse=True)
    def _models(self, pic, store):
        self.pic, self.store = pic, store


class ChatSuite(Suite):
    chat_model_class = langchain.ChatPic
    standard_chat_model_params = {"temperature": 0, "max_tokens": 12, "stop": []}  # there is no key, or network
    supports_model_override = False

    @property
    def chat_model_params(self):
        return {"model": self.pic}


class TestChatUnit(ChatSuite, unit_tests.ChatModelUnitTests):
    @pytest.fixture
    def benchmark(self):
        return lambda function: function()


def as_the_suite_expects(prompt):
    """No random decoder knows which tool a question needs, so the decoder's part is scripted."""
    turns = prompt.split("<|im_start|>")
    if "Reply in JSON" in prompt:
        return '{"setup": "a", "punchline": "b"}'
    if "<|im_start|>system\n{" not in prompt or turns[-2].startswith("tool"):
        return "Hello."
    calls = {
        "magic_function_no_args": {},
        "magic_function": {"input": 3},
        "greeting_generator": {"answer_style": "Pirate"},
        "my_adder_tool": {"a": 3, "b": 4},
        "unicode_customer": {"customer_name": "你好 こんにちは", "description": "你好"},
        "get_weather": {"location": "San Francisco"},
    }
    name = next(name for name in calls if name in turns[1])
    call = json.dumps({"name": name, "arguments": calls[name]}, ensure_ascii=False)
    return call if prompt.endswith("<tool_call>\n") else f"<tool_call>\n{call}\n</tool_call>"


class TestChatIntegration(ChatSuite, integration_tests.ChatModelIntegrationTests):
    standard_chat_model_params = {"temperature": 0, "max_tokens": 200, "stop": []}
    supports_json_mode = True

    @pytest.fixture(scope="class")
    def caller(self):
        return tool_model()

    @pytest.fixture(autouse=True)
    def _models(self, caller, monkeypatch):
        self.pic = caller
        script(monkeypatch, caller, as_the_suite_expects)

    @pytest.fixture
    def benchmark(self):
        return lambda function: function()


class TestRetriever(Suite, integration_tests.RetrieversIntegrationTests):
    retriever_constructor = langchain.PicRetriever
    retriever_query_example = "mill"

    @property
    def retriever_constructor_params(self):
        return {"store": self.store}


def test_langchain_reads_retrieved_passages_as_their_stored_memories(pic, store):
    found = langchain.PicRetriever(store=store, k=2).invoke("zebra or ferry? zebra")
    message = langchain.ChatPic(model=pic, max_tokens=8).invoke(
        f"A: {found[0].page_content} B: {found[1].page_content}?"
    )
    first, second = (store.get(document.metadata["source"]) for document in found)
    assert message.content == reply(pic, ["A: ", first, " B: ", second, "?"])
    assert message.response_metadata["compressed_tokens"] == first.num_tokens + second.num_tokens


def test_langchain_caches_long_content_reads_tool_messages_and_refuses_the_rest(pic):
    chat = langchain.ChatPic(model=pic, max_tokens=8)
    call = AIMessage("", tool_calls=[{"name": "look", "args": {"at": "mill"}, "id": "1"}])
    turns = [HumanMessage("Who?"), call, ToolMessage(LONG, tool_call_id="1"), HumanMessage("Well?")]
    assert [chat.invoke(turns).usage_metadata["input_token_details"]["cache_read"] > 99 for _ in "12"] == [False, True]
    assert chat.invoke(LONG, ratio=1).content == reply(pic, LONG)
    with pytest.raises(ValueError, match="image_url"):
        chat.invoke([HumanMessage([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}])])
    with pytest.raises(ValueError, match="temprature"):
        langchain.ChatPic(model=pic, temprature=1)


def test_structured_output_that_is_cut_short_is_an_error(pic):
    schema = {"title": "Mill", "type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    result = langchain.ChatPic(model=pic, max_tokens=10).with_structured_output(schema, include_raw=True).invoke("?")
    assert result["parsed"] is None and "max_tokens" in str(result["parsing_error"])


def test_both_frameworks_answer_from_a_store_as_it_does_itself(pic):
    store, question = MemoryStore(None, pic, min_confidence=0), "Where is the ferry?"
    store.add("ferry", "The ferry goes to Bergen.")
    expected = store.ask(question)
    message = langchain.ChatPic(model=pic, store=store).invoke(question)
    response = llama_index.PicLLM(pic, store=store).complete(question)
    assert message.content == response.text == expected.text and not expected.declined
    assert message.response_metadata["quote"]["text"] == response.additional_kwargs["quote"]["text"]


def test_llama_index_at_ratio_one_reads_every_pack_of_numbers_or_fails_aloud(pic, monkeypatch):
    llm, prompts = llama_index.PicLLM(pic, ratio=1, max_tokens=4), []
    script(monkeypatch, pic, lambda prompt: prompts.append(prompt) or "x")
    numbers = [str(10**8 + 7919 * number) for number in range(300)]
    CompactAndRefine(llm=llm).get_response("Which?", [" ".join(numbers)])
    assert all(number in "".join(prompts) for number in numbers)
    with pytest.raises(OverflowError, match="prompt is too long"):
        CompactAndRefine(llm=llm).get_response("Which?", [("=" * 64 + " ") * 100])


def test_every_llama_index_call_gives_the_same_reply(pic):
    llm, messages = llama_index.PicLLM(pic, max_tokens=8), [ChatMessage("the mill")]

    async def waited():
        chunks = [
            [r.delta async for r in await call]
            for call in (llm.astream_chat(messages), llm.astream_complete("the mill"))
        ]
        return [
            (await llm.achat(messages)).message.content,
            (await llm.acomplete("the mill")).text,
            *map("".join, chunks),
        ]

    streams = [
        "".join(r.delta for r in stream) for stream in (llm.stream_chat(messages), llm.stream_complete("the mill"))
    ]
    texts = [llm.chat(messages).message.content, llm.complete("the mill").text, *streams, *asyncio.run(waited())]
    assert texts == [reply(pic, "the mill")] * 8


def test_a_llama_index_query_engine_reads_stored_memories(pic, store, monkeypatch):
    opened, original = [], pic.reader.open
    engine = RetrieverQueryEngine.from_args(
        llama_index.PicRetriever(store, 1), llm=llama_index.PicLLM(pic, max_tokens=4)
    )
    monkeypatch.setattr(pic.reader, "open", lambda rows: (opened.extend(rows), original(rows))[1])
    assert [source.node.ref_doc_id for source in engine.query("quay?").source_nodes] == ["doc2"]
    (memory,) = (memory for _, memory in opened[-1] if len(memory) < memory.num_tokens)
    assert torch.equal(memory.slots, store.get("doc2").slots)


def requests(*arguments):
    return [Instance("loglikelihood", {}, own, index) for index, own in enumerate(arguments)]


@pytest.mark.parametrize("kind", ["checkpoint", "base"])
def test_lm_eval_at_ratio_one_is_the_stock_model_with_its_arguments(request, base, kind):
    arguments = "dtype=float32,trust_remote_code=False,add_bos_token=False,attn_implementation=eager,revision=main"
    given = {"batch_size": 2, "device": "cpu"}
    lm = get_model("pic").create_from_arg_string(
        f"pretrained={request.getfixturevalue(kind)},ratio=1,{arguments}", given
    )
    stock = HFLM.create_from_arg_string(f"pretrained={base},{arguments}", given)
    texts = requests((tiny.text(700),), ("mill",))
    assert lm.loglikelihood_rolling(texts) == pytest.approx(stock.loglikelihood_rolling(texts))
    chat = [{"role": "user", "content": LONG}]
    assert lm.apply_chat_template(chat) == stock.apply_chat_template(chat) and lm.tokenizer_name
    with pytest.raises(ValueError, match="window"):
        lm.loglikelihood(requests((tiny.text(700), " mill")))


def test_lm_eval_scores_and_continues_short_prompts_as_the_stock_model_at_any_ratio(pic):
    lm, stock = PicLM(pic, ratio=8), PicLM(pic, ratio=1)
    context = lm.apply_chat_template([{"role": "user", "content": tiny.text(20)}])
    scored = requests((context, "mill was"), (context, "a"), ("", "mill"))
    assert [score for score, _ in lm.loglikelihood(scored)] == pytest.approx(
        [s for s, _ in stock.loglikelihood(scored)], abs=1e-3
    )
    texts = requests((LONG,))
    assert lm.loglikelihood_rolling(texts) == pytest.approx(stock.loglikelihood_rolling(texts), abs=1e-2)
    asked = requests(*((context, {"until": until, "max_gen_toks": 9, "do_sample": False}) for until in ([], ["e"])))
    assert lm.generate_until(asked) == stock.generate_until(asked)


def test_lm_eval_reads_the_long_part_as_memory(pic):
    lm, ids = PicLM(pic), pic.layout.ids(" mill")
    prompt = torch.tensor([pic.layout.ids("Who?") + ids])
    logprobs = pic(prompt, memory=pic.compress(LONG + "\n\n")).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
    ((score, _),) = lm.loglikelihood(requests((LONG + "\n\nWho?", " mill")))
    assert score == pytest.approx(float(logprobs[range(len(ids)), ids].sum()), abs=1e-3)
