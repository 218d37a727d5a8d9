"""Parses the command line, runs a command, and turns bad input into one line and a non-zero exit."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from .options import COMMANDS
from .parsing import add_options, read_recipe


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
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
        extra = []
        if name == "train":
            from_recipe, for_trainer = parsers[name].parse_known_args(read_recipe(values.get("config")))
            values, extra = {**vars(from_recipe), **values}, [for_trainer + unknown]
        importlib.import_module(f"{__package__}.{name}").run(COMMANDS[name](**values), *extra)
    except (ValueError, OSError) as error:
        print(f"pic-compressor: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
