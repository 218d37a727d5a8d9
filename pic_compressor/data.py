"""Reads texts, or passages with questions, from a Hub dataset, a folder or a file."""

import gzip
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from itertools import dropwhile
from pathlib import Path
from typing import Any

from datasets import Dataset, load_dataset
from datasets.exceptions import DatasetGenerationError

from .files import decode, read_text

TEXT_SUFFIXES = (".txt", ".md", ".rst")
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
MAX_CSV_BYTES = 1_000_000_000
HELD_OUT_SHARE = 10  # a tenth
MAX_HELD_OUT_PASSAGES = 1000
MAX_HELD_OUT_CHARACTERS = 500_000

Conversation = list[dict[str, str]]


@dataclass
class Question:
    text: str
    answers: list[str]


@dataclass
class Passage:
    text: str
    questions: list[Question] = field(default_factory=list)


def load_texts(source: str, split: str = "train", column: str = "text") -> list[str]:
    """Each distinct text of `source`, in order. A blank row holds nothing to learn from, and is passed over."""
    texts = (
        _text(row[column], where, column) for where, row in _rows(source, split, [column], column) if row[column] != ""
    )
    if not (distinct := [text for text in dict.fromkeys(texts) if text]):
        raise ValueError(f"{source} holds no text.")
    return distinct


def load_passages(
    source: str, split: str = "train", context: str = "context", question: str = "question", answers: str = "answers"
) -> list[Passage]:
    """Each distinct context with its questions. An answer is a text, a list of texts, or SQuAD's structure."""
    passages: dict[str, Passage] = {}
    for where, row in _rows(source, split, [context, question, answers], context):
        given = row[answers]["text"] if isinstance(row[answers], dict) and "text" in row[answers] else row[answers]
        listed = [a.get("text") if isinstance(a, dict) else a for a in (given if isinstance(given, list) else [given])]
        values = {
            context: [_text(row[context], where, context)],
            question: [_text(row[question], where, question)],
            answers: [_text(a, where, answers) for a in listed],
        }
        for column, texts in values.items():
            if not texts or not all(texts):
                raise ValueError(f"{where}: {column!r} is empty.")
        passage = passages.setdefault(values[context][0], Passage(values[context][0]))
        passage.questions.append(Question(values[question][0], values[answers]))
    if not passages:
        raise ValueError(f"{source} holds no questions.")
    return list(passages.values())


