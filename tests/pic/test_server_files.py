"""The server's documents and keys."""

import base64
import io
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from PIL import Image

from pic_compressor import MemoryStore
from pic_compressor.server import Settings, attachments, create_app
from pic_compressor.server.errors import Refusal
from pic_compressor.server.schemas import ImageUrl
from pic_compressor.store import encoders

from . import tiny
from .serving import served, wait_until

A = tiny.text(130)
INSIST = {"extra_body": {"grounded": True}}


@pytest.fixture(scope="module")
def pic(base):
    return tiny.make_model(base)


def said(response):
    return response.choices[0].message.content


def upload(server, name, text, key=None):
    return server.openai(key or server.key).files.create(file=(name, text.encode()), purpose="user_data")


def test_files_answer_the_chats_that_are_about_them_and_no_others(pic):
    with served(pic) as server:
        files, text = server.client.files, "Le café du moulin. Our supplier is in France."
        unrelated = server.chat("What is the capital of France?")
        assert not hasattr(unrelated, "sources")
        file = files.create(file=("../../notes.txt", text.encode("utf-16")), purpose="user_data")
        assert (file.filename, file.status, files.content(file.id).text) == ("notes.txt", "processed", text)
        assert said(server.chat("What is the capital of France?")) == said(unrelated)
        server.state.tenants[0].library.store.min_confidence = 0
        answer = server.chat("Where is our supplier?", max_tokens=99)
        assert said(answer) in text and answer.quote["file_id"] == answer.sources[0]["file_id"] == file.id
        chunks = list(server.chat("Where is our supplier?", max_tokens=99, stream=True))
        assert chunks[0].quote == answer.quote and "".join(c.choices[0].delta.content for c in chunks) == said(answer)
        assert server.chat("What is our leave policy?", **INSIST).declined
        assert [source["text"] for source in server.chat("Summarize this document").sources] == [text]
        assert not hasattr(server.chat("Where is our supplier?", extra_body={"grounded": False}), "sources")


def test_a_named_file_is_read_as_memory_and_leaves_the_cache_when_it_is_deleted(pic):
    with served(pic) as server:
        file, cache = upload(server, "a.txt", A), server.state.tenants[0].cache
        by_id = server.chat([{"type": "file", "file": {"file_id": file.id}}, "Who?"])
        inline = {"type": "file", "file": {"file_data": base64.b64encode(A.encode()).decode(), "filename": "a.txt"}}
        as_text = server.chat([A, "Who?"], extra_body={"grounded": False, "ratio": 4})
        assert said(by_id) == said(as_text) == said(server.chat([inline, "Who?"]))
        assert by_id.usage.prompt_tokens_details.compressed_tokens == len(pic.layout.ids(A)) and cache.nbytes
        assert server.client.files.delete(file.id).deleted and not cache.nbytes
        with pytest.raises(openai.NotFoundError):
            server.client.files.delete(file.id)


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_files_can_be_deleted_while_paging(pic, order):
    with served(pic) as server:
        ids = [upload(server, f"{number}.txt", "mill").id for number in range(5)]
        deleted = [server.client.files.delete(file.id).id for file in server.client.files.list(limit=2, order=order)]
        assert deleted == (ids if order == "asc" else ids[::-1])


def test_an_upload_is_embedded_once_in_slices_while_chats_go_on_and_its_status_is_true(
    pic, meanings, tmp_path, monkeypatch
):
    gate, embedded = threading.Semaphore(0), []

    def embed(embedder, texts):
        if threading.current_thread().name == "pic-indexer":
            assert gate.acquire(timeout=30) and len(texts) <= 8
            embedded.extend(texts)
        else:
            assert len(texts) == 1
        return np.ones((len(texts), encoders.WIDTH), np.float32)

    monkeypatch.setattr(encoders.Embedder, "__call__", embed)
    monkeypatch.setattr("pic_compressor.server.library.UPLOAD_SECONDS", 0)
    with served(pic, store=str(tmp_path)) as server:
        file = upload(server, "a.txt", "\n\n".join(f"{number}: {tiny.text(6, number)}" for number in range(60)))
        assert file.status == "uploaded" and server.chat("Write about the mill.").usage.completion_tokens
        threading.Timer(0.5, gate.release).start()
    assert len(embedded) == 8
    with served(pic, store=str(tmp_path)) as server:
        assert server.client.files.retrieve(file.id).status == "uploaded"
        gate.release(99)
        wait_until(lambda: server.client.files.retrieve(file.id).status == "processed")
    assert len(embedded) == len(set(embedded)) > 16


