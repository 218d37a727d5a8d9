"""Which of the project's modules each one imports. Imports inside functions count, and those for types alone do not."""

import ast
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("pic_compressor_cli", "pic_compressor", "modeling_brillm_cs", "_brillm_pic")


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for package in PACKAGES for file in (ROOT / package).rglob("*.py")}


def is_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imported_by(module):
    package, names = module_name(FILES[module].with_name("__init__.py")), set()
    statements = [node for node in ast.parse(FILES[module].read_bytes()).body if not is_for_types(node)]
    for node in ast.walk(ast.Module(statements, [])):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{source}.{alias.name}" for alias in node.names)
            names |= {member if member in FILES else source for member in members}
    return names & FILES.keys()


def import_graph(package):
    return {module: imported_by(module) for module in FILES if module.partition(".")[0] == package}


def packages_imported_by(package):
    return {name.partition(".")[0] for names in import_graph(package).values() for name in names} - {package}
