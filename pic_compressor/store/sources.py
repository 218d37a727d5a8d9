"""What a search gives, and what a user's own search must give."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Source:
    """A segment that was read: `text` is characters `start` to `end` of its document.

    Attributes:
        score: from 0 to 1, how well it matches the question.
        out_of_reach: marks the copy of an indexed file that cannot be opened now, and so may be out of date.
        page, slide, heading: where it stands, if its document has them.
        metadata: its document's.
    """

    document_id: str
    start: int
    end: int
    text: str
    score: float
    out_of_reach: bool = False
    page: int | None = None
    heading: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)
    slide: int | None = None


@dataclass(frozen=True)
class Hit:
    """What a `Retriever` found: characters `start` to `end` of a document, or all of it, with a score from 0 to 1."""

    document_id: str
    score: float
    start: int = 0
    end: int | None = None


class Retriever(Protocol):
    """Takes the place of the store's own search. The store still filters, checks and reads what is found.

    Example:
        >>> class Titles:
        ...     def search(self, question, limit):
        ...         return [Hit(name, 1.0) for name in ("ferry", "mill") if name in question]
        >>> store = MemoryStore("pic-store", model, retriever=Titles())
    """

    def search(self, question: str, limit: int) -> Iterable[Hit]: ...
