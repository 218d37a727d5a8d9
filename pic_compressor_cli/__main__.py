"""Parses the command line, runs a command, and turns bad input into one line and a non-zero exit."""

import gc
import importlib
import logging
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from importlib.util import find_spec
from types import ModuleType

import simple_parsing
from simple_parsing.wrappers import DataclassWrapper

from _brillm_pic.flags import Parser, recipe_flags
from _brillm_pic.progress import working
from _brillm_pic.terminal import Warnings, say

from .options import COMMANDS

EXTRAS = {  # for each command, the modules that it needs and the extra that brings each
    "train": {"datasets": "train", "psutil": "train", "evaluate": "evaluate"},
    "evaluate": {"datasets": "evaluate", "evaluate": "evaluate"},
    "serve": dict.fromkeys(["fastapi", "uvicorn", "python_multipart", "prometheus_client", "llguidance"], "serve"),
    "inspect": {"matplotlib": "plots"},
}
PATHS = (
    *("files", "file", "document", "store", "history", "data", "model"),
    *("output", "json", "cache", "output_dir", "engine_folder"),
)


class CommandParser(Parser, simple_parsing.ArgumentParser):
    """Makes flags from the fields of a dataclass."""


class OptionGroup(DataclassWrapper):
    title = "arguments"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else list(argv)
    command = choose_command(arguments[:1])
    if not sys.stderr.isatty():
        for library in ("HUB", "DATASETS"):
            os.environ.setdefault(f"HF_{library}_DISABLE_PROGRESS_BARS", "1")
    try:
        options, trainer_flags = parse_options(command, arguments[1:])
        check_extras(command)
        check_paths(vars(options))
        with printed_warnings(), tidy_termination():
            if command == "train":
                import_command(command).run(options, trainer_flags)
            else:
                import_command(command).run(options)
    except (ValueError, OSError, sqlite3.OperationalError) as error:
        say(f"pic-compressor: {' '.join(str(error).split())}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def choose_command(arguments: list[str]) -> str:
    parser = Parser("pic-compressor", description="Compress text into a memory that a frozen language model reads.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, options in COMMANDS.items():
        commands.add_parser(name, help=(options.__doc__ or "").partition("\n")[0])
    return parser.parse_args(arguments).command


def parse_options(command: str, flags: list[str]) -> tuple[object, list[str]]:
    """The command's options and, for `train`, the flags that are left for transformers."""
    positionals = [field.name.upper() for field in fields(COMMANDS[command]) if field.metadata.get("positional")]
    parser = CommandParser(
        f"pic-compressor {command}",
        usage=" ".join(["%(prog)s", *positionals, "[options]"]),
        allow_abbrev=False,
        add_option_string_dash_variants=simple_parsing.DashVariant.UNDERSCORE_AND_DASH,
    )
    parser.add_arguments(COMMANDS[command], dest="options", dataclass_wrapper_class=OptionGroup)
    if command != "train":
        return parser.parse_args(flags).options, []
    recipe = parser.parse_known_args(flags)[0].options.config
    parsed, trainer_flags = parser.parse_known_args(flags if recipe is None else recipe_flags(recipe) + flags)
    return parsed.options, trainer_flags


def import_command(name: str) -> ModuleType:
    """PyTorch and transformers make a million lasting objects, which the collector would search again and again."""
    if "torch" in sys.modules:
        return importlib.import_module(f"{__package__}.{name}")
    gc.disable()
    try:
        with working("Importing PyTorch and transformers"):
            return importlib.import_module(f"{__package__}.{name}")
    finally:
        gc.freeze()
        gc.enable()


def check_extras(command: str) -> None:
    missing = {extra for module, extra in EXTRAS.get(command, {}).items() if find_spec(module) is None}
    if missing:
        raise ValueError(f"{command} needs more packages: pip install 'brillm-pic[{','.join(sorted(missing))}]'")


def check_paths(values: dict[str, object]) -> None:
    """An unset shell variable gives an empty path, which Python takes for the current folder."""
    for name in PATHS:
        given = values.get(name)
        if "" in (given if isinstance(given, list) else [given]):
            raise ValueError(f"The path given for {name} is empty, so nothing was done.")


@contextmanager
def printed_warnings() -> Iterator[None]:
    loggers = [logging.getLogger(package) for package in ("pic_compressor", "_brillm_pic")]
    handler = Warnings(logging.WARNING)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


@contextmanager
def tidy_termination() -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, so that drafts and locks are removed."""
    if threading.current_thread() is not threading.main_thread():  # which alone may set a handler
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    sys.exit(main())
