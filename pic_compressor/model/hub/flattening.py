"""Writes the model's code into one flat folder, as transformers cannot load remote code that has sub-packages.

`attention/cache.py` becomes `attention__cache.py`, and the imports follow. Code that is flat already, because it was
loaded as remote code, comes out unchanged.
"""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

from ..configuration_pic import PicCompressorConfig

CODE_FOLDER = "remote_code"
ENTRY_MODULE = "modeling_pic"
MODEL_FOLDER = Path(inspect.getfile(PicCompressorConfig)).parent


def class_reference(module: str, name: str) -> str:
    """How a saved config names a class of one of the top modules."""
    return f"{CODE_FOLDER}/{module}.{name}"


def write_code(checkpoint: Path) -> None:
    folder = checkpoint / CODE_FOLDER
    folder.mkdir()
    for name, source in flat_sources(MODEL_FOLDER).items():
        (folder / f"{name}.py").write_bytes(source.encode())


@cache
def flat_sources(root: Path) -> dict[str, str]:
    """The entry module in `root` and all that it imports, by their flat names."""
    sources: dict[str, str] = {}
    pending = [root / f"{ENTRY_MODULE}.py"]
    while pending:
        file = pending.pop()
        if _flat_name(file, root) in sources:
            continue
        source = file.read_text("utf-8")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level:
                imported = _imported_file(node, file, root)
                pending.append(imported)
                row = node.lineno - 1
                lines[row] = re.sub(r"from \S+", f"from .{_flat_name(imported, root)}", lines[row], count=1)
        sources[_flat_name(file, root)] = "\n".join(lines)
    return sources


def _flat_name(file: Path, root: Path) -> str:
    module = file.parent if file.name == "__init__.py" else file.with_suffix("")
    return "__".join(module.relative_to(root).parts)


def _imported_file(node: ast.ImportFrom, importer: Path, root: Path) -> Path:
    place = f"{importer}, line {node.lineno}"
    start = importer.parents[node.level - 1]
    if not start.is_relative_to(root):
        raise ImportError(f"{place} imports from outside {root}, which a checkpoint's code cannot do.")
    module = start.joinpath(*(node.module or "").split("."))
    if module == root or any((module / f"{alias.name}.py").exists() for alias in node.names):
        raise ImportError(f"{place} imports a module. Transformers follows only `from .module import Name`.")
    return module / "__init__.py" if (module / "__init__.py").exists() else module.with_suffix(".py")
