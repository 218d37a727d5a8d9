"""Reads HTML, which Lexbor parses as a browser would."""

import re
from collections import Counter
from collections.abc import Iterator

from selectolax.lexbor import LexborHTMLParser, LexborNode
from w3lib.encoding import html_body_declared_encoding

from _brillm_pic.text import to_text

from . import markup
from .document import Document, Refusal, check_characters
from .styles import RAISED, STRUCK, with_effect

MAX_TAGS = 1_000_000
MAX_NESTING = 200_000_000  # the depths of all tags, summed: the parser looks through the open ones at each
TAG = re.compile(r"(?s)<!--.*?(?:-->|$)|<(script|style)\b.*?(?:</\1|$)|<(/?)([a-z][a-z0-9-]*)")
NEVER_NESTED = {
    "area", "base", "br", "col", "dd", "dt", "embed", "hr", "img", "input", "li", "link", "meta", "option", "p", "path",
    "source", "track", "use", "wbr", "a",
}  # fmt: skip
MAX_COLUMN_SPAN = 1000  # as in browsers
UNSEEN = "script, style, template, iframe, svg, datalist, rp, annotation, annotation-xml"
BLOCKS = {
    "address", "article", "aside", "blockquote", "caption", "center", "dd", "details", "div", "dl", "dt", "fieldset",
    "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main", "nav", "option", "p", "section",
    "summary",
}  # fmt: skip
HEADINGS = {f"h{level}": level for level in range(1, 7)}
SPACES = re.compile(r"[ \t\n\f\xa0]+")


def read(data: bytes, name: str) -> Document:
    return Document(page_text(to_text(data, name, html_body_declared_encoding(data)), name))


def page_text(html: str, name: str) -> str:
    """A page's title and text, with its headings, list numbers and tables, and without its links' targets."""
    if html.count("<") > MAX_TAGS:
        raise Refusal(f"{name} has more than the limit of {MAX_TAGS:,} HTML tags.")
    if html.count("<") ** 2 > 2 * MAX_NESTING and _nesting(html) > MAX_NESTING:
        raise Refusal(f"{name} nests its HTML tags too deeply to be read.")
    # In XHTML `<title/>` is empty. To an HTML parser it is left open, and swallows the page.
    page = LexborHTMLParser(re.sub(r"<(script|title|style|textarea|iframe)\b[^<>]*/>", "", html))
    _spell_effects(page)
    for node in reversed(page.css(UNSEEN)):
        node.decompose()
    if page.body is None:
        return ""
    written = page.body.text()
    check_characters(len(written) - sum(map(written.count, " \t\n\xa0")), name)
    try:
        text = _text(page.body)
    except RecursionError:
        raise Refusal(f"{name} nests its HTML tags too deeply to be read.") from None
    title = markup.one_line(" ".join(node.text() for node in page.css("head > title")))
    return markup.paragraphs([title if text and title not in text else "", text])


def _nesting(html: str) -> int:
    """An estimate of the sum that `MAX_NESTING` limits, made without parsing."""
    stack: list[str] = []
    counts, total = Counter[str](), 0
    for _, slash, tag in TAG.findall(html.lower()):
        total += len(stack)
        if tag in ("td", "th", "tr"):  # these close all that was left open in the cell before
            while counts["table"] and stack[-1] != "table":
                counts[stack.pop()] -= 1
        elif tag and not slash and tag not in NEVER_NESTED:
            stack.append(tag)
            counts[tag] += 1
        elif slash and counts[tag] and (tag in BLOCKS or tag == "table" or stack[-1] not in BLOCKS):
            left = counts[tag] - 1
            while counts[tag] > left:
                counts[stack.pop()] -= 1
    return total


def _spell_effects(page: LexborHTMLParser) -> None:
    """Write `^` and `~~` into the text, so that a struck row or list keeps its shape."""
    struck, raised = ({node.mem_id for node in with_effect(page, effect)} for effect in (STRUCK, RAISED))
    pending = [(page.body, False)] if page.body and (struck or raised) else []
    while pending:
        node, is_struck = pending.pop()
        is_struck = is_struck or node.mem_id in struck
        if node.mem_id in raised or (node.is_text_node and is_struck):
            text = markup.superscript(SPACES.sub(" ", node.text())) if node.mem_id in raised else node.text()
            node.replace_with(markup.struck(text) if is_struck else text)
        else:
            pending += [(child, is_struck) for child in node.iter(include_text=True)]