def load_conversations(source: str, split: str = "train") -> list[Conversation]:
    """The `messages` of each row, from its first user's turn on."""
    conversations = []
    for where, row in _rows(source, split, ["messages"], "text"):
        if not isinstance(row["messages"], list) or not all(isinstance(m, dict) for m in row["messages"]):
            raise ValueError(f"{where}: 'messages' is not a list of roles and contents.")
        messages = [{key: _text(m.get(key), where, key) for key in ("role", "content")} for m in row["messages"]]
        if unknown := {message["role"] for message in messages} - {"system", "user", "assistant"}:
            raise ValueError(f"{where}: the role {min(unknown)!r} is not system, user or assistant.")
        conversations.append(list(dropwhile(lambda message: message["role"] != "user", messages)))
    if not any(conversations):
        raise ValueError(f"{source} holds no conversations.")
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
    if type(value) in (int, float, date, datetime):  # Arrow reads a column of ISO dates as times
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, str):
        raise ValueError(f"{where}: {column!r} is {'missing' if value is None else 'not text'}.")
    return value.replace("\r\n", "\n").strip()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _rows(source: str, split: str, columns: Sequence[str], text_column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, with the words that name it in an error."""
    path = Path(source)
    if not path.exists():
        if path.is_absolute() or source.startswith(".") or _suffix(path) in (*TEXT_SUFFIXES, *TABLE_SUFFIXES):
            raise FileNotFoundError(f"There is no file or folder {source}.")
        name, _, configuration = source.partition(":")
        yield from _checked(source, load_dataset(name, configuration or None, split=split), columns)
        return
    for file in _data_files(path) if path.is_dir() else [path]:
        table = _table(file) if _suffix(file) in TABLE_SUFFIXES else [{text_column: read_text(file)}]
        yield from _checked(str(file), table, columns)


def _data_files(folder: Path) -> list[Path]:
    """Text files and tables, at any depth. Beside tables, a README is their description and not data."""
    shown = [f for f in sorted(folder.rglob("*")) if not any(p.startswith(".") for p in f.relative_to(folder).parts)]
    files = [f for f in shown if f.is_file() and (f.suffix.lower() in TEXT_SUFFIXES or _suffix(f) in TABLE_SUFFIXES)]
    if not files:
        raise ValueError(f"{folder} holds no {', '.join(TEXT_SUFFIXES + TABLE_SUFFIXES)} files.")
    has_tables = any(_suffix(file) in TABLE_SUFFIXES for file in files)
    return [file for file in files if not (has_tables and file.stem.lower() == "readme")]


def _checked(name: str, table: Any, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, row in enumerate(_flatten_squad(table), start=1):
        if missing := [column for column in columns if column not in row]:
            raise ValueError(f"{name} has no column {missing[0]!r}. Its columns are {', '.join(map(repr, row))}.")
        if any(value not in (None, "") for value in row.values()):
            yield f"{name}, row {number}", row


def _flatten_squad(rows: Any) -> Iterator[dict[str, Any]]:
    for row in rows:
        nested = next((key for key in ("data", "paragraphs", "qas") if isinstance(row.get(key), list)), None)
        if nested and all(isinstance(child, dict) for child in row[nested]):
            outer = {key: value for key, value in row.items() if key != nested}
            yield from _flatten_squad({**outer, **child} for child in row[nested])
        else:
            yield row


def _table(file: Path) -> Iterable[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:  # no copy of the user's text stays in a cache
        options: dict[str, Any] = {"cache_dir": scratch, "keep_in_memory": True}
        try:
            if _suffix(file) == ".parquet":
                return Dataset.from_parquet(str(file), **options)
            if _suffix(file) in (".jsonl", ".json"):
                return Dataset.from_json(str(file), **options)
            return _csv(file, Path(scratch, "table.csv"), options)
        except (DatasetGenerationError, ValueError, StopIteration) as error:
            reason = _bad_line(file) or str(error.__cause__ or error) or "it is empty."
            raise ValueError(f"{file} could not be read: {reason}") from error


def _open(file: Path) -> Any:
    return (gzip.open if file.suffix == ".gz" else open)(file, "rb")


def _csv(file: Path, copy: Path, options: dict[str, Any]) -> Iterable[dict[str, Any]]:
    """Every cell as it is written, so that 007 and NA stay text, with the separator that the header uses."""
    with _open(file) as stream:
        text = decode(stream, "it", MAX_CSV_BYTES).lstrip("\n")
    copy.write_text(text, encoding="utf-8")
    header = text.partition("\n")[0]
    separator = max(",;\t", key=header.count)
    as_written = {"converters": dict.fromkeys(range(header.count(separator) + 1), str), "na_filter": False}
    # Read as a row, the header fixes the number of cells. Otherwise pandas takes a surplus cell for an index.
    table = Dataset.from_csv(str(copy), sep=separator, header=None, skipinitialspace=True, **as_written, **options)
    names, *rows = ([*row.values()] for row in table)
    return [dict(zip(map(str.strip, names), row, strict=True)) for row in rows]


def _bad_line(file: Path) -> str | None:
    """Arrow counts rows from the start of its own chunk, so the line at fault is found again here."""
    with _open(file) as lines:
        for number, line in enumerate(lines if _suffix(file) == ".jsonl" else (), start=1):
            try:
                if line.strip() and not isinstance(json.loads(line), dict):
                    return f"line {number} is not a JSON object."
            except ValueError as error:
                return f"line {number} is not JSON in UTF-8 ({getattr(error, 'msg', error)})."
    return None