def test_embeddings_are_the_stores(pic, meanings):
    with served(pic) as server:
        texts, create = ["The ferry sails at dawn.", "A mill."], server.client.embeddings.create
        expected = encoders.load_embedder("english", pic.device)(texts)
        for options in ({}, {"encoding_format": "float"}):
            assert np.allclose([item.embedding for item in create(model="", input=texts, **options).data], expected)
        with pytest.raises(openai.BadRequestError, match="token ids"):
            create(model="", input=[[1, 2]])


def test_keys_share_nothing_whatever_their_order(pic, tmp_path):
    MemoryStore(tmp_path, pic).add("/private/folder/ferry.txt", "The ferry reaches Bergen.")
    with served(pic, api_keys=["one", "two"], store=str(tmp_path)) as server:
        file = upload(server, "b.txt", "The zebra sleeps.", key="two")
        usages = [server.chat(A, key=key, extra_body={"grounded": False}).usage for key in ("one", "two", "one")]
        assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, False, True]
        for key, count in (("one", 2), ("two", 1)):
            metrics = server.http.get("/metrics", headers={"x-api-key": key}).text
            assert f'pic_tokens_total{{kind="prompt"}} {count * usages[0].prompt_tokens}.0' in metrics
        assert (
            server.chat("zebra?", key="one", **INSIST).quote is server.chat("ferry?", key="two", **INSIST).quote is None
        )
        found = server.chat("ferry?", key="one", **INSIST).model_dump_json()
        assert "ferry.txt" in found and "private" not in found
        with pytest.raises(openai.NotFoundError):
            server.chat([{"type": "file", "file": {"file_id": file.id}}], key="one")
        with pytest.raises(openai.AuthenticationError):
            server.chat("mill", key="three")
        assert [server.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 401]
    with served(pic, api_keys=["two", "one"], store=str(tmp_path)) as server:
        names = [[file.filename for file in server.openai(key).files.list()] for key in ("one", "two")]
        assert names == [["ferry.txt"], ["b.txt"]]
    with pytest.raises(ValueError, match="1 documents .* belong to an earlier API key"):
        create_app(pic, Settings(api_keys=["two", "new"], store=str(tmp_path)))
    (tmp_path / "keys" / "owner").unlink()
    with served(pic, api_keys=["two", "new"], store=str(tmp_path)) as server:
        assert [file.filename for file in server.openai("new").files.list()] == ["ferry.txt"]


def test_a_store_gets_a_key_that_its_replicas_share(pic, tmp_path):
    with served(pic, store=str(tmp_path)) as first, served(pic, store=str(tmp_path)) as second:
        path = tmp_path / "keys" / "api-key"
        assert first.key == second.key == path.read_text().strip() and stat.S_IMODE(path.stat().st_mode) == 0o600
        assert first.http.get("/v1/files").status_code == 401
        file = upload(first, "a.txt", "The zebra sleeps by the mill.")
        with ThreadPoolExecutor(4) as threads:
            replies = list(threads.map(lambda server: server.chat("Summarize this document"), [first, second] * 2))
        assert {(said(reply), reply.sources[0]["file_id"]) for reply in replies} == {(said(replies[0]), file.id)}
        second.client.files.delete(file.id)
        assert first.state.tenants[0].cache.nbytes and not list(first.client.files.list())
        assert not first.state.tenants[0].cache.nbytes


@pytest.mark.parametrize("side, count, cause", [(8, 33, "32 images"), (7300, 1, "pixels"), (7000, 3, "pixels")])
def test_too_many_pixels_are_refused_before_any_is_decoded(side, count, cause):
    Image.new("1", (side, side)).save(data := io.BytesIO(), "PNG")
    image = ImageUrl(url="data:image/png;base64," + base64.b64encode(data.getvalue()).decode())
    with pytest.raises(Refusal, match=cause):
        attachments.pictures(SimpleNamespace(), [image] * count)
