"""Reads texts, or passages with questions, from a Hub dataset, a folder or a file."""

import gzip
import io
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from itertools import dropwhile
from pathlib import Path
from typing import Any

from .files import READERS, START_BYTES, choose_reader, load_stream, noted_text
from .formats import tables
from .formats.document import EmptyFile, check_bytes, shown
from .formats.tables import Row
from .formats.text import to_text
from .walking import walk

TEXT_SUFFIXES = (".txt", ".md", ".rst")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
SUFFIXES = (*TEXT_SUFFIXES, *TABLE_SUFFIXES, *READERS)
MAX_DATA_BYTES = 2_000_000_000  # of one file, unpacked
NAMED_SKIPS = 10
HELD_OUT_SHARE = 10  # a tenth
MAX_HELD_OUT_PASSAGES = 1000
MAX_HELD_OUT_CHARACTERS = 500_000

Conversation = list[dict[str, str]]

logger = logging.getLogger(__name__)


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
    texts = (_text(row[column], where, column) for where, row in _rows(source, split, [column], takes_texts=True))
    if not (distinct := [text for text in dict.fromkeys(texts) if text]):
        raise ValueError(f"{shown(source)} holds no text.")
    return distinct


def load_passages(
    source: str, split: str = "train", context: str = "context", question: str = "question", answers: str = "answers"
) -> list[Passage]:
    """Each distinct context with its questions. An answer is a text, a list of texts, or SQuAD's structure.

    Args:
        source: A Hub dataset (`ID` or `ID:CONFIG`), a table, or a folder of tables.
        split: Of a Hub dataset.
        context, question, answers: The names of those columns.

    Example:
        >>> passages = load_passages("rajpurkar/squad", "validation")
    """
    passages: dict[str, Passage] = {}
    for where, row in _rows(source, split, [context, question, answers]):
        values = {
            context: [_text(row[context], where, context)],
            question: [_text(row[question], where, question)],
            answers: [_text(a, where, answers) for a in _answers(row[answers])],
        }
        for column, texts in values.items():
            if not texts or not all(texts):
                raise ValueError(f"{where}: {column!r} is empty.")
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
    for where, row in _rows(source, split, ["messages"]):
        given = tables.structure_in(row["messages"])
        if not isinstance(given, list) or not all(isinstance(m, dict) for m in given):
            raise ValueError(f"{where}: 'messages' is not a list of roles and contents.")
        messages = [{key: _text(m.get(key), where, key) for key in ("role", "content")} for m in given]
        if unknown := {message["role"] for message in messages} - {"system", "user", "assistant"}:
            raise ValueError(f"{where}: the role {min(unknown)!r} is not system, user or assistant.")
        conversations.append(list(dropwhile(lambda message: message["role"] != "user", messages)))
    if not any(conversations):
        raise ValueError(f"{shown(source)} holds no conversations.")
    return [messages for messages in conversations if messages]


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


def _text(value: Any, where: str, column: str) -> str:
    if type(value) in (int, float, Decimal, date, datetime):  # Parquet and Hub datasets have typed columns
        return str(value).removesuffix(" 00:00:00").removesuffix(".0")
    if not isinstance(value, str):
        raise ValueError(f"{where}: {column!r} is {'missing' if value is None else 'not text'}.")
    try:
        value.encode()
    except UnicodeError:
        raise ValueError(f"{where}: {column!r} holds half of a character (a lone surrogate).") from None
    return value.replace("\r\n", "\n").strip()


def _answers(cell: Any) -> list[Any]:
    given = tables.structure_in(cell)
    if isinstance(given, dict):
        given = given.get("text", cell)
    listed = given if isinstance(given, list) else [given]
    return [answer.get("text") if isinstance(answer, dict) else answer for answer in listed]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _rows(source: str, split: str, columns: Sequence[str], takes_texts: bool = False) -> Iterator[tuple[str, Row]]:
    """Each row, with the words that name it in an error. With `takes_texts`, a text or document is one row."""
    path = Path(source).expanduser()
    if not str(source):
        raise ValueError("The name of the data is empty.")
    if path.is_dir():
        yield from _folder_rows(path, columns, takes_texts)
    elif path.exists():
        yield from _checked(shown(path), _file_rows(path, columns, takes_texts), columns)
    elif path.is_absolute() or str(source).startswith(".") or _suffix(path) in SUFFIXES:
        raise FileNotFoundError(f"There is no file or folder {shown(source)}.")
    else:
        yield from _checked(shown(source), _hub_rows(source, split), columns)


