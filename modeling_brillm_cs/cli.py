"""The `brillm-cs` command."""

import argparse
import sys
from collections.abc import Sequence

from .terminal import COMMANDS, Parser, explain


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(
        prog="brillm-cs",
        description="A graph language model whose history is a sketch.",
        epilog="\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="see brillm-cs COMMAND --help")
    chosen = parser.parse_args(argv)

    from . import commands

    try:
        getattr(commands, chosen.command)(chosen.options)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        sys.exit(f"brillm-cs: {message}")


if __name__ == "__main__":
    main()
