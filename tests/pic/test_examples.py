import base64
import io
import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from . import tiny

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


def test_the_vllm_client_sends_a_tensor_from_which_the_plain_decoder_gives_the_answer(run, base):
    model = tiny.make_model(base, carrier="embeddings")
    model.save_pretrained("pic")
    Path("a.txt").write_text(TEXT)

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tensor = torch.load(io.BytesIO(base64.b64decode(body["prompt_embeds"])), weights_only=True)
            ids = model.decoder.generate(inputs_embeds=tensor[None], max_new_tokens=body["max_tokens"])[0]
            self.send_response(200 if self.path == "/v1/completions" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"text": model.layout.text(ids.tolist())}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        printed = run(
            "vllm_client.py", "a.txt", "Who?", "--model", "pic", "--server", f"http://127.0.0.1:{server.server_port}"
        )
    assert printed == model.ask("Who?", model.compress(TEXT)) + "\n"
