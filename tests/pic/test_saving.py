"""A save replaces its own earlier output and nothing else, and a kill leaves nothing that lasts."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from transformers import AutoModel, Trainer

from pic_compressor import Chat, Memory
from pic_compressor.model.hub import checkpoint_folder
from pic_compressor.model.hub.checkpoints import save_card
from pic_compressor.model.hub.saving import draft_folder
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
    return {name: Path(folder, name).read_bytes() for name in checkpoint_folder.file_names(folder)}


@pytest.fixture
def compressor(checkpoint):
    return AutoModel.from_pretrained(checkpoint)


def test_a_memory_or_chat_replaces_only_its_own_kind(compressor, checkpoint, tmp_path):
    memory, chat = compressor.compress("a mill"), Chat(compressor)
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
def test_a_memory_replaces_one_of_an_earlier_release(compressor, tmp_path, length):
    (path := tmp_path / "a").write_bytes((tiny.FORMAT_1 / "kv.memory").read_bytes()[:length])
    path.chmod(0o640)
    compressor.compress("a mill", slots=1).save(path)
    assert len(Memory.load(path)) == 1 and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "name",
    ["README.md", "config.json", "remote_code/modeling_pic.py", "run.json", "model.safetensors", "tokenizer.json"],
)
def test_a_checkpoint_replaces_no_file_of_the_users(compressor, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"model_type": "mine"}')
    with pytest.raises(ValueError, match=f"{name} exists"):
        compressor.save_pretrained(tmp_path)
    assert contents(tmp_path) == {name: b'{"model_type": "mine"}'}


def test_a_checkpoint_replaces_an_earlier_one_unless_its_card_was_edited(compressor, base, tmp_path):
    def save_earlier():
        tiny.make_model(base, carrier="embeddings").save_pretrained(tmp_path)

    save_earlier()
    # Code at the top, as 0.5.0 saved it, and a part that the next checkpoint lacks.
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "part").mkdir()
    for name in ("modeling_pic.py", "edited.py", "part/adapter_config.json"):
        (tmp_path / name).write_text("earlier")
        record["files"][name] = [checkpoint_folder.file_checksum(tmp_path / name)]
    checkpoint_folder.write_record(tmp_path, record)
    users_files = {"notes.txt": b"mine", "edited.py": b"mine", "remote_code/mine.py": b"mine"}
    for name, data in users_files.items():
        (tmp_path / name).write_bytes(data)
    compressor.save_pretrained(tmp_path)
    compressor.save_pretrained(tmp_path / "clean")
    clean = contents(tmp_path / "clean")
    shutil.rmtree(tmp_path / "clean")
    assert contents(tmp_path) == clean | users_files and not (tmp_path / "part").exists()

    save_earlier()
    with (tmp_path / "README.md").open("a") as card:
        card.write("\nMy compressor remarks.\n")
    before = contents(tmp_path)
    for save in (compressor.save_pretrained, lambda folder: save_card(compressor, folder)):
        with pytest.raises(ValueError, match="README.md exists"):
            save(tmp_path)
    assert contents(tmp_path) == before


def test_an_answer_adapter_is_saved_and_replaced_with_its_checkpoint(compressor, base, tmp_path):
    for scale in (1, 2):
        adapted = tiny.make_model(base, answer_rank=2)
        adapted.answer_adapter.up[0].data += scale
        adapted.save_pretrained(tmp_path)
        assert AutoModel.from_pretrained(tmp_path).answer_adapter.up[0].equal(adapted.answer_adapter.up[0])
    compressor.save_pretrained(tmp_path)
    assert not (tmp_path / "answer_adapter").exists() and AutoModel.from_pretrained(tmp_path).answer_adapter is None


@pytest.mark.parametrize("moves", [1, 2, 12])
def test_a_save_that_broke_off_can_be_repeated(compressor, base, tmp_path, monkeypatch, moves):
    compressor.save_pretrained(tmp_path)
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


def test_a_checkpoint_replaces_the_card_that_the_stock_trainer_put_over_its_own(compressor, tmp_path):
    trainer = Trainer(compressor, arguments(tmp_path))
    trainer.save_model()
    trainer.create_model_card()
    assert "# PIC compressor" not in (tmp_path / "README.md").read_text()
    trainer.save_model()
    assert "# PIC compressor" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("folder", [".", "checkpoint-5"])
def test_the_stock_trainers_arguments_are_ignored_in_the_folder_that_it_uploads(compressor, tmp_path, folder):
    (tmp_path / ".gitignore").write_text("mine")
    for _ in range(2):
        compressor.save_pretrained(tmp_path / folder)
    assert (tmp_path / ".gitignore").read_text().split() == ["mine", "training_args.bin"]


@pytest.mark.parametrize("error", [SafetensorError("full"), Exception("full"), OSError("full")])
def test_each_librarys_failed_write_is_an_os_error(tmp_path, error):
    with pytest.raises(OSError, match="Could not write"), draft_folder(tmp_path):
        raise error
    with pytest.raises(ValueError), draft_folder(tmp_path):
        raise ValueError("a text that quotes (os error 28)")


def test_an_adapter_replaces_only_its_like(compressor, checkpoint, tmp_path):
    trainer = PicTrainer(get_peft_model(compressor, LoraConfig(target_modules=["q_proj"])), arguments(tmp_path))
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
def test_a_kill_keeps_the_old_file_and_leaves_no_lasting_draft(compressor, checkpoint, tmp_path, number):
    (tmp_path / "a.txt").write_text("the mill")
    shutil.copy(tiny.FORMAT_1 / "kv.memory", tmp_path / "a.txt.memory")
    before = contents(tmp_path)
    command = [sys.executable, "-c", KILL_WHILE_WRITING, str(number.value), "compress", tmp_path / "a.txt"]
    status = subprocess.run([*command, "--model", checkpoint]).returncode
    if number == signal.SIGKILL:
        assert status == -number and len(list(tmp_path.glob(".pic-draft-*"))) == 2
        compressor.compress("a").save(tmp_path / "other")
        (tmp_path / "other").unlink()
    else:
        assert status == 128 + number
    assert contents(tmp_path) == before
