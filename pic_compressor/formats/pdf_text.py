"""The characters of a PDF's page, with what their positions and fonts say of them."""

import ctypes
import re
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from . import markup

BREAK_HYPHEN = "\ufffe"  # stands for a hyphen that ends a line
# A glyph whose font does not say which letter it is stands as its code, moved into a private plane.
UNNAMED_PLANE = 0x100000
UNNAMED = re.compile("[\U00100000-\U0010ffff]")
# Where a power or a footnote's mark could be taken for a part of a number: a character after a digit, or a number.
POSSIBLY_RAISED = re.compile(r"(?<=\d)\s{0,2}(?=\S)|(?<=[\w).,%])\s{0,2}(?=[-−–+]?\d)")
RISE = 0.15, 0.75  # of the base's height
SUBSCRIPT = 4  # characters at most

Rectangle = tuple[float, float, float, float]  # left, bottom, right, top


def page_text(characters: pdfium.PdfTextPage, struck: list[Rectangle]) -> str:
    """With `^` before a superscript, and `~~` around what lies in one of the `struck` rectangles."""
    letters = [_letter(characters.raw, index) for index in range(characters.count_chars())]
    written, done = "".join(letters), 0
    for gap in POSSIBLY_RAISED.finditer(written):
        base, start = gap.start() - 1, gap.end()
        if base >= done and _is_raised(characters, base, start) and not _ends_subscript(characters, base, start):
            done = start + 1
            while done < len(written) and written[done] not in "\r\n" and _is_raised(characters, base, done, done - 1):
                done += 1
            letters[base + 1 : done] = [markup.superscript(written[start:done])] + [""] * (done - base - 2)
            if written.startswith("\r\n", done) and _continues(characters, base, done + 2):
                letters[done : done + 2] = ["" if written[done + 2] in ".,;:)" else " ", ""]
    for rectangle in struck:
        if inside := [n for n, letter in enumerate(written) if letter.strip() and _lies_in(characters, n, rectangle)]:
            letters[inside[0]] = "~~" + letters[inside[0]]
            letters[inside[-1]] += "~~"
    return "".join(letters).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _letter(characters: Any, index: int) -> str:
    code = raw.FPDFText_GetUnicode(characters, index)
    if code < 32 and raw.FPDFText_IsHyphen(characters, index) == 1:
        return BREAK_HYPHEN
    is_control = code < 32 and chr(code) not in "\t\r\n"
    if is_control or code in (0xFFFD, 0xFFFF) or raw.FPDFText_HasUnicodeMapError(characters, index) == 1:
        return chr(UNNAMED_PLANE + min(code, 0xFFFF))
    return chr(min(code, 0x10FFFF))


def _offset(characters: pdfium.PdfTextPage, base: int, index: int) -> tuple[float, float, float]:
    """How far along the line and above it a character starts, from `base`, and its size: all in the size of `base`."""
    (x, y, along, size), (other_x, other_y, _, other_size) = (_placing(characters, at) for at in (base, index))
    shift = complex(other_x - x, other_y - y) / along / size
    return shift.real, shift.imag, other_size / size


def _placing(characters: pdfium.PdfTextPage, index: int) -> tuple[float, float, complex, float]:
    """A character's origin, the direction of its line, and its font's size on the page."""
    x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
    raw.FPDFText_GetCharOrigin(characters.raw, index, x, y)
    raw.FPDFText_GetMatrix(characters.raw, index, matrix)
    along = complex(matrix.a, matrix.b) or 1
    size = abs(raw.FPDFText_GetFontSize(characters.raw, index)) * abs(complex(matrix.c, matrix.d))
    return x.value, y.value, along / abs(along), size or 1


def _is_raised(characters: pdfium.PdfTextPage, base: int, index: int, previous: int | None = None) -> bool:
    """Whether it stands above the line of `base`, no larger, and close after the `previous` character."""
    along, rise, size = _offset(characters, base, index)
    along -= _offset(characters, base, previous)[0] if previous is not None else 0
    return RISE[0] < rise < RISE[1] and size < 1.05 and 0 < along < 1.3


def _ends_subscript(characters: pdfium.PdfTextPage, base: int, index: int) -> bool:
    """The O of H₂O stands above the 2, but on the line of the H."""
    offsets = (_offset(characters, earlier, index) for earlier in range(max(base - SUBSCRIPT, 0), base))
    return _offset(characters, base, index)[2] > 0.95 and any(abs(rise) < RISE[0] for _, rise, _ in offsets)


def _continues(characters: pdfium.PdfTextPage, base: int, index: int) -> bool:
    """PDFium may break a line where it comes down from a superscript."""
    along, rise, _ = _offset(characters, base, index) if index < characters.count_chars() else (0, 0, 0)
    return along > 0 and abs(rise) < RISE[0]


def _lies_in(characters: pdfium.PdfTextPage, index: int, rectangle: Rectangle) -> bool:
    left, bottom, right, top = characters.get_charbox(index)
    return rectangle[0] <= (left + right) / 2 <= rectangle[2] and rectangle[1] <= (bottom + top) / 2 <= rectangle[3]


def name_glyphs(text: str) -> str:
    """Old fonts that name no glyph are often in ASCII's order. Unless they spell words so, each glyph is U+FFFD."""
    glyphs = set(unnamed := UNNAMED.findall(text))
    codes = "".join(chr(ord(glyph) - UNNAMED_PLANE) for glyph in unnamed)
    small, vowels = len(re.findall("[a-z]", codes)), len(re.findall("[aeiou]", codes))
    is_ascii = small > max(0.6 * len(codes), 20) and 0.3 < vowels / small < 0.55
    known = {
        glyph: chr(ord(glyph) - UNNAMED_PLANE) for glyph in glyphs if is_ascii and 32 <= ord(glyph) % 0x10000 < 127
    }
    return text.translate({ord(glyph): known.get(glyph, "\ufffd") for glyph in glyphs})
