"""The code that a checkpoint carries is flat, whole, and runs where the package is not installed."""

import ast
import sys
from pathlib import Path

import pytest
from transformers.dynamic_module_utils import get_imports, get_relative_import_files

from pic_compressor.model.hub.flattening import CODE_FOLDER, MODEL_FOLDER, flat_sources

# What `pip install transformers peft` brings.
LIBRARIES = {"accelerate", "filelock", "huggingface_hub", "jinja2", "numpy", "packaging", "peft", "regex"}
LIBRARIES |= {"safetensors", "tokenizers", "torch", "tqdm", "transformers", "yaml"}


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return folder


def test_the_model_needs_only_what_comes_with_transformers_and_peft():
    """As transformers does, this passes over an import inside `try`."""
    for file in MODEL_FOLDER.rglob("*.py"):
        assert set(get_imports(file)) <= LIBRARIES | sys.stdlib_module_names, file


def test_no_room_runs_code_that_flat_files_would_miss():
    for file in MODEL_FOLDER.rglob("__init__.py"):
        statements = ast.parse(file.read_text()).body[1:]
        assert all(isinstance(node, ast.ImportFrom | ast.Assign) for node in statements), file


def test_transformers_finds_every_saved_file(checkpoint):
    entry = Path(checkpoint, CODE_FOLDER, "modeling_pic.py")
    assert {entry, *map(Path, get_relative_import_files(entry))} == set(entry.parent.iterdir())
    assert (entry.parent / "pipeline_pic.py").exists() and not list(Path(checkpoint).glob("*.py"))


def test_imports_follow_their_files_and_flat_code_stays_as_it_is(tmp_path):
    nested = {
        "modeling_pic.py": "from .a.cache import (\n    X,\n)\ndef f():\n    from .b import Y\n",
        "a/cache.py": "from ..b.cache import Y as X  # from .here\n",
        "b/__init__.py": "from .cache import Y\n",
        "b/cache.py": "Y = 1\n",
        "unused.py": "",
    }
    flat = flat_sources(write(tmp_path / "nested", nested))
    assert flat == {
        "modeling_pic": "from .a__cache import (\n    X,\n)\ndef f():\n    from .b import Y\n",
        "a__cache": "from .b__cache import Y as X  # from .here\n",
        "b": "from .b__cache import Y\n",
        "b__cache": "Y = 1\n",
    }
    assert flat_sources(write(tmp_path / "flat", {f"{name}.py": source for name, source in flat.items()})) == flat


@pytest.mark.parametrize("line", ["from ..store import X", "from . import X", "from .a import cache"])
def test_an_import_that_cannot_travel_is_named(tmp_path, line):
    with pytest.raises(ImportError, match="modeling_pic.py, line 1"):
        flat_sources(write(tmp_path, {"modeling_pic.py": line, "a/cache.py": ""}))
