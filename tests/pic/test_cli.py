import io
import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModel

from _brillm_pic.terminal import printable
from pic_compressor import Chat, prompt_embeds, summarize
from pic_compressor_cli import inputs, makers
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


@pytest.mark.parametrize("command", ["", "compress", "ask", "index", "chat", "train"])
def test_help_loads_no_model_library(python, command):
    script = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    script += "from pic_compressor_cli.__main__ import main; main()"
    assert "usage: pic-compressor" in python(script, *command.split(), "--help")


def test_ask_prints_only_the_answer_from_any_kind_of_input(run, checkpoint):
    model = AutoModel.from_pretrained(checkpoint)
    expected = (0, printable(model.ask("Who?", model.compress(TEXT))) + "\n")
    assert run("compress a.txt --model", checkpoint)[:2] == (0, "")
    assert run("compress - -o piped --model", checkpoint, stdin=TEXT.encode("utf-16"))[0] == 0
    for name, stdin in [("a.txt.memory", b""), ("piped", b""), ("-", Path("piped").read_bytes())]:
        assert run(f"ask {name} Who? --model", checkpoint, stdin=stdin)[:2] == expected
    assert run("compress piped a.txt -o piped --slots 3 --model", checkpoint)[0] == 0
    assert len(model.load_memory("piped")) == 6
    for flag, context in {"": TEXT, "--ratio 4": model.compress(TEXT)}.items():  # a short text is read as it is
        out = run(f"ask a.txt Who? --instruction Say. --max_new_tokens 4 {flag} --model", checkpoint)[1]
        assert out == printable(model.ask("Who?", context, 4, "Say.")) + "\n"


@pytest.mark.parametrize("given", ["z.md", "-", "z.md --ratio 2", "z.md --method whole", "z.md --slots 4"])
def test_an_answer_from_text_comes_with_its_quote_and_place(run, checkpoint, given):
    Path("z.md").write_text(text := "# Zoo\n\nThe zebra was blue.")
    name, _, flags = given.partition(" ")
    command = f"ask {name} zebra? {flags} --min_confidence 0 --model"
    status, out, err = run(command, checkpoint, stdin=text.encode())
    assert status == 0 and out.strip() and out.strip() in text
    assert re.search(r'Source: (z.md|standard input), line 3, under "Zoo", confidence 0', err)
    assert "  > The zebra was blue.\n" in err or out == "The zebra was blue.\n"
    answer = json.loads(run(command, checkpoint, "--json", stdin=text.encode())[1])
    assert (answer["text"], answer["quote"]["line"], answer["declined"]) == (out.strip(), 3, False)


def test_a_declined_question_shows_the_closest_passage_and_fails(run, checkpoint):
    Path("z.md").write_text("The zebra was blue.")
    status, out, err = run("ask z.md zebra? --min_confidence 1 --model", checkpoint)
    assert (status, out) == (1, "") and "blue.\nClosest passage: z.md, line 1\npic-compressor: I am not sure" in err
    status, out, _ = run("ask z.md zebra? --min_confidence 1 --json --model", checkpoint)
    assert status == 1 and json.loads(out)["declined"]


@pytest.mark.parametrize(
    "command",
    ["ask a.txt Who? --instruction Say.", "ask a.txt Summarize", "chat", "summarize a.txt --section_tokens 48"],
)
def test_what_was_cut_is_said(run, checkpoint, command):
    assert "(Cut short" in run(f"{command} --max_new_tokens 2 --model", checkpoint, stdin=b"the mill\n")[2]


@pytest.mark.parametrize(
    "making, using",
    [("compress a.txt", "ask a.txt.memory Who?"), ("index a.txt", "ask pic-store Who?"), ("chat --history talk",) * 2],
)
def test_a_name_in_a_file_is_told_and_never_loaded(run, checkpoint, monkeypatch, making, using):
    assert run(f"{making} --model", checkpoint, stdin=b"the mill\n")[0] == 0
    monkeypatch.setattr(inputs, "load_checkpoint", lambda *arguments, **options: pytest.fail("nothing is loaded"))
    status, _, err = run(using)
    assert status == 1 and f"the checkpoint {Path(checkpoint).name!r}" in err and "--model" in err


