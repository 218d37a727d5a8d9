"""Every recorded figure was measured on the weights that ship."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import pic_compressor
from benchmarks.pic import harness


@pytest.mark.parametrize("path", sorted(harness.RESULTS.glob("pic-*.json")), ids=lambda path: path.stem)
def test_a_results_file_measured_the_shipped_weights(path):
    parts = []
    json.loads(path.read_bytes(), object_hook=lambda part: parts.append(part) or part)
    stamped = [part for part in parts if "checkpoints" in part]
    assert stamped, "It does not say which weights it measured: see `harness.stamp`."
    stamps = {json.dumps(part["checkpoints"]): part for part in stamped}
    stale = [stamp for stamp, part in stamps.items() if not harness.is_current(part)]
    assert not stale, "A shipped checkpoint has changed since. Run the benchmark again."


@pytest.mark.parametrize("file", ["model.safetensors", "answer_adapter/adapter_model.safetensors"])
def test_one_changed_weight_outdates_a_result(file, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(pic_compressor.DEFAULT_CHECKPOINT, tmp_path / "shipped"))
    monkeypatch.setattr(harness, "SHIPPED", tmp_path.resolve())
    result = harness.stamp(str(folder))
    assert harness.is_current(result) and not harness.is_current({})
    weights = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    weights[max(weights)].view(-1)[0] += 1
    save_file(weights, folder / file)
    assert not harness.is_current(result)
