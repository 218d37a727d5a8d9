"""Saving, remote code, pushing, cards and PEFT."""

import json
import re

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, pipeline

from modeling_brillm_cs.card import write_card
from modeling_brillm_cs.cli import main
from modeling_brillm_cs.configuration_brillm_cs import MEMORY_NAMES
from modeling_brillm_cs.training.corpus import Windows
from modeling_brillm_cs.training.trainer import BrillmCsTrainer, BrillmCsTrainingArguments

from .conftest import QUICK, random_tokens, tiny_model

PUSH = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, pipeline
from modeling_brillm_cs.cli import main
from modeling_brillm_cs.training.corpus import Windows
from modeling_brillm_cs.training.trainer import BrillmCsTrainer, BrillmCsTrainingArguments

model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
stock = Trainer(model, TrainingArguments("stock", hub_model_id="user/stock", use_cpu=True), processing_class=tokenizer)
stock.push_to_hub()
pipeline("text-generation", model, tokenizer=tokenizer).push_to_hub("user/pipeline")
each_save = dict(push_to_hub=True, hub_strategy="checkpoint", max_steps=2, save_steps=1, use_cpu=True)
args = TrainingArguments("running", hub_model_id="user/running", **each_save)
Trainer(AutoModelForCausalLM.from_pretrained(sys.argv[1]), args, train_dataset=Windows(torch.arange(40), 4)).train()

model.publish_phrases = True
stock.push_to_hub()
model.push_to_hub("user/model")
model.push_to_hub("user/model", revision="small", quantize=True)
args = BrillmCsTrainingArguments(sys.argv[1], hub_model_id="user/trainer", use_cpu=True)
BrillmCsTrainer(model, args, processing_class=tokenizer).push_to_hub()
flags = "--push_to_hub --publish_phrases --hub_model_id=user/flag --hub_strategy=every_save"
main(["train", *flags.split(), *sys.argv[2:]])
"""
LOAD = """
import json, torch
from transformers import AutoModel, AutoModelForCausalLM, pipeline

def logits(auto, repo, **options):
    model = auto.from_pretrained(repo, trust_remote_code=True, **options)
    assert type(model).__module__.startswith("transformers_modules")
    return model(torch.tensor([[300, 301, 300]])).logits[0, -1].tolist()

generator = pipeline("text-generation", "user/model", trust_remote_code=True)
found = {
    "auto": logits(AutoModel, "user/model"),
    "causal": logits(AutoModelForCausalLM, "user/model", device_map="auto"),
    "revision": logits(AutoModel, "user/model", revision="small"),
    "text": generator("The dog", do_sample=False, max_new_tokens=6),
}
if not OFFLINE:
    found["trainer"], found["stock"] = logits(AutoModel, "user/trainer"), logits(AutoModel, "user/stock")
    found["subfolder"] = logits(AutoModel, "user/nested", subfolder="zh")
    AutoModel.from_pretrained("user/model", trust_remote_code=True).save_pretrained("again")
    found["saved again"] = logits(AutoModelForCausalLM, "again")
    exec(SNIPPET)
