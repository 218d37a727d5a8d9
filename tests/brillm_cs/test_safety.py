"""Nothing of the user's is replaced, a resumed run is the same run, and the terminal gets only text."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from _brillm_pic.runs import naming_failed_writes
from modeling_brillm_cs.cli import main
from modeling_brillm_cs.training import corpus as corpus_module
from modeling_brillm_cs.training.corpus import Windows, encode
from modeling_brillm_cs.training.resuming import digest
from modeling_brillm_cs.training.trainer import BrillmCsTrainer, BrillmCsTrainingArguments

from .conftest import QUICK, random_tokens, stories, tiny_model

ESCAPE = "\x1b]0;title\x07\x9b2J\r"
FULL_DISK = """
import resource, sys
from modeling_brillm_cs.cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, 120_000))
main(sys.argv[1:])
"""


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def trainer_for(folder, seed=0, **settings):
    args = BrillmCsTrainingArguments(folder, max_steps=2, use_cpu=True, disable_tqdm=True, **settings)
    return BrillmCsTrainer(tiny_model(), args, train_dataset=Windows(random_tokens(400, seed=seed), 6))


@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "model.safetensors", "model-00001-of-00002.safetensors", "state.py"],
)
def test_saving_replaces_no_file_of_the_users(name, tmp_path):
    (tmp_path / name).write_text('{"model_type": "mine"}')
    before, model = contents(tmp_path), tiny_model()
    for save in (model.save_pretrained, model.config.save_pretrained, trainer_for(tmp_path).save_model):
        with pytest.raises(FileExistsError, match=name):
            save(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        model.save_pretrained(tmp_path / name)
    assert contents(tmp_path) == before


def test_saving_replaces_its_own_output_and_leaves_the_rest(tmp_path):
    for name in ("README.md", "notes.py", "training_args.bin"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "state.py").write_text("# as another release wrote it\n")
    tiny_model(memory="sketch").save_pretrained(tmp_path)
    assert AutoModel.from_pretrained(tmp_path).config.memory == "sketch"
    trainer_for(tmp_path).save_model()
    assert before.items() < contents(tmp_path).items()


@pytest.mark.parametrize("name", ["README.md", "tokenizer.json", "graph.py", "checkpoint-7/notes.txt"])
def test_training_replaces_no_file_of_the_users(name, corpus, tmp_path):
    (tmp_path / "checkpoint-7").mkdir()
    (tmp_path / name).write_text("mine")
    for resume in ([], ["--resume"]):
        with pytest.raises(SystemExit, match="did not write|is not empty"):
            main(["train", f"--data={corpus}", f"--output_dir={tmp_path}", "--max_steps=2", *resume, *QUICK])
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize("suffix", ["svg", "png", "pdf"])
def test_inspect_replaces_only_its_own_picture(suffix, trained, tmp_path):
    file = tmp_path / f"path.{suffix}"
    for text in ("The dog", "The owl"):
        main(["inspect", text, f"--model={trained}", f"--output={file}"])
    file.write_text("mine")
    with pytest.raises(SystemExit, match="did not write"):
        main(["inspect", "The dog", f"--model={trained}", f"--output={file}"])
    assert file.read_text() == "mine"


def test_only_the_same_unfinished_run_is_resumed(trained, corpus, tmp_path):
    folder, other = tmp_path / "copy", tmp_path / "other.txt"
    shutil.copytree(trained, folder)
    other.write_text("\n".join(stories(60)))
    flags = ["train", f"--data={corpus}", f"--output_dir={folder}", "--max_steps=150", *QUICK]
    before = contents(folder)
    with pytest.raises(SystemExit, match="is not empty"):
        main(flags)
    with pytest.raises(SystemExit, match="holds a finished model"):
        main([*flags, "--resume"])
    assert contents(folder) == before
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").unlink()
    for change, named in (("--learning_rate=0.5", r"learning_rate \(was .*, is 0.5\)"), (f"--data={other}", "data")):
        with pytest.raises(SystemExit, match=f"differs from it in .*{named}"):
            main([*flags, "--resume", change])
    main([*flags, "--resume"])
    assert (folder / "model.safetensors").read_bytes() == weights


def test_the_trainer_itself_resumes_only_the_same_run(tmp_path):
    trainer_for(tmp_path).train()
    with pytest.raises(ValueError, match="train_dataset"):
        trainer_for(tmp_path, seed=1).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="num_rivals"):
        trainer_for(tmp_path, num_rivals=9).train(resume_from_checkpoint=True)


def test_any_changed_row_of_a_dataset_is_noticed():
    rows = [{"input_ids": tokens} for tokens in random_tokens(3000, 4)]
    assert digest(rows) == digest(list(rows)) != digest([*rows[:1501], {"input_ids": [1]}, *rows[1502:]])


def test_a_full_disk_gives_one_line_and_the_run_can_go_on(trained, corpus, tmp_path):
    flags = ["train", f"--data={corpus}", f"--output_dir={tmp_path}", "--max_steps=2", *QUICK]
    environment = {**os.environ, "BRILLM_CS_KERNELS": "0"}
    done = subprocess.run([sys.executable, "-c", FULL_DISK, *flags], capture_output=True, text=True, env=environment)
    assert done.returncode == 1 and "Traceback" not in done.stderr and "make room and resume" in done.stderr
    main([*flags, "--resume"])
    assert json.loads((tmp_path / "config.json").read_text())["run"]["results"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_each_librarys_failed_write_is_recognised(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained).backend_tokenizer
    for save in (tokenizer.save, lambda path: torch.save(torch.zeros(100_000), path)):
        with pytest.raises(OSError, match="MB of disk free"), naming_failed_writes(trained):
            save("/dev/full")
    with pytest.raises(KeyError), naming_failed_writes(trained):
        raise KeyError("No space left")


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", f"a{ESCAPE}b", "--max_new_tokens=1"],
        ["generate", f"a{ESCAPE}b", "--max_new_tokens=1", "--num_beams=2"],
        ["generate", "a", f"--{ESCAPE}"],
        ["inspect", f"a{ESCAPE}b", f"--output={ESCAPE}.svg"],
        ["evaluate", f"./{ESCAPE}.txt"],
        ["train", "--data=a.txt", f"--recipe={ESCAPE}.yaml"],
    ],
    ids=range(6),
)
def test_escape_sequences_are_spelt_out(arguments, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    try:
        main([*arguments, f"--model={trained}"])
    except SystemExit as stop:
        print(stop)
    printed = "".join(capsys.readouterr())
    assert r"\x1b" in printed and not set(printed) & set("\x1b\x07\x9b\r")


def test_too_much_text_to_evaluate_is_refused_unread(trained, tmp_path, monkeypatch):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(200_000_000)
    for data in (tmp_path / "huge.txt", tmp_path):
        with pytest.raises(SystemExit, match="too large.*20,000,000 characters"):
            main(["evaluate", str(data), f"--model={trained}"])
    (tmp_path / "huge.txt").write_text("word " * 30)
    monkeypatch.setattr(corpus_module, "MAX_EVALUATION_CHARACTERS", 100)
    with pytest.raises(SystemExit, match="too large"):
        main(["evaluate", str(tmp_path), f"--model={trained}"])


def test_a_long_text_gets_the_same_ids_in_parts(trained, monkeypatch):
    tokenizer, texts = AutoTokenizer.from_pretrained(trained), ["\n\n\n".join(stories(3)) + "  猫猫 often", "", "The"]
    for size in (1, 7, 500_000):
        monkeypatch.setattr(corpus_module, "CHARACTERS_PER_BATCH", size)
        assert [ids[1:].tolist() for ids in encode(tokenizer, texts)] == tokenizer(texts).input_ids
