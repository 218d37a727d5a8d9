"""The command line and recipes, without running a command."""

from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from pic_compressor_cli.__main__ import parse_options
from pic_compressor_cli.options import COMMANDS

RECIPES = sorted(Path(__file__).parents[2].glob("recipes/pic*.yaml"))


def parse(line):
    command, *flags = line.split()
    return parse_options(command, flags)[0]


@pytest.mark.parametrize(
    "line, expected",
    [
        ("ask a.txt - Who? --ratio 2.5", {"files": ["a.txt", "-"], "question": "Who?", "ratio": 2.5}),
        ("ask --max-new-tokens 3 a.txt Who? --uncompressed", {"max_new_tokens": 3, "uncompressed": True}),
        ("compress --bits 4 a.txt -o b", {"bits": 4, "files": ["a.txt"], "output": "b", "slots": None}),
        ("index --rebuild", {"files": [], "rebuild": True, "remove": False}),
        ("chat", {"document": None}),
        ("serve --api_key a b --api-key c", {"api_key": ("a", "b", "c")}),
        ("serve", {"api_key": (), "allowed_hosts": ()}),
        ("train --calibrate false --ratios 4 8.5", {"calibrate": False, "ratios": (4, 8.5)}),
    ],
)
def test_flags_become_typed_options(line, expected):
    assert {name: getattr(parse(line), name) for name in expected} == expected


@pytest.mark.parametrize(
    "line",
    ["compress", "compress a -o", "compress a --bits 5", "compress a --rat 4", "serve --api_key", "train --resume=2"],
)
def test_a_bad_flag_is_refused(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert f"pic-compressor {line.split()[0]}: error" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_names_every_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(f"{command} --help")
    printed = capsys.readouterr().out
    for field in fields(COMMANDS[command]):
        is_argument = field.default is MISSING and field.default_factory is MISSING
        assert (f" {field.name.upper()}" if is_argument else f"--{field.name}") in printed
    assert "(default: None)" not in printed


def test_flags_override_a_recipe_and_the_rest_is_left_for_the_trainer(tmp_path):
    recipe = "ratios: [4, 16]\ncalibrate: false\nlora_rank: 2\nanswer_lead: '- so:'\nbase:\nlr_scheduler_kwargs: {a: 1}"
    (tmp_path / "recipe.yaml").write_text(recipe)
    options, rest = parse_options("train", ["--lora_rank=8", "--config", f"{tmp_path}/recipe.yaml", "--max_steps", "2"])
    assert (options.ratios, options.calibrate, options.lora_rank, options.answer_lead) == ((4, 16), False, 8, "- so:")
    assert options.base is None and rest == ["--lr_scheduler_kwargs", '{"a": 1}', "--max_steps", "2"]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_a_shipped_recipe_holds_only_known_options(recipe):
    from transformers import TrainingArguments

    _, rest = parse_options("train", ["--config", str(recipe)])
    assert {flag[2:] for flag in rest if flag.startswith("--")} <= {field.name for field in fields(TrainingArguments)}