print(json.dumps(found))
"""


def test_push_then_load_where_the_package_is_not_installed(trained, corpus, hub, python, bare_python, tmp_path):
    python(PUSH, trained, f"--data={corpus}", f"--output_dir={tmp_path}/run", "--max_steps=2", *QUICK, env=hub.env)
    commits = [(repo, {name.rpartition("/")[2] for name in files}) for (repo, _), files in hub.commits.items() if files]
    assert not [repo for repo, names in commits if "training_args.bin" in names]
    assert ["model.safetensors" in names for repo, names in commits if repo == "user/stock"] == [False, True]
    for unasked in ("user/pipeline", "user/running"):
        assert {"model.safetensors" in names for repo, names in commits if repo == unasked} == {False}
    for repo in ("user/model", "user/trainer", "user/flag"):
        files = hub.files(repo)
        assert {name for name in files if not name.endswith(".py")} == {
            "README.md", "config.json", "generation_config.json", "model.safetensors", "tokenizer.json",
            "tokenizer_config.json", ".gitignore",
        }  # fmt: skip
        assert f'model="{repo}"' in files["README.md"].decode() and b"Kneser-Ney 5-grams |" in files["README.md"]
        for secret in (str(tmp_path.parent), corpus.stem, hub.env["HF_TOKEN"], "here often"):
            assert [name for name, data in files.items() if secret.encode() in data] == []
    # transformers looks for code at a repository's root, even for a model in a subfolder.
    nested = {name if name.endswith(".py") else f"zh/{name}": data for name, data in hub.files("user/model").items()}
    hub.commit("user/nested", nested)

    snippet = re.search("```python\n(.*?)```", hub.files("user/flag")["README.md"].decode(), re.S)[1]
    printed = bare_python(f"OFFLINE, SNIPPET = False, {snippet!r}" + LOAD, env=hub.env)
    offline = bare_python("OFFLINE = True" + LOAD, env={**hub.env, "HF_HUB_OFFLINE": "1"})
    found = json.loads(printed.splitlines()[-1])
    assert printed.startswith("The") and json.loads(offline).items() <= found.items()
    assert found.pop("text") == pipeline("text-generation", str(trained))("The dog", do_sample=False, max_new_tokens=6)
    expected = AutoModel.from_pretrained(trained)(torch.tensor([[300, 301, 300]])).logits[0, -1]
    assert 1e-4 < (torch.tensor(found.pop("revision")) - expected).abs().max() < 0.2
    for name, logits in found.items():
        assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=1e-4, msg=name)


def test_phrases_are_not_pushed_unasked(trained, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(HfApi, "create_repo", lambda *args, **kwargs: pytest.fail("a repository was made"))
    model = AutoModel.from_pretrained(trained)
    for push in (
        lambda: model.push_to_hub("user/model"),
        lambda: model.save_pretrained(tmp_path, push_to_hub=True),
        lambda: BrillmCsTrainer(model, BrillmCsTrainingArguments(tmp_path)).push_to_hub(),
        lambda: BrillmCsTrainer(model, BrillmCsTrainingArguments(tmp_path, push_to_hub=True)),
    ):
        with pytest.raises(ValueError, match="phrases of its training text"):
            push()
    with pytest.raises(SystemExit, match="--publish_phrases"):
        main(["train", f"--data={corpus}", f"--output_dir={tmp_path}", "--push_to_hub", *QUICK])
    assert not list(tmp_path.iterdir())
    tiny_model(prior_order=2).check_publishable()


def test_consent_is_not_saved_and_the_users_ignore_rules_stay(trained, tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    model = AutoModel.from_pretrained(trained)
    model.save_pretrained(tmp_path)
    model.publish_phrases = True
    model.save_pretrained(tmp_path)
    assert (tmp_path / ".gitignore").read_text() == "mine\ntraining_args.bin\n"
    assert not AutoModel.from_pretrained(tmp_path).publish_phrases


@pytest.mark.parametrize("memory", MEMORY_NAMES)
def test_everything_survives_saving(memory, tmp_path):
    model, tokens = tiny_model(memory=memory, sketch_matrix="rademacher"), random_tokens(2, 20)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        other = AutoModel.from_pretrained(tmp_path, dtype=dtype, device_map="cpu")
        assert other.dtype == dtype and other.generate(tokens, max_new_tokens=2).shape == (2, 22)
        assert (other(tokens).logits - model(tokens).logits).abs().mean() < 0.05


def test_eight_bits_are_stored_and_floats_are_loaded(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path, quantize=True)
    assert load_file(tmp_path / "model.safetensors")["network.edges.weight"].dtype == torch.int8
    table = AutoModel.from_pretrained(tmp_path).network.edges.weight
    assert table.requires_grad
    assert_close(table, model.network.edges.weight, atol=float(table.detach().abs().max()) / 250, rtol=0)


def test_a_newer_format_and_a_push_without_a_tokenizer_are_refused(tmp_path):
    model = tiny_model()
    model.config.format_version += 1
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="format version 4.*Upgrade"):
        AutoModel.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="No tokenizer"):
        model._saved_tokenizer(None)


def test_a_card_keeps_text_as_text_and_drops_results_that_no_longer_hold(trained, tmp_path):
    model = AutoModel.from_pretrained(trained)
    model.config.run["data"]["name"] = "<script>\n# {{ 7 * 7 }}"
    write_card(model, tmp_path, "user/model")
    card = ModelCard.load(tmp_path / "README.md")
    assert r"\<script\> \# {{ 7 \* 7 }}" in card.text and "Licence of the data: CC0" in card.text
    assert card.data.eval_results[0].metric_value == model.config.run["results"]["perplexity"]["BriLLM-CS"]
    model.network.shared_bias.data += 0.01
    write_card(model, tmp_path, "user/model")
    card = ModelCard.load(tmp_path / "README.md")
    assert "changed since the recorded run" in card.text and not card.data.eval_results
    (tmp_path / "README.md").write_text(card.content.replace("## Limits", "My remarks.\n\n## Limits"))
    with pytest.raises(FileExistsError):
        write_card(model, tmp_path, "user/model")


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["shared", "readout", "node_vectors", "gate_out"]},
        {"target_modules": "all-linear"},
        {"target_modules": [], "target_parameters": ["edges.weight"]},
    ],
    ids=["modules", "all-linear", "table"],
)
def test_lora_trains_saves_reloads_and_merges(targets, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    tokens, base = random_tokens(2, 20), AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    untouched = base(tokens).logits
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, **targets))
    args = TrainingArguments(tmp_path, max_steps=5, learning_rate=0.03, use_cpu=True, save_strategy="no")
    Trainer(model, args, train_dataset=Windows(random_tokens(200), 10)).train()
    tuned = model.eval()(tokens).logits
    assert (tuned - untouched).abs().max() > 0.02
    model.save_pretrained(tmp_path / "adapter")
    assert all("lora_" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert_close(loaded(tokens).logits, tuned, atol=1e-4, rtol=1e-4)
    text = loaded.generate(input_ids=tokens, max_new_tokens=4)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(tokens).logits, tuned, atol=1e-4, rtol=1e-4)
    assert torch.equal(merged.generate(tokens, max_new_tokens=4), text)


def test_the_pipeline_batches_prompts(trained):
    generator = pipeline("text-generation", str(trained), tokenizer=AutoTokenizer.from_pretrained(trained))
    prompts, settings = ["The dog", "The owl here often"], dict(do_sample=False, max_new_tokens=4)
    assert generator(prompts, batch_size=2, **settings) == [generator(prompt, **settings) for prompt in prompts]
