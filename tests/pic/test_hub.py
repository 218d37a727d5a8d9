import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from transformers import AutoModel

from . import tiny

PUSH = """
import sys
from transformers import AutoModel, Trainer, TrainingArguments
from pic_compressor.training import PicTrainer
from pic_compressor_cli.__main__ import main
checkpoint, base = sys.argv[1:]

model = AutoModel.from_pretrained(checkpoint)
try:
    model.push_to_hub("user/refused")
except ValueError as error:
    print(error)
model.push_to_hub("user/direct", base_hub_id="user/base", tags=["mine"])
args = TrainingArguments("notes", use_cpu=True, hub_model_id="user/trainer", hub_token="hf_secret_for_tests")
PicTrainer(model, args).push_to_hub(license="mit", model_name="stock field")
Trainer(model, TrainingArguments("stock", use_cpu=True, hub_model_id="user/stock")).push_to_hub()

flags = "--data notes --segment_size 24 --max_steps 2 --save_steps 1 --eval_size 12 --push_to_hub --data_license CC0"
command = ["train", *flags.split(), "--base", base, "--output_dir", "run", "--hub_model_id", "user/command"]
assert main(command) == 1
assert main([*command, "--base_hub_id", "user/base"]) == 0
"""
LOAD = """
import json, sys, torch
from huggingface_hub import is_offline_mode
from transformers import AutoModel, pipeline
text, revision = sys.argv[1:]
model = AutoModel.from_pretrained("user/direct", trust_remote_code=True, revision=revision, device_map="cpu")
nested = AutoModel.from_pretrained("user/nested", subfolder="pic", trust_remote_code=True, dtype=torch.bfloat16)
model.save_pretrained("again")
if not is_offline_mode():
    model.push_to_hub("user/again")
again = AutoModel.from_pretrained("again", trust_remote_code=True)
answer = pipeline(model="user/direct", revision=revision, trust_remote_code=True)
print(json.dumps({
    "slots": [m.compress(text).slots.tolist() for m in (model, again)],
    "answer": answer(question="Who?", context=text, max_new_tokens=4)["answer"],
    "nested": str(nested.compress(text).slots.dtype),
    "base_revision": model.config.base_revision,
}))
"""


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def test_push_then_load_without_the_package(hub, python, bare_python, base, checkpoint, tmp_path):
    base_commit = hub.add_folder("user/base", Path(base))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "private.txt").write_text("Confidential minutes. " + tiny.text(900))
    earlier = {"weights": "0" * 8, "files": {"modeling_pic.py": ["0" * 8]}}
    hub.commit("user/direct", {"run.json": json.dumps(earlier).encode(), "modeling_pic.py": b"", "handler.py": b""})
    assert "Give its Hub id" in python(PUSH, checkpoint, base, env=hub.env)
    assert not hub.resolve("user/refused")
    assert [name for name in hub.files("user/direct") if name.endswith(".py") and "/" not in name] == ["handler.py"]
    assert (tmp_path / "stock" / "training_args.bin").exists() and "training_args.bin" not in hub.files("user/stock")
    for repo in ("user/direct", "user/trainer", "user/command"):
        files = hub.files(repo)
        assert {"config.json", "model.safetensors", "tokenizer.json", "README.md"} <= set(files)
        assert all(name.endswith((".py", ".json", ".md", ".jinja", ".safetensors")) for name in files)
        assert b"embed_tokens" not in files["model.safetensors"] and b"proj.weight" not in files["model.safetensors"]
        for private in ("hf_secret", "Confidential", str(tmp_path.parent), str(Path(base).parent)):
            assert not [name for name, data in files.items() if private.encode() in data]
    assert ModelCard(hub.files("user/trainer")["README.md"].decode()).data.license == "mit"
    card = ModelCard(hub.files("user/command")["README.md"].decode())
    assert card.data.base_model == ["user/base"]
    assert all(fact in card.text for fact in ("CC0", "| steps | 2 |", "Truncated to the same budget", "## Limits"))

    commit, text = hub.resolve("user/direct"), tiny.text(30)
    # transformers looks for code at a repository's root, whatever the subfolder.
    hub.commit("user/nested", {name: data for name, data in hub.files("user/direct").items() if name.endswith(".py")})
    hub.commit("user/nested", {f"pic/{name}": data for name, data in hub.files("user/direct").items()})
    hub.commit("user/direct", {"model.safetensors": b"a later commit"})
    model = AutoModel.from_pretrained(checkpoint)
    memory = model.compress(text)
    expected = {
        "slots": [memory.slots.tolist()] * 2,
        "answer": model.ask("Who?", memory, 4),
        "nested": "torch.bfloat16",
        "base_revision": base_commit,
    }
    online = bare_python(snippet(card.text) + LOAD, text, commit, env=hub.env)
    assert json.loads(online.splitlines()[-1]) == expected
    assert hub.files("user/again").keys() == hub.files("user/trainer").keys()
    assert all(data == hub.files("user/trainer")[name] for name, data in hub.files("user/again").items() if "/" in name)
    assert json.loads(bare_python(LOAD, text, commit, env={**hub.env, "HF_HUB_OFFLINE": "1"})) == expected


@pytest.mark.parametrize("changed", [False, True])
def test_a_card_shows_only_results_of_its_own_weights(checkpoint, tmp_path, changed):
    model, score = AutoModel.from_pretrained(checkpoint), {"f1": {"mean": 41.5, "low": 40, "high": 43}}
    result = dict(carrier="kv", ratio=4, dtype="float32", documents=2, questions=9, conditions={"memory": score})
    model.record_result("A test", result)
    model.save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)
    model.compressor.memory_token.data += changed
    model.save_pretrained(tmp_path)
    assert ("41.5 (40.0 to 43.0)" in (tmp_path / "README.md").read_text()) != changed
