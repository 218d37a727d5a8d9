import json
import re
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_brillm_cs.cli import main
from modeling_brillm_cs.evaluation import BIGRAMS, FIVE_GRAMS_AND_COUNTS, GRAPH_ALONE, GRAPH_AND_COUNTS
from modeling_brillm_cs.inspection import trace_path

from . import reference
from .conftest import QUICK

ROOT = Path(__file__).parents[2]


def recorded(folder):
    return json.loads(Path(folder, "config.json").read_text())["run"]


def test_training_learns_what_bigrams_cannot_see(trained, capsys):
    scores = recorded(trained)["results"]["perplexity"]
    assert max(scores[GRAPH_ALONE], scores[GRAPH_AND_COUNTS]) < 0.85 * scores[BIGRAMS]
    for animal, verb in (("dog", "barks"), ("猫", "睡")):
        main(["generate", f"--model={trained}", f"The {animal} there often", "--temperature=0", "--max_new_tokens=3"])
        assert capsys.readouterr().out.startswith(f"The {animal} there often {verb}.")


def test_the_recorded_results_are_those_of_the_weights_as_stored(corpus, tmp_path, capsys):
    unseen, folder = tmp_path / "unseen.txt", tmp_path / "model"
    unseen.write_text("The owl here often hunts. The fox outside often digs. " * 3)
    flags = [f"--data={corpus}", f"--eval_data={unseen}", f"--output_dir={folder}", "--max_steps=20", "--quantize"]
    main(["train", *flags, *QUICK])
    capsys.readouterr()
    main(["evaluate", str(unseen), f"--model={folder}", f"--train_data={corpus}", "--json"])
    assert json.loads(capsys.readouterr().out)["perplexity"] == recorded(folder)["results"]["perplexity"]
    assert FIVE_GRAMS_AND_COUNTS in recorded(folder)["results"]["perplexity"]
    main(["evaluate", str(unseen), f"--model={folder}"])
    assert "in 1 document\n" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/brillm-cs*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_runs(recipe, corpus, tmp_path):
    flags = [f"--recipe={recipe}", f"--data={corpus}", f"--output_dir={tmp_path}", "--max_steps=2"]
    main(["train", *flags, *QUICK, "--memory_size=8" if "published" in recipe.name else "--memory_size=32"])
    assert recorded(tmp_path)["recipe"]["max_steps"] == 2


def test_the_recipe_in_a_card_trains_the_same_weights(trained, corpus, tmp_path):
    (tmp_path / "recipe.yaml").write_text(re.search("```yaml\n(.*?)```", (trained / "README.md").read_text(), re.S)[1])
    main(
        ["train", f"--recipe={tmp_path}/recipe.yaml", f"--data={corpus}", f"--output_dir={tmp_path}/again", "--use_cpu"]
    )
    assert recorded(tmp_path / "again")["fingerprint"] == recorded(trained)["fingerprint"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["generate", ""], "prompt is empty"),
        (["generate", "a", "--model=./absent"], "no config.json"),
        (["inspect", "a"], "2 to 512 tokens"),
        (["evaluate", "absent.txt"], "no file or folder"),
        (["train", "--data=empty.txt", "--output_dir=out"], "empty.txt is empty"),
        (["train", "--data=short.txt", "--output_dir=out"], "too few to hold out"),
        (["train", "--data=short.txt", "--output_dir=out", "--memory_size=100"], "power of two"),
    ],
)
def test_bad_input_ends_with_one_clear_line(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("short.txt").write_text("Too short.")
    with pytest.raises(SystemExit, match=f"^brillm-cs: .*{message}"):
        main(arguments)


@pytest.mark.parametrize("command", ["train", "convert", "generate", "evaluate", "inspect"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"usage: brillm-cs {command}" in capsys.readouterr().out


def test_the_commands_own_help_does_not_wait_for_pytorch(python):
    script = "import sys; sys.argv[0] = 'brillm-cs'; import modeling_brillm_cs.cli; print('torch' in sys.modules)"
    assert python(script) == "False\n"


def test_inspect_shows_the_true_energies_and_draws_text_as_text(trained, tmp_path, capsys):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained), AutoTokenizer.from_pretrained(trained)
    ids = tokenizer("The dog here often").input_ids
    expected = reference.flow(model, ids)[0].detach()[range(len(ids) - 1), ids[1:]]
    assert [s.taken.energy for s in trace_path(model, tokenizer, "The dog here often")] == pytest.approx(
        expected, abs=1e-3
    )
    main(["inspect", "$北京$<b>", f"--output={tmp_path}/path.svg"])
    assert "北\t→" in capsys.readouterr().out
    assert "北→京" in ElementTree.parse(tmp_path / "path.svg").getroot().itertext()


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_training_example(corpus, tmp_path, monkeypatch, capsys):
    run_example("brillm_cs_train.py", corpus, tmp_path, "--steps=5", monkeypatch=monkeypatch)
    assert GRAPH_AND_COUNTS in capsys.readouterr().out
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.vocab_size == len(
        AutoTokenizer.from_pretrained(tmp_path)
    )


def test_the_lora_example(corpus, tmp_path, monkeypatch, capsys):
    run_example("brillm_cs_lora.py", corpus, tmp_path, "--steps=3", monkeypatch=monkeypatch)
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", capsys.readouterr().out).groups())
    assert after < before and (tmp_path / "adapter_model.safetensors").stat().st_size < 100_000