@pytest.mark.parametrize(
    "decoder, compressor, name",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ("smollm2-135m-kv", "earlier weights"), "kv"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", (None, None), "smollm2-360m"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ("mine", "my weights"), None),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (None, "calibrated"), None),
        ("stranger/decoder", (None, None), None),
    ],
)
def test_only_shipped_checkpoints_are_chosen_by_a_file(decoder, compressor, name):
    with nullcontext() if name else pytest.raises(ValueError, match="Name it with --model"):
        assert makers.shipped_name(makers.Maker(decoder, "kv", *compressor), "file") == name


def test_ask_focuses_on_a_long_memory_and_names_the_spans(run, base):
    (model := tiny.make_model(base, focus_heads=[[1, 0], [2, 3]])).save_pretrained("pic")
    assert run("compress book.txt --model pic")[0] == 0
    context = [TEXT, model.load_memory("book.txt.memory")]
    spans = model.focus("Who?", context).spans
    status, out, err = run("ask a.txt book.txt.memory Who? --model pic")
    assert (status, out) == (0, printable(model.ask("Who?", context)) + "\n") and spans
    assert re.findall("Source: (.*)", err) == [f"book.txt.memory, characters {s.start} to {s.end}" for s in spans]
    assert "window" in run("ask book.txt.memory Who? --method whole --model pic")[2]


