import io
import json
import sys
from pathlib import Path

import pytest
from transformers import AutoModel

from pic_compressor_cli.__main__ import main

from . import tiny

TEXT = tiny.text(60)
RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT)
    Path("book.txt").write_text(tiny.text(3000))
    rows = [
        {"context": p.text, "question": q.text, "answers": q.answers} for p in tiny.passages(12) for q in p.questions
    ]
    Path("qa.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(command, *more, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capsys.readouterr()
        return main([*command.split(), *map(str, more)]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("command", ["", "compress", "ask", "train", "evaluate"])
def test_help_loads_no_model_library(python, command):
    script = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    script += "from pic_compressor_cli.__main__ import main; main()"
    assert "usage: pic-compressor" in python(script, *command.split(), "--help")


def test_ask_prints_only_the_answer_from_any_kind_of_input(run, checkpoint):
    model = AutoModel.from_pretrained(checkpoint)
    expected = (0, model.ask("Who?", model.compress(TEXT)) + "\n")
    assert run("compress a.txt --model", checkpoint)[:2] == (0, "")
    assert run("compress - -o piped --model", checkpoint, stdin=TEXT.encode("utf-16"))[0] == 0
    for name, stdin in [("a.txt", b""), ("a.txt.memory", b""), ("piped", b""), ("-", Path("piped").read_bytes())]:
        assert run(f"ask {name} Who? --model", checkpoint, stdin=stdin)[:2] == expected
    assert run("compress piped a.txt -o piped --slots 3 --model", checkpoint)[0] == 0
    assert len(model.load_memory("piped")) == len(model.compress(TEXT)) + 3
    assert run("ask a.txt Who? --uncompressed --model", checkpoint)[1] == model.ask("Who?", TEXT) + "\n"


@pytest.mark.parametrize(
    "command, message",
    [
        ("ask - Who?", "Standard input is empty"),
        ("ask missing.txt Who?", "No such file"),
        ("ask a.txt Who? --ratio 0.5", "at least 1"),
        ("ask book.txt Who?", "Compressed at ratio"),
        ("ask torn.memory Who?", "torn.memory is damaged"),
        ("ask a.txt Who? --device nothing", "device nothing"),
        ("compress -", "--output"),
        ("compress book.txt -o a.txt", "left as it is"),
        ("evaluate", "--data"),
        ("evaluate --data qa.jsonl --question_column query", "no column 'query'"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(run, checkpoint, command, message):
    Path("torn.memory").write_bytes(b"")
    status, out, err = run(f"{command} --model", checkpoint)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1] and "Traceback" not in err
    assert Path("a.txt").read_text() == TEXT


def test_train_from_text_announces_evaluates_and_writes_a_card(run, base):
    status, out, err = run("train --data book.txt --segment_size 24 --max_steps 2 --eval_size 18 --base", base)
    assert status == 0
    assert all(fact in err for fact in ("minutes", "GB of memory", "a stored token takes 96 bytes", "vLLM"))
    assert out[out.index("`kv` at 4x") :].strip() in Path("runs/pic/README.md").read_text()
    assert run("evaluate --model runs/pic --data qa.jsonl --json r.json --cache c --add_to_card Mine")[0] == 0
    result = json.loads(Path("r.json").read_text())
    assert result["questions"] == 24 and len(result["conditions"]) == 5
    assert "### Mine" in Path("runs/pic/README.md").read_text()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--data a.txt", "too little text"),
        ("--data book.txt --ratios 0.5", "at least 1"),
        ("--data book.txt --learning_rat 1", "Unknown options: --learning_rat"),
        ("--data book.txt --objective qa", "no column 'question'"),
    ],
)
def test_train_checks_before_it_starts(run, base, flags, message):
    status, _, err = run(f"train {flags} --base", base)
    assert status == 1 and message in err


@pytest.mark.parametrize(
    "stages",
    [
        ["pic-qwen2.5-0.5b-1-pretrain", "pic-qwen2.5-0.5b-2-squad"],
        ["pic-qwen2.5-7b-24gb"],
        ["pic-smollm2-135m-kv-warmup", "pic-smollm2-135m-kv", "pic-smollm2-135m-embeddings"],
        ["pic-smollm2-360m-distill"],
    ],
)
def test_recipes_run_on_a_tiny_qwen2_with_large_key_biases(run, base, stages):
    small = "--max_steps 2 --gradient_accumulation_steps 1 --per_device_train_batch_size 2 --segment_size 24"
    small += " --warmup_steps 1 --prompt_steps 1 --eval_size 0 --rarity_data a.txt --fp16 false --compressor_layers 2"
    for stage in stages:
        recipe = RECIPES / f"{stage}.yaml"
        data = "qa.jsonl" if "objective: qa" in recipe.read_text() else "book.txt"
        flags = small if "carrier: embeddings" in recipe.read_text() else small.removesuffix("--compressor_layers 2")
        status, _, err = run(f"train {flags} --data {data} --base", base, "--config", recipe)
        assert status == 0, err
        model = AutoModel.from_pretrained(f"runs/{stage}")
        assert model.record["stages"][-1]["steps"] == 2
        assert model.compress(TEXT).slots.isfinite().all()
