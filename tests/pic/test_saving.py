"""A save replaces its own earlier output and nothing else, and a kill leaves nothing that lasts."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, Trainer

from pic_compressor import Chat, Memory
from pic_compressor.model.hub import checkpoint_folder
from pic_compressor.model.hub.checkpoints import save_card
from pic_compressor.training import PicTrainer

from . import tiny
from .test_training import arguments

KILL_WHILE_WRITING = """
import os, sys
from pic_compressor_cli.__main__ import main
os.fsync = lambda file: os.kill(os.getpid(), int(sys.argv[1]))
main(sys.argv[2:])
"""


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.fixture
def own(checkpoint):
    return AutoModel.from_pretrained(checkpoint)


def test_a_memory_or_chat_replaces_only_its_own_kind(own, checkpoint, tmp_path):
    memory, chat = own.compress("a mill"), Chat(own)
    memory.save(tmp_path / "memory")
    chat.save(tmp_path / "chat")
    (tmp_path / "notes.memory").write_text('"format":"pic-memory"')
    shutil.copy(Path(checkpoint, "model.safetensors"), tmp_path)
    before = contents(tmp_path)
    for saved, other in ((memory, "chat"), (chat, "memory")):
        for name in (other, "notes.memory", "model.safetensors", "."):
            with pytest.raises(ValueError, match="left as it is"):
                saved.save(tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("length", [None, 0, -9], ids=["whole", "empty", "torn"])
def test_a_memory_replaces_one_of_an_earlier_release(own, tmp_path, length):
    (path := tmp_path / "a").write_bytes((tiny.FORMAT_1 / "kv.memory").read_bytes()[:length])
    path.chmod(0o640)
    own.compress("a mill", slots=1).save(path)
    assert len(Memory.load(path)) == 1 and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "name", ["README.md", "config.json", "memory.py", "run.json", "model.safetensors", "tokenizer.json"]
)
def test_a_checkpoint_replaces_no_file_of_the_users(own, tmp_path, name):
    (tmp_path / name).write_text('{"model_type": "mine"}')
    with pytest.raises(ValueError, match=f"{name} exists"):
        own.save_pretrained(tmp_path)
    assert contents(tmp_path) == {name: b'{"model_type": "mine"}'}


@pytest.mark.parametrize("is_listed", [True, False], ids=["this release", "0.4.0"])
def test_a_checkpoint_replaces_an_earlier_one_unless_its_card_was_edited(own, base, tmp_path, is_listed):
    def save_earlier():
        tiny.make_model(base, carrier="embeddings").save_pretrained(tmp_path)
        if not is_listed:
            record = json.loads((tmp_path / "run.json").read_text())
            (tmp_path / "run.json").write_text(json.dumps({"weights": record["weights"]}))
            (tmp_path / "memory.py").write_text("# as an earlier release had it\n")

    save_earlier()
    (tmp_path / "notes.txt").write_text("mine")
    own.save_pretrained(tmp_path)
    own.save_pretrained(tmp_path / "clean")
    clean = contents(tmp_path / "clean")
    shutil.rmtree(tmp_path / "clean")
    assert contents(tmp_path) == clean | {"notes.txt": b"mine"}

    save_earlier()
    with (tmp_path / "README.md").open("a") as card:
        card.write("\nMy own remarks.\n")
    before = contents(tmp_path)
    for save in (own.save_pretrained, lambda folder: save_card(own, folder)):
        with pytest.raises(ValueError, match="README.md exists"):
            save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moves", [1, 2, 12])
def test_a_save_that_broke_off_can_be_repeated(own, base, tmp_path, monkeypatch, moves):
    own.save_pretrained(tmp_path)
    other, steps, put = tiny.make_model(base, carrier="embeddings"), iter(range(moves)), checkpoint_folder.put_in_place
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def interrupted(*paths):
            if next(steps, None) is None:
                raise KeyboardInterrupt
            put(*paths)

        patch.setattr(checkpoint_folder, "put_in_place", interrupted)
        other.save_pretrained(tmp_path)
    tiny.make_model(base, form="corrected").save_pretrained(tmp_path)
    assert AutoModel.from_pretrained(tmp_path).config.form == "corrected"


def test_a_checkpoint_replaces_the_card_that_the_stock_trainer_put_over_its_own(own, tmp_path):
    trainer = Trainer(own, arguments(tmp_path))
    trainer.save_model()
    trainer.create_model_card()
    assert "# PIC compressor" not in (tmp_path / "README.md").read_text()
    trainer.save_model()
    assert "# PIC compressor" in (tmp_path / "README.md").read_text()


def test_an_adapter_replaces_only_its_like(own, checkpoint, tmp_path):
    trainer = PicTrainer(get_peft_model(own, LoraConfig(target_modules=["q_proj"])), arguments(tmp_path))
    (tmp_path / "README.md").write_text("mine")
    trainer.save_model()
    (added := AutoModel.from_pretrained(checkpoint)).add_adapter(LoraConfig(target_modules=["v_proj"]))
    added.save_pretrained(tmp_path)
    assert "v_proj" in (tmp_path / "adapter_config.json").read_text() and (tmp_path / "README.md").read_text() == "mine"
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "another/model"}')
    for save in (trainer.save_model, added.save_pretrained):
        with pytest.raises(ValueError, match="adapter_config.json exists"):
            save(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_kill_keeps_the_old_file_and_leaves_no_lasting_draft(own, checkpoint, tmp_path, number):
    (tmp_path / "a.txt").write_text("the mill")
    shutil.copy(tiny.FORMAT_1 / "kv.memory", tmp_path / "a.txt.memory")
    before = contents(tmp_path)
    command = [sys.executable, "-c", KILL_WHILE_WRITING, str(number.value), "compress", tmp_path / "a.txt"]
    status = subprocess.run([*command, "--model", checkpoint]).returncode
    if number == signal.SIGKILL:
        assert status == -number and len(list(tmp_path.glob(".pic-draft-*"))) == 2
        own.compress("a").save(tmp_path / "other")
        (tmp_path / "other").unlink()
    else:
        assert status == 128 + number
    assert contents(tmp_path) == before
