"""What every reader gives, and the limits that they share."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Literal

from _brillm_pic.terminal import shown as shown
from _brillm_pic.text import EmptyFile as EmptyFile
from _brillm_pic.text import Refusal as Refusal
from _brillm_pic.text import check_bytes as check_bytes

Unit = Literal["line", "page", "slide"]

MAX_CHARACTERS = 5_000_000  # the most that the model takes as one text
OLE = b"\xd0\xcf\x11\xe0"  # how the files of Office before 2007 start, and locked ones since


@dataclass
class Document:
    """A file's text, and what its reader should know of it, such as "pages 2 to 4 hold no text".

    `unit` is what places in the file are counted in. It is None where the file has nothing to count, as the lines of a
    Word file or a web page depend on who shows it. `pages` are the characters at which its pages or slides start.
    """

    text: str
    notes: list[str] = field(default_factory=list)
    pages: list[int] = field(default_factory=list, compare=False)
    unit: Unit | None = field(default=None, compare=False)

    def place(self, offset: int) -> int | None:
        """The number, from 1, of the line, page or slide that holds the character at `offset`."""
        if self.unit == "line":
            return self.text.count("\n", 0, offset) + 1
        return bisect_right(self.pages, offset) or None


def check_characters(count: int, name: str) -> None:
    if count > MAX_CHARACTERS:
        raise Refusal(f"{name} holds more text than the limit of {MAX_CHARACTERS:,} characters.")
