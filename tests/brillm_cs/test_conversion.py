"""Models of BriLLM 0.5, against a plain reference of its authors' decoding."""

import json
import string
from fractions import Fraction

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.brillm_cs.brillm_reference import ReferenceBrillm, write_random_brillm
from modeling_brillm_cs import BrillmCsForCausalLM
from modeling_brillm_cs.cli import main
from modeling_brillm_cs.conversion import brillm_tokenizer

from .conftest import random_tokens

TOKENS = ["<unk>", *string.ascii_lowercase, " ", ".", "T", "猫", "睡"]


@pytest.fixture
def files(tmp_path):
    return write_random_brillm(tmp_path, TOKENS, edges=500, width=8)


def reference(files):
    frequencies = torch.tensor([list(row.values()) for row in json.loads(files[2].read_text()).values()])
    return ReferenceBrillm(torch.load(files[0]), TOKENS, frequencies > 0)


def convert(files, folder, *flags):
    main(
        ["convert", str(files[0]), f"--vocabulary={files[1]}", f"--edges={files[2]}", f"--output_dir={folder}", *flags]
    )


@pytest.mark.parametrize("length", [1, 2, 9, 480])
def test_greedy_text_is_that_of_their_decode(length, files, backend):
    prompt = random_tokens(1, length, seed=length)
    text = BrillmCsForCausalLM.from_brillm(*files).generate(prompt, max_new_tokens=33)[0].tolist()
    assert text == reference(files).decode(prompt[0].tolist(), 33, shuffle=False)


def test_a_token_follows_itself_only_when_asked_and_the_limit_is_theirs(tmp_path):
    files = write_random_brillm(tmp_path, TOKENS, edges=len(TOKENS) ** 2, width=8)
    model, prompts = BrillmCsForCausalLM.from_brillm(*files[:2]), random_tokens(20, 3)
    assert model.generate(prompts, max_new_tokens=20)[:, 2:].diff().all()
    assert not model.generate(prompts, max_new_tokens=20, no_self_edges=False)[:, 2:].diff().all()
    with pytest.raises(ValueError, match="514 tokens.*at most 513"):
        model.generate(random_tokens(1, 510), max_new_tokens=9)


def test_the_command_reads_a_training_checkpoint_and_writes_an_ordinary_one(files, tmp_path, capsys):
    expected = reference(files).decode([TOKENS.index(character) for character in "the 猫"] + [0], 12, shuffle=False)
    torch.save({"model_state_dict": torch.load(files[0]), "epoch": 1, "args": {"sparse": True}}, files[0])
    convert(files, tmp_path / "model")
    inputs = AutoTokenizer.from_pretrained(tmp_path / "model")("the 猫?", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.generate(**inputs, max_new_tokens=12)[0].tolist() == expected
    capsys.readouterr()
    main(["generate", "the 猫?", f"--model={tmp_path}/model", "--temperature=0", "--max_new_tokens=12"])
    assert capsys.readouterr().out == "".join(TOKENS[token] for token in expected if token) + "\n"
    assert "converted from" in (tmp_path / "model" / "README.md").read_text()


@pytest.mark.parametrize("memory", ["sketch", "hybrid", "learned", "projection"])
@torch.no_grad()
def test_another_memory_starts_near_the_mean(memory, files):
    tokens = random_tokens(16, 32)
    expected = BrillmCsForCausalLM.from_brillm(*files)(tokens).last_hidden_state
    found = BrillmCsForCausalLM.from_brillm(*files, memory=memory)(tokens).last_hidden_state
    constant = (expected - expected.mean((0, 1))).square().mean()
    assert (found - expected).square().mean() < (1.1 if memory == "projection" else 0.8) * constant


def test_it_takes_a_sketch_and_heavy_hitters_and_is_fine_tuned(files, corpus, tmp_path, capsys):
    convert(files, tmp_path / "model", "--memory=sketch", "--count_sketch_bytes=4096")
    capsys.readouterr()
    (tmp_path / "unseen.txt").write_text("The dog here often barks. The owl there often hunts.")
    main(["evaluate", f"{tmp_path}/unseen.txt", f"--model={tmp_path}/model", "--json"])
    before = json.loads(capsys.readouterr().out)["perplexity"]
    flags = [f"--data={corpus}", f"--eval_data={tmp_path}/unseen.txt", f"--output_dir={tmp_path}/tuned", "--use_cpu"]
    main(["train", f"--from_model={tmp_path}/model", *flags, "--max_steps=30", "--sequence_length=8"])
    run = json.loads((tmp_path / "tuned" / "config.json").read_text())["run"]
    after, alone = run["results"]["perplexity"], "BriLLM-CS without heavy hitters"
    assert after["BriLLM-CS"] < after[alone] < 0.8 * before[alone] and run["recipe"]["edge_weight_decay"] == 0


def test_subwords_need_their_own_tokenizer(files, tmp_path):
    backend = Tokenizer(models.BPE(unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    backend.train_from_iterator(["the cat sat"] * 3, trainers.BpeTrainer(special_tokens=["[PAD]", "[UNK]"]))
    backend.save(str(file := tmp_path / "bpe.json"))
    (vocabulary := tmp_path / "subwords.json").write_text(json.dumps(backend.get_vocab()))
    assert brillm_tokenizer(vocabulary, file)("the cat").input_ids == backend.encode("the cat").ids
    with pytest.raises(ValueError, match="has subwords"):
        brillm_tokenizer(vocabulary)
    with pytest.raises(ValueError, match="same tokens"):
        brillm_tokenizer(files[1], file)
    with pytest.raises(ValueError, match="not a tokenizer"):
        brillm_tokenizer(vocabulary, files[1])


@pytest.mark.parametrize(
    "which, content, message",
    [
        (0, "version https://git-lfs.github.com/spec/v1", "cannot be read as tensors"),
        (0, {"weights": Fraction(1, 2)}, "cannot be read as tensors"),
        (0, {"network.0": torch.zeros(1)}, "one table for each node"),
        (0, {"weights": torch.zeros(1, 1, 1)}, "has no biases"),
        (1, '{"a": 0, "b": 2}', "not a vocabulary"),
        (1, '{"a": 0}', "32 nodes.* 1 tokens"),
        (2, '{"a": {"b": 0}}', "500 edges.* lists 1,023"),
        (2, '{"a": 0}', "not an edge list"),
        (2, '{"a": {"b"', "not the JSON"),
    ],
)
def test_wrong_files_are_named_and_nothing_is_written(which, content, message, files, tmp_path):
    files[which].write_text(content) if isinstance(content, str) else torch.save(content, files[which])
    with pytest.raises(SystemExit, match=message):
        convert(files, tmp_path / "model")
    assert not (tmp_path / "model").exists()
    with pytest.raises(SystemExit, match="not empty"):
        convert(files, tmp_path)
