"""The `brillm-cs` command."""

import argparse
import sys
from collections.abc import Sequence

from _brillm_pic.flags import Parser
from _brillm_pic.terminal import printable

COMMANDS = {
    "train": "from raw text to a checkpoint: tokenizer, graph, weights and card",
    "convert": "from the files of BriLLM 0.5, as its authors publish them, to a checkpoint",
    "generate": "continue a prompt",
    "evaluate": "exact perplexity on some text, beside n-gram controls",
    "inspect": "draw a text's path through the graph, and show what the state still holds of it",
}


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
        getattr(commands, chosen.command)(chosen.options, COMMANDS[chosen.command])
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("matplotlib"):
            raise
        sys.exit("brillm-cs: This needs matplotlib: pip install 'brillm-pic[plots]'")
    except (ValueError, OSError) as error:
        sys.exit(f"brillm-cs: {printable(' '.join(str(error).splitlines()))}")


if __name__ == "__main__":
    main()
