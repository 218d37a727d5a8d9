"""A run goes on only as itself, and training destroys nothing in its folder."""

import resource
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from pic_compressor import training
from pic_compressor.training import Mix, PicTrainer
from pic_compressor_cli.__main__ import main

from . import tiny
from .test_training import arguments


@pytest.fixture
def trainer(base, tmp_path):
    def make(passages=6, config=None, **settings):
        model = tiny.make_model(base, **config or {})
        args = arguments(tmp_path, **dict(save_strategy="steps", save_steps=1, learning_rate=1e-3) | settings)
        return PicTrainer(model, args, train_dataset=training.qa_examples(model, tiny.passages(passages), Mix()))

    return make


@pytest.fixture
def train(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a.txt", "b.txt")):
        Path(name).write_text(tiny.text(300, seed))

    def run(flags=""):
        fixed = "train --data a.txt --segment_size 24 --max_steps 2 --save_steps 1 --eval_size 0 --output_dir run"
        return main([*fixed.split(), "--base", base, *flags.split()]), capsys.readouterr().err

    return run


def test_another_run_is_refused_by_name_and_the_same_one_goes_on(trainer, tmp_path):
    (unbroken := trainer()).train()
    shutil.rmtree(tmp_path / "checkpoint-2")
    for change, message in [
        (dict(passages=7), "training data differs"),
        (dict(learning_rate=0.01, seed=1), "learning_rate was 0.001, and is now 0.01; seed was 42"),
        (dict(max_steps=9), "max_steps was 2"),
        (dict(gradient_accumulation_steps=2), "batch size was 2, and is now 4"),
        (dict(config={"mask": "global"}), "mask was block"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer(**change).train(resume_from_checkpoint=True)
    (resumed := trainer(save_total_limit=1)).train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.model.record["stages"] == unbroken.model.record["stages"]
    resumed.save_model()
    with pytest.raises(ValueError, match="has finished"):
        trainer().train(resume_from_checkpoint=True)


def test_a_checkpoint_of_0_4_resumes_and_its_card_says_what_was_not_checked(trainer, tmp_path):
    trainer().train()
    shutil.rmtree(tmp_path / "checkpoint-2")
    (tmp_path / "checkpoint-1" / "run_settings.json").unlink()
    with pytest.raises(ValueError, match="max_steps was 2.*learning_rate was not 0.01"):
        trainer(learning_rate=0.01, max_steps=3).train(resume_from_checkpoint=True)
    for _ in range(2):
        (resumed := trainer()).train(resume_from_checkpoint=True)
        assert [stage["resumed_on_unchecked_data"] for stage in resumed.model.record["stages"]] == [True]


@pytest.mark.parametrize("name", ["checkpoint-1", "checkpoint-500", "checkpoint-notes"])
def test_rotation_deletes_no_folder_of_the_users(trainer, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "mine.txt").write_text("mine")
    with pytest.raises(ValueError, match=f"{name} is not a PIC checkpoint"):
        trainer(save_total_limit=1).train()
    assert (tmp_path / name / "mine.txt").exists()


def test_the_command_resumes_only_its_own_unfinished_run(train):
    assert train()[0] == 0
    assert "finished model" in train("--resume")[1]
    Path("run/model.safetensors").unlink()
    shutil.rmtree("run/checkpoint-2")
    for flags, message in [
        ("--data b.txt", "the data differs"),
        ("--text_data b.txt", "the text_data differs"),
        ("--learning_rate 0.1", "learning_rate was 0.001"),
        ("--ratios 8", "ratios was [4], and is now [8.0]"),
        ("--dtype bfloat16", "frozen dtype was torch.float32"),
    ]:
        status, err = train(f"--resume {flags}")
        assert status == 1 and message in err
    Path("a.txt").rename("moved.txt")
    assert train("--resume --data moved.txt --logging_steps 1")[0] == 0
    calibration, stage = AutoModel.from_pretrained("run").record["stages"]
    assert calibration["objective"] == "calibration"
    assert stage["steps"] == 2 and "origin" not in stage


def test_the_command_refuses_a_users_folder_before_it_trains(train):
    Path("run").mkdir()
    Path("run/README.md").write_text("mine")
    status, err = train()
    assert status == 1 and "README.md exists" in err
    assert [file.read_text() for file in Path("run").iterdir()] == ["mine"]


@pytest.mark.parametrize("full_at", ["save_model", "_save_optimizer_and_scheduler"])
def test_a_full_disk_gets_one_line_and_the_run_resumes(train, monkeypatch, full_at):
    save, limits = getattr(PicTrainer, full_at), resource.getrlimit(resource.RLIMIT_FSIZE)

    def without_room(self, *args, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if self.state.global_step == 2 else limits[0], limits[1]))
        try:
            save(self, *args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(PicTrainer, full_at, without_room)
        status, err = train()
    assert status == 1 and "make room and resume" in err.splitlines()[-1]
    assert sorted(entry.name for entry in Path("run").iterdir()) == [".gitignore", "checkpoint-1"]
    assert train("--resume")[0] == 0
