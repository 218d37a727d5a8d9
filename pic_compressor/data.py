"""Reads texts, or passages with questions, from a Hub dataset, a folder or a file."""

import io
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import Any

from _brillm_pic.sources import DocumentReader, cell_text, file_rows, read_rows, read_texts, suffix_of
from _brillm_pic.tables import structure_in
from _brillm_pic.terminal import shown
from _brillm_pic.text import to_text

from .files import READERS, START_BYTES, choose_reader, load_stream, noted_text

HELD_OUT_SHARE = 10  # a tenth
MAX_HELD_OUT_PASSAGES = 1000
MAX_HELD_OUT_CHARACTERS = 500_000

Conversation = list[dict[str, str]]
Table = list[list[str]]


@dataclass
class Question:
    text: str
    answers: list[str]


@dataclass
class Passage:
    text: str
    questions: list[Question] = field(default_factory=list)


def load_texts(source: str, split: str = "train", column: str = "text") -> list[str]:
    """Each distinct text of `source`, in order. A blank row holds nothing to learn from, and is passed over.

    Args:
        source: A Hub dataset (`ID` or `ID:CONFIG`), a table, a text or document, or a folder of those.
        split: Of a Hub dataset.
        column: The column that holds the text.

    Example:
        >>> texts = load_texts("articles.csv", column="body")
    """
    return read_texts(source, split, column, DocumentReader(READERS, _document_text))


def _document_text(data: bytes, file: Path) -> str:
    name, suffix = shown(file), suffix_of(file)
    if choose_reader(data[:START_BYTES], suffix):
        return noted_text(load_stream(io.BytesIO(data), name, suffix), file)
    return to_text(data, name)  # a corpus may be longer than a document


def load_passages(
    source: str, split: str = "train", context: str = "context", question: str = "question", answers: str = "answers"
) -> list[Passage]:
    """Each distinct context with its questions. An answer is a text, a list of texts, or SQuAD's structure.

    A row may instead hold its context's `questions`, as [question, answer] pairs.

    Args:
        source: A Hub dataset (`ID` or `ID:CONFIG`), a table, or a folder of tables.
        split: Of a Hub dataset.
        context, question, answers: The names of those columns.

    Example:
        >>> passages = load_passages("rajpurkar/squad", "validation")
    """
    passages: dict[str, Passage] = {}
    for place, row in read_rows(source, split, [context, question, answers]):
        values = {
            context: [cell_text(row[context], place, context)],
            question: [cell_text(row[question], place, question)],
            answers: [cell_text(a, place, answers) for a in _answers(row[answers])],
        }
        for column, texts in values.items():
            if not texts or not all(texts):
                raise ValueError(f"{place}: {column!r} is empty.")
        passage = passages.setdefault(values[context][0], Passage(values[context][0]))
        passage.questions.append(Question(values[question][0], values[answers]))
    if not passages:
        raise ValueError(f"{shown(source)} holds no questions.")
    return list(passages.values())


def load_conversations(source: str, split: str = "train") -> list[Conversation]:
    """The `messages` of each row, from its first user's turn on. The arguments are as in `load_passages`.

    Example:
        >>> load_conversations("dialogues.jsonl")[0][0]
        {'role': 'user', 'content': 'Is the ferry running?'}
    """
    conversations = []
    for place, row in read_rows(source, split, ["messages"]):
        given = structure_in(row["messages"])
        if not isinstance(given, list) or not all(isinstance(m, dict) for m in given):
            raise ValueError(f"{place}: 'messages' is not a list of roles and contents.")
        messages = [{key: cell_text(m.get(key), place, key) for key in ("role", "content")} for m in given]
        if unknown := {message["role"] for message in messages} - {"system", "user", "assistant"}:
            raise ValueError(f"{place}: the role {min(unknown)!r} is not system, user or assistant.")
        conversations.append(list(dropwhile(lambda message: message["role"] != "user", messages)))
    if not any(conversations):
        raise ValueError(f"{shown(source)} holds no conversations.")
    return [messages for messages in conversations if messages]


def load_tables(source: str, split: str = "train") -> list[Table]:
    """The table in each row's column `rows`, header first. A CSV or TSV file is one table.

    Example:
        >>> load_tables("prices.csv")[0][:2]
        [['item', 'price'], ['tea', '2.50']]
    """
    path = Path(source).expanduser()
    if path.is_file() and suffix_of(path) in (".csv", ".tsv"):
        records = list(file_rows(path, []))
        if not records:
            raise ValueError(f"{shown(source)} holds no rows.")
        return [[list(records[0]), *([cell or "" for cell in record.values()] for record in records)]]
    found = []
    for place, row in read_rows(source, split, ["rows"]):
        lines = structure_in(row["rows"])
        if not isinstance(lines, list) or not all(isinstance(cells, list) for cells in lines):
            raise ValueError(f"{place}: 'rows' is not a list of lists of cells.")
        found.append([["" if cell is None else cell_text(cell, place, "rows") for cell in cells] for cells in lines])
    if not found:
        raise ValueError(f"{shown(source)} holds no tables.")
    return found


def hold_out_conversations(conversations: list[Conversation]) -> tuple[list[Conversation], list[Conversation]]:
    """All but the last tenth, and that tenth."""
    split = len(conversations) - len(conversations) // HELD_OUT_SHARE
    return conversations[:split], conversations[split:]


def hold_out_passages(passages: list[Passage]) -> tuple[list[Passage], list[Passage]]:
    """All but the last tenth, and that tenth. Neighbours stay together, so that few articles are on both sides."""
    if len(passages) < 3:
        raise ValueError(f"The data has {len(passages)} contexts. Training needs at least 3, as 2 are held out.")
    count = min(max(len(passages) // HELD_OUT_SHARE, 2), MAX_HELD_OUT_PASSAGES)
    return passages[:-count], passages[-count:]


def hold_out_texts(texts: list[str]) -> tuple[list[str], list[str]]:
    """As `hold_out_passages`, by characters, so that a single long file can be split too."""
    wanted = min(sum(map(len, texts)) // HELD_OUT_SHARE, MAX_HELD_OUT_CHARACTERS)
    kept, held = list(texts), []
    while wanted > 0:
        last = kept.pop()
        if len(last) > wanted:
            kept.append(last[:-wanted])
        held.append(last[-wanted:])
        wanted -= len(last)
    return kept, held[::-1]


def _answers(cell: Any) -> list[Any]:
    given = structure_in(cell)
    if isinstance(given, dict):
        given = given.get("text", cell)
    listed = given if isinstance(given, list) else [given]
    return [answer.get("text") if isinstance(answer, dict) else answer for answer in listed]