@pytest.mark.parametrize(
    "command, message",
    [
        ("ask - Who?", "Standard input is empty"),
        ("ask missing.txt Who?", "No such file"),
        ("ask a.txt Who? --ratio 0.5", "at least 1"),
        ("ask book.txt Who? --ratio 2 --method whole", "Compressed at ratio"),
        ("ask book.txt Who? --uncompressed --instruction Say.", "Compressed at ratio"),
        ("ask a.txt Who? --min_confidence 2", "from 0 to 1"),
        ("ask book.txt Who? --method retrieve", "Nothing in the documents"),
        ("index", "no store in pic-store"),
        ("index missing", "No such file"),
        ("index torn.memory", "torn.memory is empty"),
        ("index a.txt --budget 1,5GB", "such as 500MB"),
        ("chat --history a.txt", "not a PIC chat"),
        ("export a.txt Who?", "--model embeddings"),
        ("export a.txt Who? -o a.txt", "left as it is"),
        ("ask torn.memory Who?", "torn.memory is damaged"),
        ("ask a.txt Who? --device nothing", "device nothing"),
        ("compress -", "--output"),
        ("compress book.txt -o a.txt", "left as it is"),
        ("compress book.txt -o mine.memory", "left as it is"),
        ("export a.txt Who? -o mine.memory", "left as it is"),
        ("inspect a.txt -o mine.png", "left as it is"),
        ("inspect a.txt -o mine.svg", "left as it is"),
        ("index a.txt --store a.txt", "File exists"),
        ("evaluate --data qa.jsonl --json qa.jsonl", "left as it is"),
        ("evaluate --data qa.jsonl --json mine.json", "left as it is"),
        ("evaluate --data qa.jsonl --cache a.txt", "left as it is"),
        ("evaluate --data qa.jsonl --cache store.sqlite", "left as it is"),
        ("evaluate --data qa.jsonl --cache new --json new", "same file"),
        ("index a.txt --store .", "not a PIC store"),
        ("evaluate", "--data"),
        ("evaluate --data qa.jsonl --question_column query", "no column 'query'"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(run, checkpoint, command, message):
    Path("torn.memory").write_bytes(b"")
    for name in ("mine.memory", "mine.png", "mine.svg", "mine.json"):
        Path(name).write_text('{"conditions": "mine"}')
    with closing(sqlite3.connect("store.sqlite")) as database:
        database.executescript("CREATE TABLE answers (id, mine); PRAGMA user_version = 1")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    status, out, err = run(f"{command} --model", checkpoint)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]
    assert {file: file.read_bytes() for file in before} == before


def test_ask_searches_a_long_text_and_reads_all_of_it_for_an_instruction(run, checkpoint):
    book = tiny.text(1500) + "\n\nThe zebra was blue.\n\n" + tiny.text(1500, 1)
    Path("book.txt").write_text(book)
    status, out, err = run("ask book.txt zebras? --min_confidence 0 --model", checkpoint)
    assert (
        status == 0 and "The zebra was blue." in out + err and "Source: book.txt, line 3" in err and "Source" not in out
    )
    assert run("ask book.txt quasars? --model", checkpoint)[:2] == (1, "")
    status, _, err = run("ask book.txt Who? --instruction Say. --max_new_tokens 4 --model", checkpoint)
    assert status == 0 and "compressed at ratio" in err


def test_index_states_the_disk_reports_bad_files_and_serves_ask_and_chat(run, checkpoint):
    Path("notes").mkdir()
    for name, data in {"a.txt": tiny.text(900).encode(), "z.md": b"The zebra.", "b.bin": bytes(range(256))}.items():
        Path("notes", name).write_bytes(data)
    status, _, err = run("index notes --model", checkpoint)
    assert status == 0 and "b.bin is not text" in err and "2 added" in err
    assert err.index("Memories are made on first use, within 100.0 MB") < err.index("holds 2 documents")
    assert "2 unchanged" in run("index notes --model", checkpoint)[2]
    stored, loose = (run(f"ask {own} --model", checkpoint) for own in ("pic-store zebra? --read text", "notes zebra?"))
    assert stored[:2] == loose[:2] and "z.md, line 1" in stored[2]
    for folder in ("pic-store", "notes"):
        assert "z.md, line 1" in run(f"chat {folder} --model", checkpoint, stdin=b"zebra?\n")[2]
    reply = json.loads(run("chat pic-store --json --model", checkpoint, stdin=b"zebra?\n")[1])
    assert reply["quote"]["text"] == "The zebra."
    assert "memories will take" in run("index --budget none --model", checkpoint)[2]
    assert run("index notes/z.md --remove --model", checkpoint)[0] == 0
    assert run("ask pic-store zebra? --model", checkpoint)[:2] == (1, "")


def test_chat_resumes_from_its_history(run, checkpoint):
    command = "chat a.txt --max_new_tokens 5 --history"
    whole = run(f"{command} one --model", checkpoint, stdin=b"the mill\n\nthe river\n")[1]
    parts = [run(f"{command} two --model", checkpoint, stdin=line)[1] for line in (b"the mill\n", b"the river\n")]
    assert whole.strip() and whole == "".join(parts)
    assert "not about book.txt" in run("chat book.txt --history two --model", checkpoint)[2]


def test_summarize_and_export_print_and_write_what_the_functions_give(run, base, checkpoint):
    model = AutoModel.from_pretrained(checkpoint)
    out = run("summarize a.txt --section_tokens 48 --max_new_tokens 6 --model", checkpoint)[1]
    assert out == printable(summarize(model, TEXT, 6, 48).text) + "\n"
    (model := tiny.make_model(base, carrier="embeddings")).save_pretrained("pic")
    assert run("export a.txt Who? --model pic")[0] == 0
    assert load_file("prompt.safetensors")["prompt_embeds"].equal(prompt_embeds(model, "Who?", model.compress(TEXT)))


def test_train_mixes_in_texts_and_conversations(run, base):
    turns = [{"role": role, "content": "the mill"} for role in ["system", *["user", "assistant"] * 2]]
    Path("chats.jsonl").write_text("\n".join([json.dumps({"messages": turns})] * 20))
    flags = "--objective qa --group_sizes 1 --prompt_steps 0 --max_steps 1 --eval_size 0 --extra_share 0.5"
    status, _, err = run(f"train --data qa.jsonl --text_data book.txt --chat_data chats.jsonl {flags} --base", base)
    assert status == 0 and "20 examples" in err


def test_train_writes_replies_only_for_the_examples_that_it_will_reach(run, base):
    flags = "--objective qa --prompt_steps 0 --max_steps 2 --eval_size 0 --extra_share 0.5 --replies 1"
    status, _, err = run(f"train --data qa.jsonl --text_data book.txt {flags} --base", base)
    assert status == 0 and "4 examples, 2 steps" in err
    assert AutoModel.from_pretrained("runs/pic").record["stages"][-1]["replies"] == 1


def test_train_from_text_announces_evaluates_and_writes_a_card(run, base):
    status, out, err = run("train --data book.txt --segment_size 24 --max_steps 2 --eval_size 18 --base", base)
    assert status == 0
    assert all(fact in err for fact in ("minutes", "GB of memory", "a stored token takes 108 bytes"))
    assert out[out.index("`kv` at 4x") :].strip() in Path("runs/pic/README.md").read_text()
    assert AutoModel.from_pretrained("runs/pic").config.focus_heads
    assert run("evaluate --model runs/pic --data qa.jsonl --json r.json --cache c --add_to_card Mine")[0] == 0
    result = json.loads(Path("r.json").read_text())
    assert result["questions"] == 24 and len(result["conditions"]) == 5
    assert "### Mine" in Path("runs/pic/README.md").read_text()
    again = "evaluate --model runs/pic --data qa.jsonl --questions 4 --json r.json --cache c --add_to_card Again"
    assert run(again)[0] == 0 and json.loads(Path("r.json").read_text())["questions"] == 4
    Path("runs/pic/README.md").write_text(edited := Path("runs/pic/README.md").read_text().replace("Mine", "Ours"))
    assert run(again)[:2] == (1, "") and Path("runs/pic/README.md").read_text() == edited


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--data a.txt", "too little text"),
        ("--data book.txt --ratios 0.5", "at least 1"),
        ("--data book.txt --learning_rat 1", "Unknown options: --learning_rat"),
        ("--data book.txt --salience learned", "needs --objective qa"),
        ("--data book.txt --replies 1", "needs something to reply to"),
        ("--data book.txt --form corrected", "takes the selected form"),
        ("--data book.txt --frozen_compressor true", "need --objective answers"),
        ("--data book.txt --extra_share -1", "at least 0"),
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
        [f"pic-smollm2-135m-{name}" for name in ("prompt-1", "prompt-2", "kv", "kv-distill", "kv-long", "embeddings")]
        + [f"pic-smollm2-135m-{name}" for name in ("answers-text", "answers")]
        + [f"pic-smollm2-135m-embeddings-{name}" for name in ("2-short", "3-answers")],
        ["pic-smollm2-360m", "pic-smollm2-360m-answers"],
    ],
)
def test_recipes_run_on_a_tiny_qwen2_with_large_key_biases(run, base, stages):
    small = "--max_steps 2 --gradient_accumulation_steps 1 --per_device_train_batch_size 2 --segment_size 24"
    small += " --warmup_steps 1 --prompt_steps 1 --eval_size 0 --rarity_data a.txt --fp16 false --compressor_layers 2"
    for stage in stages:
        recipe = RECIPES / f"{stage}.yaml"
        data = "qa.jsonl" if re.search("objective: (qa|mixed|prompt|answers)", recipe.read_text()) else "book.txt"
        flags = small if "carrier: embeddings" in recipe.read_text() else small.removesuffix("--compressor_layers 2")
        if "answers" in stage:
            flags += " --question_data qa.jsonl qa.jsonl qa.jsonl --planted 0 --shares 1 1 1 1 0 0"
        elif "360m" in stage:  # it starts from a decoder, which is calibrated as from_decoder does
            flags += f" --init_from {base}"
        status, _, err = run(f"train {flags} --data {data} --base", base, "--config", recipe)
        assert status == 0, err
        model = AutoModel.from_pretrained(f"runs/{stage}")
        assert model.record["stages"][-1]["steps"] == (1 if "prompt" in stage else 2)
        assert model.compress(TEXT).slots.isfinite().all()
        if stage.endswith("3-answers"):
            assert model.config.decline_threshold == 0.5 and "trained_in" in model.record["stages"][-2]
        if stage.endswith("135m-answers"):
            assert not model.config.fit_values


