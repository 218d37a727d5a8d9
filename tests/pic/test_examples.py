import json
import runpy
import sys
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
    assert AutoModel.from_pretrained("out").compressor.writers[0].gain.abs().max() > 0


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
