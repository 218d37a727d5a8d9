"""Keeps what anydoc passes over: superscripts are spelled out in the file it is given, and headers are set aside."""

import io
import re
import zipfile
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from lxml import etree

from . import markup
from .document import check_bytes

MAX_MARKUP_BYTES = 100_000_000  # unpacked, without the pictures
MAX_RTF_BYTES = 20_000_000  # without the pictures
MEDIA = re.compile(
    r"(^|/)(media|embeddings|fonts)/|\.(jpe?g|png|gif|tiff?|bmp|webp|[ew]mf|[ot]tf|woff2?|mp[34])$", re.I
)
MARGIN = re.compile(r"word/(header|footer)\d*\.xml")
SPELLING = {"tab": " ", "ptab": " ", "br": " ", "noBreakHyphen": "-"}
RAISED = re.compile(rb"""["']superscript["']|baseline=["'][1-9]""")
IS_RAISED_RUN = etree.XPath(
    "local-name() = 'r' and boolean(*[local-name() = 'rPr'][@baseline > 0"
    " or *[local-name() = 'vertAlign'][@*[local-name() = 'val'] = 'superscript']"
    " or *[local-name() = 'rStyle'][contains($styles, concat('|', @*[local-name() = 'val'], '|'))]])"
)
UNREAD = {  # each note, with the parts to look in and what to look for
    "its hidden sheets were not read": (("xl/workbook.xml",), rb'state="(hidden|veryHidden)"'),
    "its hidden or filtered rows and columns were not read": (("xl/worksheets/",), rb' hidden="(1|true)"'),
    "formulas that were never calculated are blank": (
        ("xl/worksheets/",),
        rb'(?<!t="str")><f>[^<]*</f>(<v ?/>|<v></v>|</c>)',
    ),
    "its text boxes were not read": (("xl/drawings/",), rb"<a:t>"),
    "its comments were not read": (("word/comments", "ppt/comments", "xl/comments"), rb"<(\w+:)?(comment|cm) "),
}


@dataclass
class Source:
    data: bytes
    headers: list[str] = field(default_factory=list)
    footers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def is_archive(data: bytes) -> bool:
    return zipfile.is_zipfile(io.BytesIO(data))


def from_rtf(data: bytes, name: str) -> Source:
    """Without its control word, a header's group is ordinary text."""
    pictures = sum(run.end() - run.start() for run in re.finditer(rb"[0-9a-fA-F\r\n]{200,}", data))
    check_bytes(len(data) - pictures, MAX_RTF_BYTES, f"{name}, without its pictures,")
    data = re.sub(rb"\{\\(?:header|footer)[lrf]?(?![a-z]) ?", b"{", data)
    return Source(re.sub(rb"(\\super(?![a-z])(?:\\[a-z]+-?\d*+|\s)*+)(?=[-+]?\d)", rb"\1^", data))


def from_package(data: bytes, name: str) -> Source:
    """A copy of a ZIP package with its pictures emptied, so that only its text counts towards any limit."""
    source, copy = Source(b""), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as package, zipfile.ZipFile(copy, "w") as prepared:
        sizes = {part.filename: part.file_size for part in package.infolist() if not MEDIA.search(part.filename)}
        check_bytes(sum(sizes.values()), MAX_MARKUP_BYTES, f"{name}, unpacked and without its pictures,")
        styles = _raised_styles(package.read("word/styles.xml")) if "word/styles.xml" in sizes else ""
        for part in dict.fromkeys(package.namelist()):
            content = package.read(part) if part in sizes else b""
            if part.endswith(("html", ".htm")):
                content = re.sub(rb"(<sup(?:\s[^<>]*)?>)([^<]*)", _raise_in_page, content)
            elif part.endswith(".xml") and (RAISED.search(content) or (styles and b"rStyle" in content)):
                content = _raise_runs(content, styles)
            if part.startswith("word/") and b":ruby>" in content:
                content = _without_ruby(content)
            if margin := MARGIN.fullmatch(part):
                lines = source.headers if margin[1] == "header" else source.footers
                lines[:] = dict.fromkeys(lines + _lines(content))
            for note, (parts, sign) in UNREAD.items():
                if note not in source.notes and part.startswith(parts) and re.search(sign, content):
                    source.notes.append(note)
            prepared.writestr(part, content)
    source.data = copy.getvalue()
    return source


def _parse(xml: bytes) -> Any:
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, huge_tree=True))


def _raised_styles(xml: bytes) -> str:
    """The ids of Word's character styles that are superscript, as `|one|two|`."""
    path = "*[*/*[local-name() = 'vertAlign']/@* = 'superscript']/@*[local-name() = 'styleId']"
    return "".join(f"|{style}|" for style in _parse(xml).xpath(path))


def _raise_runs(xml: bytes, styles: str) -> bytes:
    """Word, PowerPoint and Excel all hold text in runs (`r`). Neighbours that are raised make one superscript."""
    root = _parse(xml)
    for paragraph in dict.fromkeys(run.getparent() for run in root.iter("{*}r")):
        for is_raised, runs in groupby(paragraph.iterchildren("{*}r"), lambda run: IS_RAISED_RUN(run, styles=styles)):
            texts = [text for run in runs for text in run.iterchildren("{*}t")] if is_raised else []
            power = markup.superscript("".join(text.text or "" for text in texts))
            for text in texts:
                text.text, power = power, ""
    return etree.tostring(root, encoding="utf-8")


def _without_ruby(xml: bytes) -> bytes:
    """anydoc drops a word that has its pronunciation above it. This keeps the word."""
    root = _parse(xml)
    for ruby in [*root.iter("{*}ruby")]:
        ruby[:], ruby.text = [], "".join(text.text or "" for text in ruby.iterfind("{*}rubyBase//{*}t"))
        ruby.tag = ruby.tag.removesuffix("ruby") + "t"
    return etree.tostring(root, encoding="utf-8")


def _raise_in_page(match: re.Match[bytes]) -> bytes:
    return match[1] + markup.superscript(match[2].decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _lines(xml: bytes) -> list[str]:
    """The paragraphs of a header or footer, but for a bare page number."""
    lines = []
    for paragraph in _parse(xml).iter("{*}p"):
        parts = paragraph.iter("{*}t", *(f"{{*}}{tag}" for tag in SPELLING))
        own = [part for part in parts if next(part.iterancestors("{*}p")) is paragraph]  # a text box has its own
        line = markup.one_line("".join(SPELLING.get(etree.QName(part).localname) or part.text or "" for part in own))
        if line and not (b"PAGE" in xml and re.fullmatch(r"\W*\d{0,3}\W*", line)):
            lines.append(line)
    return lines
