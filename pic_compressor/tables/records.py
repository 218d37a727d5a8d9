"""Reads the notations in which each value stands beside its name: JSON, and `KEY=value` or `key: value` lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from _brillm_pic.tables import JSON

from .table import Row, Table

SETTINGS = ("key", "value")  # the columns of a table whose names each occur once
MAX_DEPTH = 8
MAX_COLUMNS = 200  # the commonest names; records that share none would make a table of quadratic size
BETWEEN = re.compile(r"[\s,:\ufeff]*")
KEY = r"[^\W\d][\w.-]*+"
PAIR = re.compile(rf"""(?<![^\s,;|])({KEY})=("[^"\n]*"|'[^'\n]*'|.*?(?=[\s,;|]++{KEY}=|$))""")
LINE = re.compile(
    rf"^[ \t]*+(?:\[(?P<section>[^][\n]+)\][ \t\r]*$|(?P<comment>[#;])|(?:export |- )?"
    rf"(?P<key>{KEY}(?: [\w()]++){{0,3}})[ \t]*+(?P<sign>=|: )(?P<value>.*)|\S).*",
    re.MULTILINE,
)


class Record(NamedTuple):
    start: int
    end: int
    fields: dict[str, str]


class Member(NamedTuple):
    """One item of a JSON list or object. `start` is before its key, and `inside` at its value."""

    key: str
    value: Any
    start: int
    inside: int
    end: int


def json_tables(text: str) -> list[Table]:
    """Nothing unless all of the text is JSON, or JSON Lines."""
    if not re.match(r"[\s\ufeff]*[\[{]", text):
        return []
    settings: list[Row] = []
    try:
        tables = list(_json_tables(text, _members(text, 0, is_object=False), [], settings))
    except (ValueError, RecursionError):
        return []
    return tables + [Table(SETTINGS, settings)] * bool(settings)


def _members(text: str, position: int, is_object: bool) -> list[Member]:
    def skip(position: int) -> int:
        return BETWEEN.match(text, position).end()  # type: ignore[union-attr]

    members = []
    while (start := skip(position)) < len(text) and text[start] not in "]}":
        key, position = JSON.raw_decode(text, start) if is_object else ("", start)
        inside = skip(position)
        value, position = JSON.raw_decode(text, inside)
        members.append(Member(key, value, start, inside, position))
    return members


def _json_tables(text: str, members: list[Member], path: list[str], settings: list[Row]) -> Iterator[Table]:
    """Objects that are alike make a table. What stands outside any such table is added to `settings`."""
    if len(members) > 1 and all(isinstance(member.value, dict) for member in members):
        names = Counter(name for member in members for name in member.value)
        is_nested = any(_holds_objects(value) for member in members for value in member.value.values())
        if not members[0].key or (names.total() > 0.75 * len(names) * len(members) and not is_nested):
            records = [Record(m.start, m.end, _flat({"key": m.key} if m.key else {}) | _flat(m.value)) for m in members]
            yield _table(records, " ".join(path))
            return
    for member in members:
        name = [*path, member.key] if member.key else path
        if (isinstance(member.value, dict) or _holds_objects(member.value)) and len(path) < MAX_DEPTH:
            inner = _members(text, member.inside + 1, isinstance(member.value, dict))
            yield from _json_tables(text, inner, name, settings)
        elif name:
            settings.append(Row(member.start, member.end, [".".join(name), _spelled(member.value)]))


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, value in record.items():
        fields |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: _spelled(value)}
    return fields


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_spelled, value))
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def pair_tables(text: str) -> list[Table]:
    """Records of one line or of several, or a file of settings. Pairs among prose or code are left to be read so."""
    records: list[Record] = []
    settings: list[Row] = []
    section, other_lines, pair_lines, is_open = "", 0, 0, False
    for line in LINE.finditer(text):
        pairs = PAIR.findall(line[0].rstrip()) if line[0].count("=") > 1 and not line["comment"] else []
        if len(pairs) > 1:
            records.append(Record(*line.span(), {key: _unquoted(value) for key, value in pairs}))
            pair_lines, is_open = pair_lines + 1, False
        elif line["section"]:
            section, is_open = line["section"], True
            records.append(Record(*line.span(), {"section": section}))
        elif line["key"]:
            key, value = line["key"], _unquoted(line["value"])
            if not is_open or key in records[-1].fields or text.count("\n", records[-1].end, line.start()) > 1:
                records.append(Record(*line.span(), {"section": section} if section else {}))
            records[-1].fields[key] = value
            records[-1] = records[-1]._replace(end=line.end())
            if line["sign"] == "=":
                settings.append(Row(*line.span(), [f"{section}.{key}".lstrip("."), value]))
            pair_lines, is_open = pair_lines + 1, True
        elif not line["comment"]:
            other_lines += 1
    if pair_lines < max(2, 2 * other_lines):
        return []
    names = Counter(name for record in records for name in record.fields if name != "section")
    if sum(count > 1 and 2 * count > len(records) for count in names.values()) > 1:
        return [_table(records)]
    return [Table(SETTINGS, settings)] if 2 * len(settings) > pair_lines else []


def _unquoted(value: str) -> str:
    quoted = re.fullmatch(r"""\s*(["'])(.*?)\1\s*(#.*)?""", value)
    return quoted[2] if quoted else value.partition(" #")[0].strip()


def _table(records: list[Record], title: str = "") -> Table:
    names = Counter(name for record in records for name in record.fields)
    common = dict(names.most_common(MAX_COLUMNS))
    columns = [name for name in names if name in common]
    rows = [Row(start, end, [fields.get(name, "") for name in columns]) for start, end, fields in records]
    return Table(columns, rows, title=title)
