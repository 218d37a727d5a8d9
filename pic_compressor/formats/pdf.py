"""Reads PDF with PDFium: each page's text in the order it was written, then what was filled in on it."""

import ctypes
import re
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import accumulate, groupby
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from . import markup
from .document import Document, EmptyFile, check_characters

LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents
BREAK_HYPHEN = "\ufffe"  # stands for a hyphen that ends a line
LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
UNMAPPED = re.compile("[\0-\x08\x0b\x0e-\x1f\ufffd\uffff]")  # glyphs whose font does not say what they are


def read(data: bytes, name: str) -> Document:
    try:
        with LOCK, closing(pdfium.PdfDocument(data)) as pdf:
            pages = _pages(pdf, name)
            attachments, is_xfa = pdf.count_attachments(), pdf.get_formtype() == raw.FORMTYPE_XFA_FULL
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ValueError(f"{name} is locked with a password. Save a copy without one.") from error
        raise ValueError(f"{name} is damaged, or is no PDF.") from error
    if is_xfa:
        raise ValueError(f"{name} is an XFA form, whose pages hold only a placeholder. Print it to a new PDF.")
    blank = [number for number, page in enumerate(pages, 1) if not page]
    garbled = [number for number, page in enumerate(pages, 1) if len(UNMAPPED.findall(page)) > len(page) / 10]
    # Words are joined over the whole text, in which a form feed, that no page holds, parts the pages.
    pages = _join_broken_words(UNMAPPED.sub(" ", "\f".join(pages)).translate(LIGATURES)).split("\f")
    text = markup.paragraphs(pages)
    if not text:
        raise EmptyFile(f"{name} holds no text. If it is a scan, put it through OCR first.")
    notes = [f"{_pages_hold(blank)} no text"] if blank else []
    notes += [f"{_pages_hold(garbled)} letters that their font does not name, and may need OCR"] if garbled else []
    notes += ["the files attached to it were not read"] if attachments else []
    sizes = (len(page) + len("\n\n") if page.strip() else 0 for page in pages[:-1])
    return Document(text, notes, list(accumulate(sizes, initial=0)), "page")


def _pages(pdf: pdfium.PdfDocument, name: str) -> list[str]:
    pdf.init_forms()
    pages, length = [], 0
    for number in range(len(pdf)):
        with closing(pdf[number]) as page, closing(page.get_textpage()) as characters:
            lines = [*characters.get_text_range().splitlines(), *dict.fromkeys(_filled_in(pdf, page))]
        pages.append("\n".join(lines).strip())
        length += len(pages[-1])
        check_characters(length, name)
    return pages


def _filled_in(pdf: pdfium.PdfDocument, page: pdfium.PdfPage) -> Iterator[str]:
    """`name: value` for each form field that has a value, and the text that was typed onto the page."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_FREETEXT:
            yield _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET:
            yield from _field(pdf.formenv, annotation)
        raw.FPDFPage_CloseAnnot(annotation)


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
