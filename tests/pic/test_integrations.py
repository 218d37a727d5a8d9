"""LangChain's standard suites, and what is particular to memories in each library."""

import asyncio

import pytest
import torch
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_tests import integration_tests, unit_tests
from llama_index.core.llms import ChatMessage
from llama_index.core.query_engine import RetrieverQueryEngine
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

from pic_compressor import MemoryStore
from pic_compressor.integrations import langchain, llama_index
from pic_compressor.integrations.lm_eval import PicLM

from . import tiny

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


class TestChatIntegration(ChatSuite, integration_tests.ChatModelIntegrationTests):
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
    assert message.usage_metadata["input_token_details"]["cache_read"] == first.num_tokens + second.num_tokens


def test_langchain_caches_long_content_reads_tool_messages_and_refuses_the_rest(pic):
    chat = langchain.ChatPic(model=pic, max_tokens=8)
    call = AIMessage("", tool_calls=[{"name": "look", "args": {"at": "mill"}, "id": "1"}])
    turns = [HumanMessage("Who?"), call, ToolMessage(LONG, tool_call_id="1"), HumanMessage("Well?")]
    assert [chat.invoke(turns).usage_metadata["input_token_details"]["cache_read"] > 0 for _ in "12"] == [False, True]
    assert chat.invoke(LONG, ratio=1).content == reply(pic, LONG)
    with pytest.raises(ValueError, match="image_url"):
        chat.invoke([HumanMessage([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}])])
    with pytest.raises(ValueError, match="temprature"):
        langchain.ChatPic(model=pic, temprature=1)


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
    ((_, memory),) = opened[-1]
    assert torch.equal(memory.slots, store.get("doc2").slots)


def requests(*arguments):
    return [Instance("loglikelihood", {}, own, index) for index, own in enumerate(arguments)]


def test_lm_eval_at_ratio_one_scores_as_the_plain_decoder(pic, checkpoint):
    lm, context, ending = PicLM(pic, ratio=1), pic.layout.ids(LONG), pic.layout.ids(" mill was")

    def score(before, ids):
        logprobs = pic.decoder(torch.tensor([before + ids])).logits[0, len(before) - 1 : -1].log_softmax(-1)
        return pytest.approx(float(logprobs[range(len(ids)), ids].sum()), abs=1e-3)

    assert (
        lm.loglikelihood(requests((LONG, " mill was"), (LONG + " ", "mill was")))
        == [(score(context, ending), False)] * 2
    )
    assert lm.loglikelihood_rolling(requests((LONG,))) == [score([pic.tokenizer.eos_token_id], context)]
    written = pic.layout.text(
        pic.decoder.generate(torch.tensor([context]), max_new_tokens=9)[0, len(context) :].tolist()
    )
    options = [{"until": until, "max_gen_toks": 9, "do_sample": False} for until in ([], written[-1])]
    assert lm.generate_until(requests(*((LONG, own) for own in options))) == [
        written,
        written.partition(written[-1])[0],
    ]
    assert get_model("pic").create_from_arg_string(f"pretrained={checkpoint},ratio=8", {"batch_size": 1}).ratio == 8


def test_lm_eval_reads_the_long_part_as_memory_and_cuts_nothing(pic):
    lm, ids = PicLM(pic), pic.layout.ids(" mill")
    prompt = torch.tensor([pic.layout.ids("Who?") + ids])
    logprobs = pic(prompt, memory=pic.compress(LONG + "\n\n")).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
    ((score, _),) = lm.loglikelihood(requests((LONG + "\n\nWho?", " mill")))
    assert score == pytest.approx(float(logprobs[range(len(ids)), ids].sum()), abs=1e-3)
    with pytest.raises(ValueError, match="window"):
        PicLM(pic, ratio=1).loglikelihood(requests((tiny.text(3000), " mill")))
