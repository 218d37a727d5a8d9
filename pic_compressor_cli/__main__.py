"""Parses the command line, runs a command, and turns bad input into one line and a non-zero exit."""

import argparse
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
from importlib.util import find_spec
from typing import Any, NoReturn

from _brillm_pic.terminal import Warnings, printable, say

from .options import COMMANDS
from .parsing import add_options, read_recipe

EXTRAS = {  # for each command, the modules that it needs and the extra that brings each
    "train": {"datasets": "train", "psutil": "train", "evaluate": "evaluate"},
    "evaluate": {"datasets": "evaluate", "evaluate": "evaluate"},
    "serve": dict.fromkeys(["fastapi", "uvicorn", "python_multipart", "prometheus_client"], "serve"),
    "inspect": {"matplotlib": "plots"},
}
PATHS = ("files", "file", "document", "store", "output", "history", "data", "json", "cache", "output_dir", "model")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="pic-compressor", description="Compress text into a memory that a frozen language model reads."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {}
    for name, options in COMMANDS.items():
        about = options.__doc__ or ""
        parsers[name] = commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        add_options(parsers[name], options)
    given, unknown = parser.parse_known_args(argv)
    values = vars(given)
    name = values.pop("command")
    if unknown and name != "train":
        parsers[name].error(f"unrecognized arguments: {' '.join(unknown)}")
    if not sys.stderr.isatty():
        for library in ("HUB", "DATASETS"):
            os.environ.setdefault(f"HF_{library}_DISABLE_PROGRESS_BARS", "1")
    try:
        check_extras(name)
        extra = []
        if name == "train":
            from_recipe, for_trainer = parsers[name].parse_known_args(read_recipe(values.get("config")))
            values, extra = {**vars(from_recipe), **values}, [for_trainer + unknown]
        check_paths(values)
        with printed_warnings(), tidy_termination():
            import_command(name).run(COMMANDS[name](**values), *extra)
    except (ValueError, OSError, sqlite3.OperationalError) as error:
        say(f"pic-compressor: {' '.join(str(error).split())}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def import_command(name: str) -> Any:
    """PyTorch and transformers make a million lasting objects, which the collector would search again and again."""
    if "torch" in sys.modules:
        return importlib.import_module(f"{__package__}.{name}")
    gc.disable()
    try:
        return importlib.import_module(f"{__package__}.{name}")
    finally:
        gc.freeze()
        gc.enable()


def check_extras(command: str) -> None:
    missing = {extra for module, extra in EXTRAS.get(command, {}).items() if find_spec(module) is None}
    if missing:
        raise ValueError(f"{command} needs more packages: pip install 'brillm-pic[{','.join(sorted(missing))}]'")


def check_paths(values: dict[str, Any]) -> None:
    """An unset shell variable gives an empty path, which Python takes for the current folder."""
    for name in PATHS:
        given = values.get(name)
        if "" in (given if isinstance(given, list) else [given]):
            raise ValueError(f"The path given for {name} is empty, so nothing was done.")


@contextmanager
def printed_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("pic_compressor"), Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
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
