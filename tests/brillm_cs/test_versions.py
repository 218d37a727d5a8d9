"""Checkpoints that release 0.4.0 wrote, beside the outputs that it gave for them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import modeling_brillm_cs  # noqa: F401

FOLDERS = Path(__file__).with_name("version_1")


@pytest.mark.parametrize("name", ["hybrid", "learned", "published"])
@torch.no_grad()
def test_a_version_1_checkpoint_gives_the_same_outputs_and_saves_again(name, backend, tmp_path):
    expected = load_file(FOLDERS / name / "outputs.safetensors")
    model, report = AutoModelForCausalLM.from_pretrained(FOLDERS / name, output_loading_info=True)
    assert not any(report.values())
    model.save_pretrained(tmp_path)
    for loaded in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        tokens = expected["tokens"]
        assert_close(loaded(tokens).logits, expected["logits"], atol=2e-4, rtol=1e-4)
        generated = loaded.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=12)
        assert torch.equal(generated, expected["generated"])
