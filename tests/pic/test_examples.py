import base64
import io
import json
import re
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from . import tiny
from .serving import served

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = tiny.text(30)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"text": p.text, "context": p.text, "question": f"{i} {q.text}", "answers": q.answers, "answer": q.answers[0]}
        for i, p in enumerate(tiny.passages(9))
        for q in p.questions
    ]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_question_answering(run, checkpoint):
    Path("a.txt").write_text(TEXT)
    model = AutoModel.from_pretrained(checkpoint)
    printed = run("question_answering.py", "a.txt", "Who?", "--model", checkpoint)
    assert f"ask: {model.ask('Who?', model.compress(TEXT))}\ngenerate:" in printed


def test_pretrain(run, base):
    run("pretrain.py", "data.jsonl", "out", "--base", base, "--steps", "2")
    assert AutoModel.from_pretrained("out").compressor.selector.scale.abs().max() > 0


@pytest.mark.parametrize("name, result", [("finetune_squad", "out"), ("finetune_gsm8k", "out"), ("lora", "out/merged")])
def test_fine_tuning(run, checkpoint, name, result):
    run(f"{name}.py", "data.jsonl", "out", "--model", checkpoint, "--steps", "2")
    before, after = (AutoModel.from_pretrained(path).compress(TEXT) for path in (checkpoint, result))
    assert before.fingerprint == after.fingerprint and not torch.allclose(before.slots, after.slots, atol=1e-4)


def test_push(hub, python, checkpoint):
    python(
        (EXAMPLES / "push.py").read_text(), "user/pic", "--model", checkpoint, "--base_hub_id", "user/base", env=hub.env
    )
    assert json.loads(hub.files("user/pic")["config.json"])["base_model"] == "user/base"


@pytest.mark.parametrize("chat", [False, True])
def test_the_vllm_client_sends_tensors_from_which_the_plain_decoder_gives_the_answer(run, base, chat):
    model = tiny.make_model(base, carrier="embeddings")
    model.save_pretrained("pic")
    Path("a.txt").write_text(TEXT)

    def load(data):
        return torch.load(io.BytesIO(base64.b64decode(data)), weights_only=True)

    class Server(BaseHTTPRequestHandler):
        """As vLLM does, it applies the template to a chat, and has a repetition penalty unless it is told otherwise."""

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/v1/chat/completions":
                memory, words = body["messages"][0]["content"]
                ending = model.layout.ids(words["text"]) + model.layout.turn_end
                tensor = torch.cat([model.embed(model.layout.sink), load(memory["data"]), model.embed(ending)])
            else:
                tensor = load(body["prompt_embeds"])
            options = {"max_new_tokens": body["max_tokens"], "repetition_penalty": body.get("repetition_penalty", 9.0)}
            text = model.layout.text(model.decoder.generate(inputs_embeds=tensor[None], **options)[0].tolist())
            self.send_response(200 if self.path == f"/v1/{'chat/' * chat}completions" else 404)
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": {"content": text}} if chat else {"text": text}]}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        printed = run("vllm_client.py", "a.txt", "Who?", "--model", "pic", "--server", address, *["--chat"] * chat)
    inputs = model.prepare_inputs([{"role": "user", "content": [model.compress(TEXT), "Who?"]}])
    replied = model.layout.text(model.generate(**inputs, max_new_tokens=32)[0, inputs["input_ids"].shape[1] :].tolist())
    assert printed == (replied.strip() if chat else model.ask("Who?", model.compress(TEXT))) + "\n"


def test_the_openai_client_hits_the_cache_on_its_second_run(run, base):
    Path("a.txt").write_text(tiny.text(130))
    with served(tiny.make_model(base)) as server:
        first, second = (run("openai_client.py", "a.txt", "Who?", "--server", server.url) for _ in range(2))
    assert "cached_tokens=0" in first and "cached_tokens=0" not in second


def test_the_frameworks_answer_from_a_file(run):
    tiny.make_model(tiny.save_base("wide", max_position_embeddings=2048), segment_size=99).save_pretrained("pic")
    Path("a.txt").write_text(TEXT)
    assert re.search(r"'cache_read': [1-9]", run("langchain_rag.py", "a.txt", "mill?", "--model", "pic"))
    assert "['a.txt:0']" in run("llama_index_rag.py", "a.txt", "mill?", "--model", "pic")


def test_lm_eval_gives_the_f1_of_ask(run, checkpoint):
    model = AutoModel.from_pretrained(checkpoint)
    answers = {"Who?": model.ask("Who?", model.compress(TEXT)), "When?": "zebra"}
    rows = [{"context": TEXT, "question": question, "answers": [answer]} for question, answer in answers.items()]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert re.search(r"f1\s*\|\D*\| *50\b", run("lm_eval_questions.py", "data.jsonl", "--model", checkpoint))
