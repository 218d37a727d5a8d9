"""What the command prints: text that cannot steer the terminal, and one line for an error that is no bug."""

import argparse
import re
from typing import NoReturn

COMMANDS = {
    "train": "from raw text to a checkpoint: tokenizer, graph, weights and card",
    "generate": "continue a prompt",
    "evaluate": "exact perplexity on some text, beside n-gram controls",
    "inspect": "draw a text's path through the graph, with each step's energy and rivals",
}
EXTRAS = {"datasets": "train", "pyarrow": "train", "matplotlib": "plots"}
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# safetensors, tokenizers and torch.save each report a failed write in their own words, and none as an OSError.
FAILED_WRITE = re.compile("No space left|quota exceeded|File too large|file write failed|unexpected pos|iostream error")


def printable(text: str) -> str:
    """`text`, with control characters other than tab and newline spelt out."""
    return CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def explain(error: Exception) -> str | None:
    """One line for an error that the user can mend, or None for any other."""
    if isinstance(error, ModuleNotFoundError) and (package := (error.name or "").partition(".")[0]) in EXTRAS:
        return f"This needs {package}: pip install 'brillm-pic[{EXTRAS[package]}]'"
    if FAILED_WRITE.search(str(error)):
        return "A file could not be written: the disk is full. Free some space; training goes on with --resume."
    return printable(" ".join(str(error).split("\n"))) if isinstance(error, ValueError | OSError) else None


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))
