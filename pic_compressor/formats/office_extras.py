"""Keeps what anydoc passes over or misreads, by mending the file that it is given, and by setting parts aside."""

import re
from dataclasses import dataclass, field
from itertools import groupby

from lxml import etree

from . import markup
from .charts import chart_titled, read_chart
from .document import EmptyFile, check_bytes
from .package import Element, Package
from .sheets import mark_struck_cells
from .slides import arrange_slides, find_slides

MAX_RTF_BYTES = 20_000_000  # without the pictures
# anydoc reads a mark where a chart stands or a slide starts. Unicode keeps these characters for a program's own use.
CHART_MARK, SLIDE_MARK = "\ufdd0", "\ufdd1"
CHART = re.compile(r"(word|ppt)/.*charts/chart(?!Ex)[^/]*\.xml")
MARGIN = re.compile(r"word/(header|footer)\d*\.xml")
SPELLING = {"tab": " ", "ptab": " ", "br": " ", "noBreakHyphen": "-"}
RAISED = re.compile(rb"""["']superscript["']|baseline=["'][1-9]""")
IS_RAISED_RUN = etree.XPath(
    "local-name() = 'r' and boolean(*[local-name() = 'rPr'][@baseline > 0"
    " or *[local-name() = 'vertAlign'][@*[local-name() = 'val'] = 'superscript']"
    " or *[local-name() = 'rStyle'][contains($styles, concat('|', @*[local-name() = 'val'], '|'))]])"
)
UNREAD_CHARTS = "the values of some of its charts could not be read"
UNREAD = {  # each note, with the parts to look in and what to look for
    "its hidden sheets were not read": (("xl/workbook.xml",), rb'state="(hidden|veryHidden)"'),
    "its hidden or filtered rows and columns were not read": (("xl/worksheets/",), rb' hidden="(1|true)"'),
    "formulas that were never calculated are blank": (
        ("xl/worksheets/",),
        rb'(?<!t="str")><f>[^<]*</f>(<v ?/>|<v></v>|</c>)',
    ),
    "its charts were not read, but for the cells that they show": (("xl/charts/",), rb"chartSpace"),
    UNREAD_CHARTS: (("word/charts/chartEx", "ppt/charts/chartEx"), rb"chartSpace"),
    "its comments were not read": (("word/comments", "ppt/comments", "xl/comments"), rb"<(\w+:)?(comment|cm) "),
}


@dataclass
class Source:
    data: bytes
    headers: list[str] = field(default_factory=list)
    footers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    charts: list[str] = field(default_factory=list)  # by the numbers in their marks
    slides: int = 0


def from_rtf(data: bytes, name: str) -> Source:
    """Without its control word, a header's group is ordinary text."""
    pictures = sum(run.end() - run.start() for run in re.finditer(rb"[0-9a-fA-F\r\n]{200,}", data))
    check_bytes(len(data) - pictures, MAX_RTF_BYTES, f"{name}, without its pictures,")
    data = re.sub(rb"\{\\(?:header|footer)[lrf]?(?![a-z]) ?", b"{", data)
    return Source(re.sub(rb"(\\super(?![a-z])(?:\\[a-z]+-?\d*+|\s)*+)(?=[-+]?\d)", rb"\1^", data))


def from_package(data: bytes, name: str, kind: str) -> Source:
    source, package = Source(b""), Package.unpack(data, name)
    styles = _raised_styles(package.root("word/styles.xml")) if "word/styles.xml" in package else ""
    for part, content in package.items():
        for note, (parts, sign) in UNREAD.items():
            if note not in source.notes and part.startswith(parts) and re.search(sign, content):
                source.notes.append(note)
        if part.endswith(("html", ".htm")):
            package[part] = re.sub(rb"(<sup(?:\s[^<>]*)?>)([^<]*)", _raise_in_page, content)
        elif part.endswith(".xml") and (RAISED.search(content) or (styles and b"rStyle" in content)):
            package.replace(part, _raise_runs(package.root(part), styles))
        if part.startswith("word/") and b":ruby>" in content:
            package.replace(part, _without_ruby(package.root(part)))
        if margin := MARGIN.fullmatch(part):
            lines = source.headers if margin[1] == "header" else source.footers
            lines[:] = dict.fromkeys(lines + _lines(package.root(part), b"PAGE" in content))
        if part.startswith("xl/drawings/") and b":t>" in content:  # a sheet's text boxes
            source.footers += _lines(package.root(part), has_page_number=False)
        if CHART.fullmatch(part):
            text, is_whole = read_chart(package.root(part))
            package[part] = chart_titled(f"{CHART_MARK}{len(source.charts)}{CHART_MARK}")
            source.charts.append(text)
            source.notes += [] if is_whole else [UNREAD_CHARTS]
    if kind == "xlsx":
        source.notes += mark_struck_cells(package)
    if kind == "pptx":
        if not (slides := find_slides(package)):
            raise EmptyFile(f"{name} holds no text: it has no slides.")
        arrange_slides(package, {part: f"{SLIDE_MARK}{n}{SLIDE_MARK}" for n, part in enumerate(slides) if part})
        source.slides = len(slides)
        source.notes += [] if all(slides) else ["some of its slides are missing from the file"]
    source.data = package.pack()
    return source


def _raised_styles(styles: Element) -> str:
    """The ids of Word's character styles that are superscript, as `|one|two|`."""
    path = "*[*/*[local-name() = 'vertAlign']/@* = 'superscript']/@*[local-name() = 'styleId']"
    return "".join(f"|{style}|" for style in styles.xpath(path))


def _raise_runs(root: Element, styles: str) -> Element:
    """Word, PowerPoint and Excel all hold text in runs (`r`). Neighbours that are raised make one superscript."""
    for paragraph in dict.fromkeys(run.getparent() for run in root.iter("{*}r")):
        for is_raised, runs in groupby(paragraph.iterchildren("{*}r"), lambda run: IS_RAISED_RUN(run, styles=styles)):
            texts = [text for run in runs for text in run.iterchildren("{*}t")] if is_raised else []
            power = markup.superscript("".join(text.text or "" for text in texts))
            for text in texts:
                text.text, power = power, ""
    return root


def _without_ruby(root: Element) -> Element:
    """anydoc drops a word that has its pronunciation above it. This keeps the word."""
    for ruby in [*root.iter("{*}ruby")]:
        ruby[:], ruby.text = [], "".join(text.text or "" for text in ruby.iterfind("{*}rubyBase//{*}t"))
        ruby.tag = ruby.tag.removesuffix("ruby") + "t"
    return root


def _raise_in_page(match: re.Match[bytes]) -> bytes:
    return match[1] + markup.superscript(match[2].decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _lines(margin: Element, has_page_number: bool) -> list[str]:
    """The paragraphs of a header, footer or drawing, but for a bare page number."""
    lines = []
    for paragraph in margin.iter("{*}p"):
        parts = paragraph.iter("{*}t", *(f"{{*}}{tag}" for tag in SPELLING))
        direct = [part for part in parts if next(part.iterancestors("{*}p")) is paragraph]  # not a text box's
        spelled = (SPELLING.get(etree.QName(part).localname) or part.text or "" for part in direct)
        line = markup.one_line("".join(spelled))
        if line and not (has_page_number and re.fullmatch(r"\W*\d{0,3}\W*", line)):
            lines.append(line)
    return lines