@pytest.mark.parametrize("arguments", [["index", ""], ["index", "", "--remove"], ["ask", "", "mill?"]])
def test_an_empty_path_is_not_the_current_folder(run, checkpoint, arguments):
    assert run("index a.txt --model", checkpoint)[0] == 0
    status, _, err = run("", *arguments, "--model", checkpoint)
    assert status == 1 and "is empty, so nothing was done" in err
    assert "holds 1 document " in run("index --model", checkpoint)[2]


def test_index_fails_when_it_takes_nothing_or_a_named_file_is_bad(run, checkpoint):
    Path("notes").mkdir()
    assert run("index notes --model", checkpoint)[0] == 1
    Path("notes/b.bin").write_bytes(bytes(range(256)))
    status, _, err = run("index notes --model", checkpoint)
    assert status == 1 and "Nothing was indexed" in err
    status, _, err = run("index notes/b.bin a.txt --model", checkpoint)
    assert status == 1 and "holds 1 document " in err and "b.bin" in err.splitlines()[-1]
    assert run("index notes --model", checkpoint)[0] == 1


@pytest.mark.parametrize("command", ["index notes", "ask notes mill? --min_confidence 0"])
def test_what_was_skipped_is_said(run, checkpoint, command):
    Path("notes").mkdir()
    for name in ("a.txt", "id_rsa"):
        Path("notes", name).write_text("the mill")
    status, _, err = run(f"{command} --model", checkpoint)
    assert status == 0 and "Skipped (a key or credentials): notes/id_rsa\n" in err and err.count("id_rsa") == 1


