from dataclasses import replace

import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread

from pic_compressor import training
from pic_compressor.similarity import pair_cosines, statistics
from pic_compressor.tasks.inspection import draw, inspect
from pic_compressor_cli.__main__ import main

from . import reference, tiny
from .test_training import arguments

TEXT = tiny.text(12)


@pytest.mark.parametrize("carrier", ["kv", "embeddings"])
def test_a_lossless_slot_is_its_own_token(base, carrier, tmp_path):
    found = inspect(tiny.make_model(base, trained=False, carrier=carrier, segment_size=256), TEXT, ratio=1)
    torch.testing.assert_close(found.to_tokens.diagonal(), torch.ones(len(found.slot_texts)))
    assert "".join(found.slot_texts) == TEXT and found.to_tokens.mean() < 0.9
    draw(found, tmp_path / "a.png")
    assert imread(tmp_path / "a.png").shape == (700, 1200, 4)


@pytest.mark.parametrize("name", ["a.png", "a.svg"])
def test_a_picture_replaces_an_earlier_one_and_no_other_plot(model, tmp_path, name):
    draw(inspect(model, TEXT), path := tmp_path / name)
    first = path.read_bytes()
    draw(found := inspect(model, TEXT + " mill"), path)
    assert path.read_bytes() != first
    (figure := Figure(figsize=(12, 7))).subplots().hist([1, 2, 2])
    figure.savefig(path, dpi=100)
    with pytest.raises(ValueError, match="left as it is"):
        draw(found, path)


@pytest.mark.parametrize("mask", ["block", "global"])
def test_the_mask_drawn_is_the_dense_one_and_heads_share_the_budget(base, mask):
    model = tiny.make_model(base, mask=mask)
    found, tokens = inspect(model, TEXT), model.layout.tokenize(TEXT)
    (segment,) = model.compressor.segments(tokens, len(found.slot_texts))
    assert torch.equal(found.mask, reference.dense_mask(0, segment.edges.tolist(), mask)[0, 0, len(tokens.ids) :] == 0)
    assert found.kept.mean() == pytest.approx(segment.slots / len(tokens.ids))


def test_collapsed_slots_show(base):
    memory = tiny.make_model(base, carrier="embeddings").compress(TEXT, slots=3)
    slots = torch.tensor([[1.0, 0], [2, 0], [-1, 0]])
    expected = {"mean": -1 / 3, "below_0": 2 / 3, "above_0.8": 1 / 3}
    assert statistics(pair_cosines(replace(memory, slots=slots))) == pytest.approx(expected)


def test_training_logs_the_statistics(base, tmp_path):
    model = tiny.make_model(base)
    rows = training.qa_examples(model, tiny.passages(4), training.Mix())
    trainer = training.PicTrainer(model, arguments(tmp_path), train_dataset=rows)
    trainer.train()
    expected = statistics(pair_cosines(model.compress(rows[0]["context"][0])))
    assert {name: trainer.state.log_history[1][f"cosine_{name}"] for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


def test_the_command_prints_slots_and_statistics_and_refuses_a_book(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text, status in ((TEXT, 0), (tiny.text(3000), 1)):
        (tmp_path / "a.txt").write_text(text)
        assert main(["inspect", "a.txt", "--model", checkpoint]) == status
    out, err = capsys.readouterr()
    assert "   0 '" in out and "Rebuilt" in out and "above 0.8" in out and "at most 2,048" in err
    assert (tmp_path / "inspection.png").exists()
