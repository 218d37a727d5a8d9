"""`serve --engine` and `export --to`, end to end against each real engine that is installed."""

import base64
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from pydantic import BaseModel

from pic_compressor.integrations.engines.connection import Connection
from pic_compressor.integrations.engines.slot_file import MAGIC, UnknownSlot, read_slot
from pic_compressor_cli.__main__ import main

from . import engines, tiny
from .serving import served

TEXTS = [tiny.text(130, seed) for seed in range(8)]  # a file of under 128 tokens is read as text


def file(text):
    data = base64.b64encode(text.encode()).decode()
    return {"type": "file", "file": {"filename": "a.txt", "file_data": f"data:text/plain;base64,{data}"}}


def said(server, text, question="Who?", **options):
    return server.chat([file(text), question], **options).choices[0].message.content


def plain_reply(model, *content, tokens=8):
    inputs = model.export_inputs([{"role": "user", "content": list(content)}])
    ids = model.decoder.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0]
    return model.layout.text(ids[inputs["input_ids"].shape[1] :].tolist())


def expected(model, text, question="Who?"):
    return plain_reply(model, model.compress(text, even=True), "\n" + question)


def failure(server, text=TEXTS[0], **options):
    with pytest.raises(openai.APIStatusError) as caught:
        said(server, text, **options)
    assert "127.0.0.1" not in caught.value.message
    return caught.value.status_code, caught.value.message


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return engines.make_model(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of the same shapes."""
    return engines.make_model(tmp_path_factory.mktemp("other"), seed=1)


@contextmanager
def fronted(model, name, urls, folder, **settings):
    with served(model, engine=name, engine_urls=list(map(str, urls)), engine_folder=str(folder), **settings) as server:
        yield server


@pytest.fixture(scope="module", params=["llama.cpp", "vllm"])
def engine(request, model, tmp_path_factory):
    """llama-server has its defaults, under which it clears idle slots."""
    name, folder = request.param, tmp_path_factory.mktemp("memories")
    start = engines.llama_server if name == "llama.cpp" else engines.vllm_server
    with start(model, folder) as client, fronted(model, name, [client.base_url], folder) as server:
        yield SimpleNamespace(name=name, folder=folder, client=client, url=str(client.base_url), server=server)


def test_replies_are_the_plain_decoders_also_at_once_and_streamed(model, engine):
    wanted = [expected(model, text) for text in TEXTS]
    assert len(set(wanted)) > 4
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: said(engine.server, text), TEXTS * 2)) == wanted * 2
    chunks = engine.server.chat([file(TEXTS[0]), "Who?"], stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted[0]
    assert engine.server.chat("the mill").choices[0].message.content == plain_reply(model, "the mill")
    first, second = model.compress(TEXTS[:2], even=True)
    reply = engine.server.chat([file(TEXTS[0]), "and", file(TEXTS[1]), "Who?"])
    assert reply.choices[0].message.content == plain_reply(model, first, "\nand\n", second, "\nWho?")


def test_a_memory_is_kept_for_other_questions_and_for_a_new_server(model, engine, monkeypatch):
    text, options = tiny.text(130, 20), {"extra_body": {"ratio": 1.25}}  # more than one of vLLM's blocks
    tokens, wanted = len(model.layout.ids(text)), plain_reply(model, model.compress(text, 1.25, even=True), "\nWhy?")
    usage = engine.server.chat([file(text), "Who?"], **options).usage
    assert usage.completion_tokens == 8
    assert (usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens_details.compressed_tokens) == (0, tokens)
    with fronted(model, engine.name, [engine.url], engine.folder) as server:
        monkeypatch.setattr(model, "compress", None)
        reply = server.chat([file(text), "Why?"], **options)
    assert reply.choices[0].message.content == wanted and reply.usage.prompt_tokens_details.cached_tokens > tokens


def test_a_removed_or_damaged_file_is_made_again(model, engine):
    for spoil in (Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:999])):
        said(engine.server, TEXTS[0])
        said(engine.server, TEXTS[1])
        for path in engine.folder.glob("pic-*"):
            spoil(path)
        assert said(engine.server, TEXTS[0]) == expected(model, TEXTS[0])


def test_sampling_stops_and_logprobs(model, engine):
    def sampled(seed):
        reply = engine.server.chat([file(TEXTS[0]), "Who?"], temperature=1, seed=seed, n=2)
        return [choice.message.content for choice in reply.choices]

    assert sampled(1) == sampled(1) and len({*sampled(1), *sampled(2)}) == 4
    whole = expected(model, TEXTS[0])
    assert said(engine.server, TEXTS[0], stop=whole[4:6]) == whole[: whole.index(whole[4:6])]
    (ended,) = engine.server.chat("the mill", logit_bias={model.tokenizer.eos_token_id: 100}).choices
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    (choice,) = engine.server.chat([file(TEXTS[0]), "Who?"], logprobs=True, top_logprobs=3).choices
    inputs = model.prepare_inputs([{"role": "user", "content": [model.compress(TEXTS[0], even=True), "\nWho?"]}])
    top = model(**inputs).logits[0, -1].log_softmax(0).topk(3).values.tolist()
    assert [entry.logprob for entry in choice.logprobs.content[0].top_logprobs] == pytest.approx(top, abs=0.05)
    assert choice.finish_reason == "length" and len(choice.logprobs.content) == 8


def test_schemas_and_forced_tools_hold_with_characters_of_several_tokens(engine):
    class Place(BaseModel, extra="forbid"):
        is_north: bool

    class Trip(BaseModel):
        place: Place

    word = "é😀\u2028x"
    schema = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"const": word}}}
    assert json.loads(said(engine.server, TEXTS[0], response_format=schema, max_tokens=60)) == word
    tools = [{"type": "function", "function": {"name": "go", "parameters": Trip.model_json_schema()}}]
    options = dict(tools=tools, tool_choice="required", max_tokens=150)
    message = engine.server.chat("Go", **options).choices[0].message
    assert message.tool_calls, message.content
    (call,) = message.tool_calls
    assert call.function.name == "go" and Trip.model_validate_json(call.function.arguments)


def test_an_engine_of_another_model_or_folder_gives_a_502(model, other, engine, tmp_path):
    with fronted(other, engine.name, [engine.url], engine.folder) as server:
        status, message = failure(server)
        assert status == 502 and "another model" in message
    with fronted(model, engine.name, [engine.url], tmp_path) as server:
        status, message = failure(server)
        assert status == 502 and "--engine-folder" in message
    with fronted(model, {"vllm": "llama.cpp", "llama.cpp": "vllm"}[engine.name], [engine.url], tmp_path) as server:
        assert failure(server)[0] == 502


def test_an_exported_request_is_answered_and_a_missing_memory_is_noticed(model, engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("pic")
    Path("a.txt").write_text(TEXTS[2])
    command = f"export a.txt Who? --model pic --to {engine.name} --engine-url {engine.url} --max-new-tokens 8".split()
    assert [main([*command, "--engine-folder", str(engine.folder)]) for _ in range(2)] == [0, 0]
    body, wanted = json.loads(Path("request.json").read_text()), expected(model, TEXTS[2], "\nWho?")
    if engine.name == "llama.cpp":
        assert engine.client.post("/completion", json=body).json()["timings"]["cache_n"] < body["expected_cache_n"]
        engine.client.post("/slots/0?action=restore", json=body).raise_for_status()
        reply = engine.client.post("/completion", json=body).json()
        assert (reply["content"], reply["timings"]["cache_n"]) == (wanted, body["expected_cache_n"])
    else:
        assert engine.client.post("/v1/completions", json=body | {"prompt_logprobs": 1}).status_code == 500
        assert engine.client.post("/v1/completions", json=body).json()["choices"][0]["text"] == wanted
        (engine.folder / f"{body['cache_salt']}.safetensors").unlink()
        assert engine.client.post("/v1/completions", json=body).status_code == 500
    model.compress(TEXTS[2]).save("a.txt.memory")
    assert main([command[0], "a.txt.memory", *command[2:], "--engine-folder", str(engine.folder)]) == 1
    assert "even=True" in capsys.readouterr().err
    assert main([*command, "-o", "a.txt"]) == 1 and Path("a.txt").read_text() == TEXTS[2]


def test_llama_cpp_never_answers_from_a_lost_slot_or_another_keys(tmp_path, monkeypatch):
    """Its keys are in halves here, its values transposed, and each slot has a cache of its own."""
    model = engines.make_model(tmp_path / "qwen3", "qwen3")
    wanted, flags = expected(model, TEXTS[0]), ["--parallel", "2", "--ctx-size", "1024", "--flash-attn", "off"]
    with (
        engines.llama_server(model, tmp_path, *flags) as client,
        fronted(model, "llama.cpp", [client.base_url], tmp_path, api_keys=["first", "second"]) as server,
    ):

        def cached(content, key):
            return server.chat(content, key=key).usage.prompt_tokens_details.cached_tokens

        def erase():
            for slot in range(2):
                client.post(f"/slots/{slot}?action=erase").raise_for_status()

        for content in (TEXTS[1], [file(TEXTS[1]), "Who?"]):
            assert cached(content, "first") == 0 and cached(content, "first") > 70
            assert cached(content, "second") == 0
            erase()
        assert said(server, TEXTS[0]) == wanted
        erase()
        assert said(server, TEXTS[0]) == wanted

        events = Connection.events

        def events_after_erasing(connection, path, body):
            if "trial" not in body["filename"]:
                erase()
            return events(connection, path, body)

        with monkeypatch.context() as patch:
            patch.setattr(Connection, "events", events_after_erasing)
            status, message = failure(server, stream=True)
            assert status == 502 and "lost the memory" in message
        assert said(server, TEXTS[0]) == wanted


@pytest.mark.parametrize("saves, flags, hint", [(False, [], "--slot-save-path"), (True, ["-ctk", "q8_0"], "quantises")])
def test_llama_cpp_with_the_wrong_flags_gives_a_502_that_names_them(model, tmp_path, saves, flags, hint):
    with (
        engines.llama_server(model, saves and tmp_path, *flags) as client,
        fronted(model, "llama.cpp", [client.base_url], tmp_path) as server,
    ):
        status, message = failure(server)
    assert status == 502 and hint in message


@pytest.mark.parametrize(
    "data, reason",
    [
        (MAGIC + struct.pack("<2I", 9, 0), "version 9"),
        (b"GGUF" + bytes(99), "layout"),
        (MAGIC + b"\2" + bytes(9), "layout"),
    ],
)
def test_an_unknown_slot_is_refused(data, reason):
    with pytest.raises(UnknownSlot, match=reason):
        read_slot(BytesIO(data))


def test_mlx_answers_from_an_exported_cache(model, other, tmp_path, monkeypatch, capsys):
    generate = pytest.importorskip("mlx_lm.generate")
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("pic")
    Path("a.txt").write_text(TEXTS[0])
    command = ["export", "a.txt", "Who?", "--model", "pic", "--to", "mlx"]
    assert [main(command), main(command), main([*command, "--mlx-model", other.decoder.name_or_path])] == [0, 0, 1]
    assert "another model" in capsys.readouterr().err
    flags = "--prompt-cache-file prompt.safetensors --prompt Who? --max-tokens 8 --verbose false"
    monkeypatch.setattr("sys.argv", ["mlx_lm.generate", *flags.split()])
    generate.main()
    assert capsys.readouterr().out.strip() == expected(model, TEXTS[0], "\nWho?").strip()


@pytest.fixture
def stand_ins(model, tmp_path):
    with engines.StandIn(model.decoder, tmp_path) as first, engines.StandIn(model.decoder, tmp_path) as second:
        yield first, second


def test_a_document_stays_with_its_replica_until_that_is_down(model, stand_ins, tmp_path):
    texts = [tiny.text(130, seed) for seed in range(16)]
    with fronted(model, "vllm", [replica.url for replica in stand_ins], tmp_path) as server:
        for question in ("Who?", "Why?"):
            replies = [said(server, text, question, max_tokens=2) for text in texts]
        first, second = (set(replica.salts) for replica in stand_ins)
        assert first and second and len(first) + len(second) == len(texts)
        stand_ins[0].is_down = True
        assert [said(server, text, "Why?", max_tokens=2) for text in texts] == replies
        assert set(stand_ins[1].salts) == first | second


@pytest.mark.parametrize(
    "fault, status, reason",
    [({"is_down": True}, 502, "broke"), ({"delay": 0.5}, 504, "silent"), ({"has_connector": False}, 502, "connector")],
)
def test_a_failing_engine_gives_its_status_and_loses_nothing(model, stand_ins, tmp_path, fault, status, reason):
    replica = stand_ins[0]
    with fronted(model, "vllm", [replica.url], tmp_path) as server, pytest.MonkeyPatch.context() as patch:
        upload = server.client.files.create(file=("a.txt", TEXTS[0].encode()), purpose="user_data")
        for name, value in fault.items():
            patch.setattr(replica, name, value)
        if "delay" in fault:
            patch.setattr(server.state.tenants[0].engine.fleet.replicas[0].connection._client, "timeout", 0.1)
        found, message = failure(server, stream=True)
        assert found == status and reason in message
        patch.undo()
        reply = server.chat([{"type": "file", "file": {"file_id": upload.id}}, "Who?"])
        assert reply.choices[0].message.content == expected(model, TEXTS[0])


def test_an_engine_that_is_not_there_or_stops_amid_a_reply_is_an_error(model, stand_ins, tmp_path):
    with engines.StandIn(model.decoder, tmp_path) as gone:
        pass
    with fronted(model, "vllm", [gone.url], tmp_path) as server:
        assert failure(server)[0] == 502
        body = {"model": "any", "max_tokens": 4, "messages": [{"role": "user", "content": "a"}], "stream": True}
        response = server.http.post("/v1/messages", json=body)
        assert (response.status_code, response.json()["error"]["message"]) == (502, "The engine cannot be reached.")
    with fronted(model, "vllm", [stand_ins[0].url], tmp_path) as server:
        stand_ins[0].breaks_after = 3
        assert failure(server)[0] == 502
        with pytest.raises(openai.APIError, match="broke its reply off"):
            list(server.chat("the mill", stream=True))


def test_keys_share_no_file_or_salt_and_deleting_a_document_removes_its_keys_files(model, stand_ins, tmp_path):
    replica = stand_ins[0]
    with fronted(model, "vllm", [replica.url], tmp_path, api_keys=["first", "second"]) as server:
        for key in ("first", "second"):
            said(server, TEXTS[0], key=key)
            server.chat("the mill", key=key)
        assert len(set(replica.salts)) == 4 and len(list(tmp_path.iterdir())) == 2
        server.client.files.delete(server.client.files.create(file=("a.txt", b"a mill"), purpose="user_data").id)
        assert [path.stem for path in tmp_path.iterdir()] == [replica.salts[2]]


def test_the_folder_keeps_its_size_and_a_long_chat_fits_the_engines_window(model, stand_ins, tmp_path):
    replica = stand_ins[0]
    with fronted(model, "vllm", [replica.url], tmp_path, engine_folder_bytes=80_000) as server:
        for text in TEXTS[:4]:
            said(server, text)
        assert {path.stem for path in tmp_path.iterdir()} == set(replica.salts[-2:])
        usage = server.chat(tiny.text(300) + "\n\nWho?").usage
        assert usage.prompt_tokens_details.compressed_tokens and len(replica.bodies[-1]["prompt"]) + 8 <= 256
        with pytest.raises(openai.BadRequestError, match="holds 256"):
            server.chat(tiny.text(220), extra_body={"ratio": 1})


def test_a_stores_passages_reach_the_engine_as_text(model, stand_ins, tmp_path):
    with fronted(model, "vllm", [stand_ins[0].url], tmp_path) as server:
        server.client.files.create(file=("a.txt", b"The copper lantern was opened in 1874."), purpose="user_data")
        server.chat("Write of the copper lantern opened in 1874", extra_body={"grounded": True})
    assert "lantern was opened" in model.tokenizer.decode(stand_ins[0].bodies[-1]["prompt"])