def _hub_rows(source: str, split: str) -> Iterable[Row]:
    try:
        from datasets import load_dataset
    except ImportError as error:
        hint = "A Hub dataset needs the train extra: pip install 'brillm-pic[train]'."
        raise ValueError(f"There is no file or folder {shown(source)}. {hint}") from error
    name, _, configuration = source.partition(":")
    return load_dataset(name, configuration or None, split=split)


def _folder_rows(folder: Path, columns: Sequence[str], takes_texts: bool) -> Iterator[tuple[str, Row]]:
    listing = walk(folder)
    if listing.problems:
        raise ValueError(shown(listing.problems[0]))
    has_tables = any(_suffix(file) in TABLE_SUFFIXES for file in listing.files)
    files, skipped = [], dict(listing.skipped)
    for file in listing.files:
        if _suffix(file) not in (SUFFIXES if takes_texts else TABLE_SUFFIXES):
            skipped[file] = "not a text, document or table" if takes_texts else "not a table"
        elif has_tables and file.stem.lower() == "readme":
            skipped[file] = "it describes the tables"
        else:
            files.append(file)
    if skipped:
        named = [f"{shown(file.relative_to(folder))} ({reason})" for file, reason in skipped.items()]
        more = f", and {len(named) - NAMED_SKIPS:,} more" if len(named) > NAMED_SKIPS else ""
        logger.warning("Skipped in %s: %s%s.", shown(folder), ", ".join(named[:NAMED_SKIPS]), more)
    for file in files:
        try:
            yield from _checked(shown(file), _file_rows(file, columns, takes_texts), columns)
        except ValueError as error:
            if not isinstance(error, EmptyFile) and _suffix(file) not in READERS:
                raise
            logger.warning("Skipped: %s", error)  # a scan or a locked PDF is no reason to stop


def _file_rows(file: Path, columns: Sequence[str], takes_texts: bool) -> Iterable[Row]:
    name, suffix = shown(file), _suffix(file)
    if suffix == ".parquet":
        return tables.parquet_rows(file, name)
    if suffix not in TABLE_SUFFIXES and not takes_texts:
        missing = ", ".join(f"no column {column!r}" for column in columns)
        raise ValueError(f"{name} is no table ({', '.join(TABLE_SUFFIXES)}), so it has {missing}.")
    data = _contents(file, name)
    if suffix not in TABLE_SUFFIXES and choose_reader(data[:START_BYTES], suffix):
        return [{columns[0]: noted_text(load_stream(io.BytesIO(data), name, suffix), file)}]
    text = to_text(data, name)
    if suffix in JSON_SUFFIXES:
        return tables.json_rows(text, name)
    if suffix in TABLE_SUFFIXES:
        return tables.delimited_rows(text, name, columns, "\t" if suffix == ".tsv" else ",")
    return [{columns[0]: text}]


def _contents(file: Path, name: str) -> bytes:
    check_bytes(file.stat().st_size, MAX_DATA_BYTES, name)
    data = bytearray()
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            while len(data) <= MAX_DATA_BYTES and (chunk := stream.read(2**24)):
                data += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is damaged, or is not gzipped: {error}") from error
    check_bytes(len(data), MAX_DATA_BYTES, name)
    return bytes(data)


def _checked(name: str, rows: Iterable[Row], columns: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """The wanted `columns` of each row that is not blank."""
    is_first = True
    for number, row in enumerate(_flatten_squad(rows, columns), start=1):
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values()):
            continue
        found = {column: tables.find_column(row, column) for column in columns}
        if is_first and (missing := [column for column in columns if found[column] is None]):
            raise ValueError(f"{name} has no column {missing[0]!r}. Its columns are {', '.join(map(repr, row))}.")
        is_first = False
        yield f"{name}, row {number}", {column: row.get(key or column) for column, key in found.items()}


def _flatten_squad(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
    for row in rows:
        nested = next((key for key in ("data", "paragraphs", "qas") if isinstance(row.get(key), list)), None)
        is_complete = all(column in row for column in columns)
        if nested and not is_complete and all(isinstance(child, dict) for child in row[nested]):
            outer = {key: value for key, value in row.items() if key != nested}
            yield from _flatten_squad(({**outer, **child} for child in row[nested]), columns)
        else:
            yield row
