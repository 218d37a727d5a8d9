"""What a question about documents gets back."""

from dataclasses import dataclass, field

from ..sources import Source

NO_MATCH = "Nothing in the documents answers that."
NOT_SURE = "I am not sure that the documents answer that."


@dataclass(frozen=True)
class Quote:
    """The paragraph, list item or table rows behind an answer, in the document's own words.

    Attributes:
        start, end: its characters in the document. Table rows are quoted below their header, which these leave out.
        line, page, slide: where it starts, in whichever of them its file is counted.
        heading: the nearest one above it.
        out_of_reach: marks the copy of an indexed file that cannot be opened now, and so may be out of date.
    """

    document_id: str
    start: int
    end: int
    text: str
    line: int | None = None
    page: int | None = None
    slide: int | None = None
    heading: str | None = None
    out_of_reach: bool = False


@dataclass(frozen=True)
class Answer:
    """An answer with its evidence. If it is `declined`, `text` says so, and `quote` is the closest passage.

    Attributes:
        sources: the segments that were read, best first. A declined question has none.
        score: how well the best segment matches the question, from 0 to 1.
        quote: None where no text is at hand, as for an image or a saved memory.
        confidence: the chance that the answer is right, or that a withheld one would have been. It is None for a
            free reply, which cannot be checked.
        is_cut: whether it reached `max_new_tokens` or the longest list, or was ended in a loop.
    """

    text: str
    sources: list[Source] = field(default_factory=list)
    score: float = 0.0
    quote: Quote | None = None
    confidence: float | None = None
    declined: bool = False
    is_cut: bool = False
