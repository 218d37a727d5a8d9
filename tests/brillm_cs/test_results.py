"""The results page says what the benchmarks recorded, on the weights that ship."""

import json
import shutil

import pytest
import torch

from benchmarks.brillm_cs import harness, recovery, report
from modeling_brillm_cs import BrillmCsConfig
from modeling_brillm_cs.evaluation import FIVE_GRAMS, FIVE_GRAMS_AND_COUNTS, GRAPH_ALONE, GRAPH_AND_COUNTS


@pytest.mark.parametrize("file", sorted(harness.DOCS.glob("results/brillm-cs-*.json")), ids=lambda file: file.stem)
def test_a_results_file_measured_the_shipped_weights(file):
    results = json.loads(file.read_bytes())
    assert results["checkpoints"] or file == harness.results_file("recovery")  # which has no weights
    assert harness.is_current(results), "A shipped checkpoint has changed since. Run the benchmark again."


def test_one_changed_byte_outdates_a_result(tmp_path, monkeypatch):
    weights = shutil.copytree(harness.SHIPPED / "wiki-en", tmp_path / "wiki-en") / "model.safetensors"
    monkeypatch.setattr(harness, "SHIPPED", tmp_path)
    content = bytearray(weights.read_bytes())
    content[-1] ^= 1
    weights.write_bytes(content)
    assert not harness.is_current(harness.recorded("speed"))


@pytest.mark.parametrize("name", ["wiki-en", "wiki-zh"])
def test_the_card_and_the_page_give_the_same_perplexities(name):
    card = BrillmCsConfig.from_pretrained(harness.SHIPPED / name).run["results"]["perplexity"]
    page = harness.recorded(name)["perplexity"]
    for row, alone, mixed in (
        (GRAPH_AND_COUNTS, GRAPH_ALONE, GRAPH_AND_COUNTS),
        (FIVE_GRAMS, FIVE_GRAMS, FIVE_GRAMS_AND_COUNTS),
    ):
        assert (page[row]["alone"], page[row]["sketch"]) == pytest.approx((card[alone], card[mixed]), rel=0.005)


def test_the_page_holds_the_recorded_tables():
    assert report.filled_page() == report.PAGE.read_text(encoding="utf-8")


def test_the_published_mean_is_blind_to_order_and_a_projection_is_not():
    energies = torch.randn(recovery.VOCABULARY, recovery.WIDTH)
    forwards, backwards = [3, recovery.VOCABULARY + 5], [5, recovery.VOCABULARY + 3]
    for name, is_blind in (("mean", True), ("projection", False)):
        matrix = recovery.energy_memory_matrix(name, recovery.WIDTH, energies)
        assert torch.allclose(matrix[:, forwards].sum(1), matrix[:, backwards].sum(1), atol=1e-5) == is_blind
