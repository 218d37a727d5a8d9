"""Checkpoints that releases 0.4.0 and 0.5.0 wrote, beside the outputs that they gave for them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import modeling_brillm_cs  # noqa: F401

FOLDERS = Path(__file__).parent


@pytest.mark.parametrize("name", ["version_1/hybrid", "version_1/learned", "version_1/published", "version_2/wide"])
@torch.no_grad()
def test_an_earlier_checkpoint_gives_the_same_outputs_and_saves_again(name, backend, tmp_path):
    expected = load_file(FOLDERS / name / "outputs.safetensors")
    model, report = AutoModelForCausalLM.from_pretrained(FOLDERS / name, output_loading_info=True)
    assert not any(report.values())
    model.save_pretrained(tmp_path)
    for loaded in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        tokens = expected["tokens"]
        assert_close(loaded(tokens).logits, expected["logits"], atol=2e-4, rtol=1e-4)
        generated = loaded.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=12)
        assert torch.equal(generated, expected["generated"])
