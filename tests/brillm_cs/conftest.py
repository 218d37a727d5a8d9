import json
import random

import pytest
import torch
from transformers import GenerationConfig

from modeling_brillm_cs import BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.cli import main

VOCAB = 23
TINY = dict(
    vocab_size=VOCAB, hidden_size=8, memory_size=16, recent_steps=1, sketch_rank=4, max_edges=60, max_positions=64,
    window_size=8, tail_buckets=4, tail_slots=3, pad_token_id=0,
)  # fmt: skip
# Flags that make `brillm-cs train` take a second or two.
QUICK = [
    "--vocab_size=330", "--hidden_size=8", "--memory_size=32", "--max_edges=200", "--window_size=32",
    "--sequence_length=8", "--per_device_train_batch_size=32", "--num_rivals=16", "--held_out=0.1", "--use_cpu",
    "--disable_tqdm=true",
]  # fmt: skip


def random_tokens(*shape, seed=0):
    """Skewed, so that n-grams repeat."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) ** 2 * VOCAB).long()


def tiny_model(config=None, **settings):
    """No weight is left at zero, so that every term counts."""
    torch.manual_seed(0)
    model = BrillmCsForCausalLM.from_corpus(config or BrillmCsConfig(**{**TINY, **settings}), random_tokens(400))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
        if model.config.count_sketch_bytes:
            model.reader.gate_out.bias[-1] = -2  # the share of copies
    model.generation_config = GenerationConfig.from_model_config(model.config)  # so small a vocabulary must repeat
    return model.eval()


def stories(count=120):
    """The verb depends on a word three tokens back, which bigrams cannot see."""
    rng = random.Random(0)
    habits = {"cat": "sleeps", "dog": "barks", "owl": "hunts", "bee": "hums", "猫": "睡"}

    def sentence():
        animal = rng.choice(list(habits))
        return f"The {animal} {rng.choice(['here', 'there', 'outside'])} often {habits[animal]}."

    return [" ".join(sentence() for _ in range(12)) for _ in range(count)]


@pytest.fixture(params=["kernels", "plain"])
def backend(request, monkeypatch):
    if request.param == "kernels":
        pytest.importorskip("numba")
    monkeypatch.setenv("BRILLM_CS_KERNELS", str(int(request.param == "kernels")))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    file = tmp_path_factory.mktemp("corpus") / "private-stories.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in stories()))
    return file


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "stories"
    main(["train", f"--data={corpus}", f"--output_dir={folder}", "--max_steps=150", "--data_license=CC0", *QUICK])
    return folder
