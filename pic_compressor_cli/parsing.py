"""Makes flags and recipe files from the option dataclasses, as `HfArgumentParser` would after its slow import."""

import argparse
import json
from dataclasses import MISSING, fields
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import yaml


def boolean(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def add_options(parser: argparse.ArgumentParser, options: type) -> None:
    """A field without a default is a positional argument. A flag that is left out is left out of the result."""
    for option in fields(options):
        kind: Any = get_args(option.type)[0] if isinstance(option.type, UnionType) else option.type
        settings = dict(option.metadata)
        if kind is bool:
            settings.update(nargs="?", const=True, type=boolean, metavar="true|false")
        elif get_origin(kind) in (list, tuple):
            settings = {"nargs": "+", "type": get_args(kind)[0], **settings}
        else:
            settings["type"] = kind
        if option.default is MISSING:
            parser.add_argument(option.name, **settings)
            continue
        if option.default:
            shown = " ".join(map(str, option.default)) if isinstance(option.default, tuple) else option.default
            settings["help"] += f" (default: {shown})"
        flags = [*settings.pop("short", ()), *dict.fromkeys([f"--{option.name}", f"--{option.name.replace('_', '-')}"])]
        parser.add_argument(*flags, default=argparse.SUPPRESS, **settings)


def read_recipe(path: str | None) -> list[str]:
    """A YAML file of options, as the flags that say the same."""
    if path is None:
        return []
    try:
        recipe = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise ValueError(f"{path} must hold lines of the form `option: value`.")
    flags = []
    for name, value in recipe.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            flags += [f"--{name}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
    return flags
