"""What both commands add to `argparse`: recipe files, and errors that are safe to print."""

import argparse
import json
from pathlib import Path
from typing import NoReturn

import yaml

from .terminal import printable


class Parser(argparse.ArgumentParser):
    """Its errors quote what was typed, which may be a file's name. It also serves as a mixin for other parsers."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def recipe_flags(path: str | Path) -> list[str]:
    """A YAML file of options as the flags that say the same, so that one parser checks both."""
    try:
        recipe = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise ValueError(f"{path} must hold lines of the form `option: value`.")
    flags = []
    for name, value in recipe.items():
        if isinstance(value, str) and value.startswith("-"):  # on its own it would pass for a flag
            flags.append(f"--{name}={value}")
        elif value is not None:
            flags += [f"--{name}", *map(_spelt, value if isinstance(value, list) else [value])]
    return flags


def _spelt(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)
