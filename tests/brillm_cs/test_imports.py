"""Imports run one way, and extras stay optional."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest
from transformers import AutoModel, AutoModelForCausalLM

import modeling_brillm_cs
from modeling_brillm_cs import BrillmCsForCausalLM

ROOT = Path(modeling_brillm_cs.__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "evaluate", "matplotlib", "pyarrow"]))
from modeling_brillm_cs.cli import main

main(["generate", "The dog", "--max_new_tokens=2", "--model", sys.argv[1]])
for arguments in (["inspect", "The dog"], ["evaluate", "some/dataset"]):
    try:
        main(arguments)
    except SystemExit as stop:
        print(stop)
"""


def imports_by_module():
    """Imports inside functions count too."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("modeling_brillm_cs/**/*.py")
    }
    graph = {}
    for module, file in files.items():
        names = set()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                for alias in node.names:
                    submodule = f"{source}.{alias.name}"
                    names |= {submodule} if submodule in files else {source, f"{source}.__init__"}
        graph[module] = names & files.keys()
    return graph


def test_imports_form_no_circle():
    graph = imports_by_module()
    assert "modeling_brillm_cs.kernels.entry_points" in graph["modeling_brillm_cs.backend"]
    assert "modeling_brillm_cs.commands" in graph["modeling_brillm_cs.cli"]
    graphlib.TopologicalSorter(graph).prepare()


def test_generating_needs_no_extra_and_other_commands_name_theirs(trained, python):
    text, *lines = python(WITHOUT_EXTRAS, trained).splitlines()
    assert text.startswith("The dog ") and "brillm-pic[plots]" in lines[0] and "brillm-pic[train]" in lines[1]


@pytest.mark.parametrize("loader", [AutoModel, AutoModelForCausalLM, BrillmCsForCausalLM])
def test_a_misspelt_loading_option_is_an_error(loader, trained):
    with pytest.raises(TypeError, match="dtpye"):
        loader.from_pretrained(trained, dtpye="float32")