def test_a_source_line_says_when_its_file_is_out_of_reach_or_has_changed(run, checkpoint):
    run("index a.txt --model", checkpoint)
    assert "out of reach" not in run("ask pic-store mill? --model", checkpoint)[2]
    Path("a.txt").unlink()
    assert "(a stored copy: the file is out of reach)" in run("ask pic-store mill? --model", checkpoint)[2]
    Path("a.txt").write_text("")
    status, out, err = run("ask pic-store mill? --model", checkpoint)
    assert (status, out) == (1, "") and "has changed since it was indexed" in err


def test_names_documents_and_replies_cannot_steer_the_terminal(run, checkpoint, monkeypatch):
    escapes = "\x1b[2J\x9b\x07\r\u202e"
    Path("notes").mkdir()
    name = f"notes/a{escapes}\nSource: forged.txt"
    Path(name).write_text(TEXT)
    Path(f"notes/.{escapes}").write_text("hidden")
    Path(f"notes/b{escapes}").write_bytes(bytes(range(256)))
    Path(os.fsdecode(b"notes/c\x9b.txt")).write_text(TEXT)
    kind = type(AutoModel.from_pretrained(checkpoint).layout)
    monkeypatch.setattr(kind, "text", lambda self, ids: f"a{escapes}b")
    monkeypatch.setattr(Chat, "stream", lambda *_: (piece for piece in escapes))
    commands = [
        ["index", "notes"],
        *(["ask", given, "mill?", "--instruction", "Say."] for given in ("pic-store", "notes", name)),
    ]
    commands += [["compress", name], ["summarize", name, "--sections"], ["inspect", name], ["chat", name]]
    for arguments in [*commands, ["ask", name + "x", "mill?"]]:
        status, out, err = run("", *arguments, "--model", checkpoint, stdin=b"the mill\n")
        out += re.sub(r"\rLoading weights.*", "", err)
        assert status == (arguments not in commands) and "\\x1b[2J" in out, arguments
        assert not set(escapes) - set("[2J") & set(out) and "\nSource: forged" not in out, arguments


def test_a_second_chat_on_one_history_is_refused_and_a_kill_frees_it(run, checkpoint, tmp_path):
    command = [sys.executable, "-m", "pic_compressor_cli", "chat", "book.txt", "--history", "talk"]
    (scratch := tmp_path / "scratch").mkdir()
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, "TMPDIR": str(scratch)})
    with subprocess.Popen([*command, "--max_new_tokens", "2", "--model", checkpoint], **pipes) as first:
        first.stdin.write(b"the mill\n")
        first.stdin.flush()
        while not Path("talk").exists() and first.poll() is None:
            time.sleep(0.1)
        status, _, err = run("chat --history talk --model", checkpoint, stdin=b"the river\n")
        first.kill()
    assert status == 1 and "Another chat is using talk" in err
    assert not [file for file in scratch.rglob("*") if file.is_file() or file.name.startswith("tmp")]
    status, _, err = run("chat --history talk --model", checkpoint)
    assert status == 0 and "Resumed after 2 turns" in err


@pytest.mark.parametrize(
    "command, module, extra",
    [
        ("train", "datasets", "[evaluate,train]"),
        ("evaluate", "evaluate", "[evaluate]"),
        ("inspect x", "matplotlib", "[plots]"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(run, monkeypatch, command, module, extra):
    for name in {module, "evaluate"}:
        monkeypatch.setitem(sys.modules, name, None)
    status, _, err = run(command)
    assert status == 1 and f"brillm-pic{extra}" in err and err.count("\n") == 1


def test_the_everyday_commands_need_no_extra(run, python, base, checkpoint):
    tiny.make_model(base, carrier="embeddings").save_pretrained("pic")
    script = """
import sys
sys.modules.update(datasets=None, evaluate=None, matplotlib=None, psutil=None)
from pic_compressor_cli.__main__ import main
commands = ["compress a.txt", "ask a.txt mill? --min_confidence 0", "index a.txt", "chat"]
commands += ["summarize a.txt", "export a.txt Who?"]
sys.stdin = open("a.txt")
assert [main([*command.split(), "--model", "pic"]) for command in commands] == [0] * 6
"""
    python(script)
    assert Path("prompt.safetensors").exists()
