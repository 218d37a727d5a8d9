"""What every reader gives, and the limits that they share."""

from dataclasses import dataclass, field

MAX_CHARACTERS = 5_000_000  # the most that the model takes as one text
OLE = b"\xd0\xcf\x11\xe0"  # how the files of Office before 2007 start, and locked ones since


class EmptyFile(ValueError):
    """A file that holds no text."""


@dataclass
class Document:
    """A file's text, and what its reader should know of it, such as "pages 2 to 4 hold no text".

    `pages` are the characters at which a PDF's pages start.
    """

    text: str
    notes: list[str] = field(default_factory=list)
    pages: list[int] = field(default_factory=list, compare=False)


def shown(name: object) -> str:
    """A name or message that is safe to print: each control character is spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))


def check_bytes(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise ValueError(f"{name} is larger than the limit of {limit // 10**6:,} MB.")


def check_characters(count: int, name: str) -> None:
    if count > MAX_CHARACTERS:
        raise ValueError(f"{name} holds more text than the limit of {MAX_CHARACTERS:,} characters.")