def _text(parent: LexborNode) -> str:
    blocks = []
    line: list[str] = []
    for piece, is_block in _pieces(parent):
        if is_block:
            blocks += [_tidy(line), piece]
            line = []
        else:
            line.append(piece)
    return markup.paragraphs([*blocks, _tidy(line)])


def _tidy(pieces: list[str]) -> str:
    text = re.sub(r"(?<=[^~\s])~~( ?)~~(?=[^~\s])", r"\1", "".join(pieces))  # struck neighbours are one run
    return "\n".join(markup.one_line(line) for line in text.strip().split("\n"))


def _pieces(parent: LexborNode) -> Iterator[tuple[str, bool]]:
    """Each run of text in `parent`, and whether it stands as a block of its own."""
    pending = [*parent.iter(include_text=True)][::-1]  # a stack: old pages leave thousands of <font> tags open
    while pending:
        node = pending.pop()
        tag = node.tag
        if tag == "-text":
            yield SPACES.sub(" ", node.text_content or "").replace("\xad", ""), False
        elif tag == "br":
            yield "\n", False
        elif tag in ("msup", "mfrac"):
            parts = [_text(part) for part in node.iter()] or [""]
            yield "/".join(parts) if tag == "mfrac" else parts[0] + markup.superscript("".join(parts[1:])), False
        elif tag in BLOCKS:
            yield _text(node), True
        elif tag in HEADINGS:
            yield markup.heading(HEADINGS[tag], _text(node)), True
        elif tag == "pre":
            for line_break in node.css("br"):
                line_break.replace_with("\n")
            yield node.text().strip("\n"), True
        elif tag in ("ul", "ol"):
            yield _list(node), True
        elif tag == "table":
            yield _table(node), True
        else:
            pending += [*node.iter(include_text=True)][::-1]


def _number(node: LexborNode, attribute: str, default: int) -> int:
    digits = re.match(r"\s*(-?\d{1,9})", node.attributes.get(attribute) or "")
    return int(digits[1]) if digits else default


def _list(node: LexborNode) -> str:
    children = [*node.iter(include_text=True)]
    step = -1 if "reversed" in node.attributes else 1
    number = _number(node, "start", 1 if step == 1 else sum(child.tag == "li" for child in children))
    lines = []
    for child in children:
        if child.tag == "li":
            number = _number(child, "value", number)
            marker = markup.label(number, node.attributes.get("type") or "1") if node.tag == "ol" else "-"
            lines.append(markup.item(marker, _text(child)))
            number += step
        elif child.tag in ("ul", "ol"):
            lines.append(markup.item(" ", _list(child)))
        else:
            lines.append(markup.one_line(child.text_content or "") if child.tag == "-text" else _text(child))
    return "\n".join(filter(None, lines))


def _table(node: LexborNode) -> str:
    """A merged cell's text stands in its first row and column, and the places that it covers stay empty."""
    captions = [_text(child) for child in node.iter() if child.tag == "caption"]
    rows = []
    for group in node.iter():
        covered_until: dict[int, int] = {}  # for each column, the first row that is free
        for index, row in enumerate(row for row in group.iter() if row.tag == "tr"):
            cells: list[str] = []
            for cell in (cell for cell in row.iter() if cell.tag in ("td", "th")):
                while covered_until.get(len(cells), 0) > index:
                    cells.append("")
                width = min(max(_number(cell, "colspan", 1), 1), MAX_COLUMN_SPAN)
                height = _number(cell, "rowspan", 1) or MAX_TAGS  # 0 spans the rest of the group
                covered_until |= dict.fromkeys(range(len(cells), len(cells) + width), index + height)
                cells += [_text(cell)] + [""] * (width - 1)
            rows.append(cells)
    body = [cell for row in rows for cell in row] if _is_layout(node) else [markup.table(rows)]
    return markup.paragraphs(captions + body)


def _is_layout(table: LexborNode) -> bool:
    """Old pages and mail place whole sections with tables that have no header."""
    first_row = table.css_first("tr")
    has_header = first_row is not None and any(cell.tag == "th" for cell in first_row.iter())
    return not has_header and (len(table.css("table")) > 1 or table.css_first("h1, h2") is not None)  # it finds itself
