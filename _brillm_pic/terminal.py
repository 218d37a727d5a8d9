"""All that both commands print. File names, documents and replies are others' text, and must not steer the terminal."""

import logging
import re
import sys

from .progress import line_cleared

# Control characters but for tab and newline, the marks that reorder a line, and the bytes of names that are not UTF-8.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each unsafe character spelt out, as Python would write it."""
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def shown(name: object) -> str:
    """A name or message that is safe to print on one line: each control character is spelt out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(name))


def show(result: str, end: str = "\n") -> None:
    """A result, on standard output."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(result).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def say(*lines: str) -> None:
    """Messages, on standard error. Each stays one line, so that a file's name cannot pose as another message."""
    with line_cleared():
        for line in lines:
            print(printable(line).replace("\n", "\\n"), file=sys.stderr, flush=True)


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
