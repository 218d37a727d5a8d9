"""Imports run one way, and extras stay optional."""

import graphlib
import sys

import pytest
from transformers import AutoModel, AutoModelForCausalLM
from transformers.dynamic_module_utils import get_imports

from modeling_brillm_cs import BrillmCsForCausalLM

from ..imports import import_graph, packages_imported_by
from .conftest import tiny_model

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


def test_imports_form_no_circle_and_leave_the_other_model_alone():
    graph = import_graph("modeling_brillm_cs")
    assert "modeling_brillm_cs.kernels.entry_points" in graph["modeling_brillm_cs.backend"]
    assert "modeling_brillm_cs.commands" in graph["modeling_brillm_cs.cli"]
    graphlib.TopologicalSorter(graph).prepare()
    assert packages_imported_by("modeling_brillm_cs") == {"_brillm_pic"}


def test_the_saved_code_needs_only_what_comes_with_transformers(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    needed = {library for file in tmp_path.glob("*.py") for library in get_imports(file)}
    brought = {"huggingface_hub", "numpy", "torch", "tqdm", "transformers"}
    assert {"torch"} <= needed - sys.stdlib_module_names <= brought


def test_generating_needs_no_extra_and_other_commands_name_theirs(trained, python):
    text, *lines = python(WITHOUT_EXTRAS, trained).splitlines()
    assert text.startswith("The dog ") and "brillm-pic[plots]" in lines[0] and "brillm-pic[train]" in lines[1]


@pytest.mark.parametrize("loader", [AutoModel, AutoModelForCausalLM, BrillmCsForCausalLM])
def test_a_misspelt_loading_option_is_an_error(loader, trained):
    with pytest.raises(TypeError, match="dtpye"):
        loader.from_pretrained(trained, dtpye="float32")
