"""The docs' figures are the recorded ones, and their signatures the true ones."""

import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import pic_compressor
from benchmarks import docs
from benchmarks.pic import pages

ROOT = Path(__file__).parents[2]
API = (ROOT / "docs" / "api.md").read_text()


def documented():
    """Each call in the reference, as its owner, its name and its arguments. An indented one is a method."""
    module = kind = None
    for heading, indent, name, arguments in re.findall(r"^(?:## `(.+)`|( *)- `(\w+)\((.*?)\)`)", API, re.MULTILINE):
        if heading:
            module = importlib.import_module(heading)
            continue
        kind = kind if indent else getattr(module, name, None)
        yield pytest.param(kind if indent else module, name, arguments, id=name)


@pytest.mark.parametrize("owner, name, arguments", list(documented()))
def test_the_reference_gives_the_true_signature(owner, name, arguments):
    parameters = inspect.signature(getattr(owner, name)).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    true = str(inspect.Signature(bare))[1:-1]
    assert true.startswith(arguments.removesuffix("...")) if arguments.endswith("...") else true == arguments, true


def test_the_reference_has_every_public_name():
    assert [name for name in pic_compressor.__all__ if not re.search(rf"`{name}\b", API)] == []


@pytest.mark.parametrize("name", docs.PAGES)
def test_a_page_holds_the_recorded_results(name):
    page = (ROOT / "docs" / name).read_text()
    assert pages.fill(page, docs.PAGES[name]()) == page


def test_remote_code_asks_for_the_declared_transformers():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    code = (ROOT / "pic_compressor" / "model" / "configuration_pic.py").read_text()
    assert re.search(r'require_version\("(.+?)"', code)[1] in required
