"""Reads PDF with PDFium: each page's text in the order it was written, then what was filled in on it."""

import ctypes
import re
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from . import markup
from .document import Document, EmptyFile, Refusal, check_characters
from .pdf_text import BREAK_HYPHEN, UNNAMED, Rectangle, name_glyphs, page_text

LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents
LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
UNREAD = re.compile(r"\ufffd(?:\s*\ufffd)*")


def read(data: bytes, name: str) -> Document:
    try:
        with LOCK, closing(pdfium.PdfDocument(data)) as pdf:
            pages = _pages(pdf, name)
            attachments, is_xfa = pdf.count_attachments(), pdf.get_formtype() == raw.FORMTYPE_XFA_FULL
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Refusal(f"{name} is locked with a password. Save a copy without one.") from error
        raise Refusal(f"{name} is damaged, or is no PDF.") from error
    if is_xfa:
        raise Refusal(f"{name} is an XFA form, whose pages hold only a placeholder. Print it to a new PDF.")
    blank = [number for number, page in enumerate(pages, 1) if not page]
    garbled = [number for number, page in enumerate(pages, 1) if UNNAMED.search(page)]
    # Words are joined over the whole text, in which a form feed, that no page holds, parts the pages.
    pages = _join_broken_words(name_glyphs("\f".join(pages)).translate(LIGATURES)).split("\f")
    pages = [UNREAD.sub("\ufffd", page) for page in pages]
    text = markup.paragraphs(pages)
    if not text:
        raise EmptyFile(f"{name} holds no text. If it is a scan, put it through OCR first.")
    if not UNREAD.sub("", text).strip():
        raise Refusal(f"{name} has fonts that do not say which letters they draw. Put it through OCR first.")
    notes = [f"{_pages_hold(blank)} no text"] if blank else []
    notes += [f"{_pages_hold(garbled)} letters that their font does not name, and may need OCR"] if garbled else []
    notes += ["the files attached to it were not read"] if attachments else []
    return Document(text, notes, markup.starts(pages), "page")


def _pages(pdf: pdfium.PdfDocument, name: str) -> list[str]:
    pdf.init_forms()
    pages, length = [], 0
    for number in range(len(pdf)):
        with closing(pdf[number]) as page, closing(page.get_textpage()) as characters:
            lines = [*page_text(characters, _struck(page)).splitlines(), *dict.fromkeys(_filled_in(pdf, page))]
        pages.append("\n".join(lines).strip())
        length += len(pages[-1])
        check_characters(length, name)
    return pages


def _annotations(page: pdfium.PdfPage) -> Iterator[tuple[int, Any]]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        yield raw.FPDFAnnot_GetSubtype(annotation), annotation
        raw.FPDFPage_CloseAnnot(annotation)


def _struck(page: pdfium.PdfPage) -> list[Rectangle]:
    """Each line's part of what a reviewer has struck out."""
    rectangles = []
    for kind, annotation in _annotations(page):
        for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation) if kind == raw.FPDF_ANNOT_STRIKEOUT else 0):
            raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad := raw.FS_QUADPOINTSF())
            xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
            rectangles.append((min(xs), min(ys), max(xs), max(ys)))
    return rectangles


def _filled_in(pdf: pdfium.PdfDocument, page: pdfium.PdfPage) -> Iterator[str]:
    """`name: value` for each form field that has a value, and the text that was typed onto the page."""
    for kind, annotation in _annotations(page):
        if kind == raw.FPDF_ANNOT_FREETEXT:
            yield _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET:
            yield from _field(pdf.formenv, annotation)


def _field(form: Any, widget: Any) -> Iterator[str]:
    if form:
        value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
        label = label or _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    else:  # merging PDFs often keeps the fields and drops the form that listed them
        value, label = (_string(raw.FPDFAnnot_GetStringValue, widget, key) for key in (b"V", b"T"))
    if value not in ("", "Off"):
        yield f"{label}: {value}" if label else value


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """PDFium gives a string's size in bytes on a first call, and its UTF-16 on a second."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return "\n".join(buffer.raw.decode("utf-16-le", "replace").strip("\0").splitlines()).strip()


def _join_broken_words(text: str) -> str:
    """A hyphen at a line's end goes, unless a capital or digit follows it, or the text has it in mid-line too."""
    compounds = set(re.findall(r"\b(?=(\w+-\w+))", text.lower()))

    def join(broken: re.Match[str]) -> str:
        start, end = broken.groups()
        is_compound = f"{start}-{end}".lower() in compounds or (not end[:1].islower() and not start.isupper())
        return start + "-" * (is_compound or end[:1].isdigit())

    return re.sub(rf"(?<!\w)(\w*){BREAK_HYPHEN}(?=(\w*))", join, text)


def _pages_hold(numbers: list[int]) -> str:
    """Such as "pages 2 to 4, 7 hold"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"pages {spans} hold" if len(numbers) > 1 else f"page {spans} holds"
