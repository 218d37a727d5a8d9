"""Reads Word, PowerPoint, Excel, EPUB and RTF, by writing out the blocks that anydoc finds in them."""

import re
from collections.abc import Iterable

import anydoc

from . import markup, office_extras
from .document import OLE, Document, Refusal, check_characters, shown
from .grids import side_by_side
from .office_extras import CHART_MARK, SLIDE_MARK, UNREAD_CHARTS
from .package import is_archive

READ = ("docx", "pptx", "xlsx", "epub", "rtf")
SAVE_AS = {
    "doc": ("an old Word file (.doc)", ".docx"),
    "ppt": ("an old PowerPoint file (.ppt)", ".pptx"),
    "odt": ("an OpenDocument text", ".docx"),
    "ods": ("an OpenDocument spreadsheet", ".xlsx"),
    "odp": ("an OpenDocument presentation", ".pptx"),
}
NUMBER_STYLES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


def read(data: bytes, name: str) -> Document:
    kind = _kind(data, name)
    try:
        source = office_extras.from_rtf(data, name) if kind == "rtf" else office_extras.from_package(data, name, kind)
        document = anydoc.to_document(source.data, kind)
    except anydoc.EncryptedError as error:
        raise Refusal(f"{name} is locked with a password or by DRM. Save a copy without that.") from error
    except anydoc.ResourceLimitError as error:
        raise Refusal(f"{name} is too large or too deeply nested to be read ({shown(error)}).") from error
    writer = Writer(document, name, is_workbook=kind == "xlsx")
    notes = [f"[{writer.marks[note.id]}] {writer.blocks(note.blocks)}" for note in document.notes]
    text = markup.paragraphs([*source.headers, writer.blocks(document.blocks), *notes, *source.footers])
    text, charts = re.subn(rf"{CHART_MARK}(\d+){CHART_MARK}", lambda mark: source.charts[int(mark[1])], text)
    remarks = list(dict.fromkeys(source.notes + [UNREAD_CHARTS] * (charts < len(source.charts))))
    return _in_slides(text, source.slides, remarks) if source.slides else Document(text, remarks)


def _in_slides(text: str, count: int, notes: list[str]) -> Document:
    _, *pieces = re.split(rf"{SLIDE_MARK}(\d+){SLIDE_MARK}", text)
    slides = [""] * count
    for number, slide in zip(pieces[::2], pieces[1::2], strict=True):
        slides[int(number)] = slide.strip()
    return Document(markup.paragraphs(slides), notes, markup.starts(slides), "slide")


def _kind(data: bytes, name: str) -> anydoc.Format:
    """The format, by the contents alone: a Word file is often RTF, and the other way round."""
    kind = anydoc.format_from_bytes(data)
    if data.startswith(OLE) and "EncryptedPackage".encode("utf-16-le") in data:
        raise Refusal(f"{name} is locked with a password. Save a copy without one.")
    if kind == "xlsx" and data.startswith(OLE):
        raise Refusal(f"{name} is an old Excel file (.xls), which is not read. Save it as .xlsx.")
    if kind in SAVE_AS:
        raise Refusal(f"{name} is {SAVE_AS[kind][0]}, which is not read. Save it as {SAVE_AS[kind][1]}.")
    if kind in READ:
        return kind
    if data.startswith(OLE):
        raise Refusal(f"{name} is not text: it is an old Office file, or a damaged one. Save it in a newer format.")
    if is_archive(data):
        raise Refusal(f"{name} is a ZIP archive, and no Word, PowerPoint, Excel or EPUB file. Unpack or export it.")
    raise Refusal(f"{name} is damaged, or is not what its name says.")


class Writer:
    """Spells anydoc's blocks as text. Its own Markdown escapes `_` and `*`, and holds every link's target."""

    def __init__(self, document: anydoc.Document, name: str, is_workbook: bool) -> None:
        self.marks = {note.id: number for number, note in enumerate(document.notes, 1)}
        self.name = name
        self.is_workbook = is_workbook
        self.length = 0

    def blocks(self, blocks: Iterable[anydoc.Block]) -> str:
        return markup.paragraphs(map(self.block, blocks))

    def block(self, block: anydoc.Block) -> str:
        if block.list:
            return self.list(block.list)
        if block.table:
            grid = [[self.blocks(slot.cell.blocks) if slot.cell else "" for slot in row] for row in block.table.grid]
            return markup.paragraphs(map(markup.table, side_by_side(grid) if self.is_workbook else [grid]))
        if block.blocks:
            return self.blocks(block.blocks)
        text = block.text or self.line(block.content or []).strip()
        self.length += len(text)
        check_characters(self.length, self.name)
        return markup.heading(block.level, text) if block.level else text

    def list(self, block: anydoc.List) -> str:
        lines = []
        for number, item in enumerate(block.items, block.start):
            marker = "-" if block.marker == "bullet" else markup.label(number, NUMBER_STYLES.get(block.marker, "1"))
            lines.append(markup.item(item.marker_label or marker, self.blocks(item.blocks)))
        return "\n".join(filter(None, lines))

    def line(self, inlines: Iterable[anydoc.Inline]) -> str:
        return "".join(map(self.inline, inlines))

    def inline(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "link":
                return self.line(inline.content or [])
            case "line_break":
                return "\n"
            case "note_ref":
                return f"[{self.marks.get(inline.note_id or '', '?')}]"
            case "checkbox":
                return "[x] " if inline.checked else "[ ] "
        text = (inline.text or "").replace("\xad", "")
        return markup.struck(text) if inline.style and inline.style.strike else text
