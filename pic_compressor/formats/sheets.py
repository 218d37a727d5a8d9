"""What anydoc needs help with in Excel files, and Excel's number formats, which charts use too."""

from collections.abc import Sequence
from xml.sax.saxutils import escape, quoteattr

import anydoc

from . import markup
from .package import RELATIONS, SCHEMAS, Element, Package, is_on, text_in

NAMESPACES = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{RELATIONS}"'


def format_numbers(numbers: Sequence[tuple[str, str]], is_1904: bool) -> list[str]:
    """Each number as its format code shows it: 0.25 under `0%` is 25%. `is_1904` says from which year dates count."""
    codes = {code: style for style, code in enumerate(dict.fromkeys(code for _, code in numbers))}
    formats = "".join(f'<numFmt numFmtId="{200 + n}" formatCode={quoteattr(code)}/>' for code, n in codes.items())
    styles = "".join(f'<xf numFmtId="{200 + style}"/>' for style in codes.values())
    sheet = f"<styleSheet {NAMESPACES}><numFmts>{formats}</numFmts><cellXfs>{styles}</cellXfs></styleSheet>"
    return _shown([(number, "n", codes[code]) for number, code in numbers], sheet.encode(), is_1904)


def _shown(cells: Sequence[tuple[str, str, int]], styles: bytes, is_1904: bool) -> list[str]:
    """Cells, each a value with its type and style, as anydoc reads them in a workbook of their own."""
    if not cells:
        return []
    rows = "".join(
        f'<row><c><v>0</v></c><c t={quoteattr(kind)} s="{style}"><v>{escape(value)}</v></c><c><v>0</v></c></row>'
        for value, kind, style in cells  # the zeros keep a cell that shows nothing in its place
    )
    sheets = f'<workbookPr date1904="{is_1904:d}"/><sheets><sheet name="S" r:id="worksheet"/></sheets>'
    parts = {
        "_rels/.rels": _relations(officeDocument="xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": _relations(worksheet="sheet.xml", styles="styles.xml"),
        "xl/workbook.xml": f"<workbook {NAMESPACES}>{sheets}</workbook>",
        "xl/sheet.xml": f"<worksheet {NAMESPACES}><sheetData>{rows}</sheetData></worksheet>",
    }
    workbook = Package({part: xml.encode() for part, xml in parts.items()} | {"xl/styles.xml": styles})
    (table,) = (block.table for block in anydoc.to_document(workbook.pack(), "xlsx").blocks if block.table)
    shown = (row[1].cell.blocks if row[1].cell else [] for row in table.grid)
    return ["".join(inline.text or "" for block in blocks for inline in block.content or []) for blocks in shown]


def _relations(**targets: str) -> str:
    links = "".join(f'<Relationship Id="{k}" Type="{RELATIONS}/{k}" Target="{v}"/>' for k, v in targets.items())
    return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{links}</Relationships>'


def mark_struck_cells(package: Package) -> list[str]:
    """Write `~~` around what is struck out, by a cell's font or by a run's. Gives notes on what could not be."""
    workbook = package.link("", "officeDocument")
    styles, strings_part = package.link(workbook, "styles"), package.link(workbook, "sharedStrings")
    style_sheet = package.root(styles) if b"strike" in package.get(styles, b"") else None
    struck_styles = _struck_styles(style_sheet) if style_sheet is not None else set()
    has_struck_runs = b"strike" in package.get(strings_part, b"")
    strings = [*package.root(strings_part).iter("{*}si")] if strings_part and (struck_styles or has_struck_runs) else []
    for part in package.links(workbook, "worksheet").values():
        if struck_styles or has_struck_runs or b"strike" in package[part]:
            sheet = package.root(part)
            values = _mark_texts(sheet, strings, struck_styles)
            cells = [(text_in(cell, "v"), cell.get("t", "n"), int(cell.get("s", 0))) for cell in values]
            is_1904 = any(pr.get("date1904") in ("1", "true") for pr in package.root(workbook).iter("{*}workbookPr"))
            for cell, shown in zip(values, _shown(cells, package.get(styles, b""), is_1904), strict=True):
                _write(cell, markup.struck(shown))
            package.replace(part, sheet)
    rules = style_sheet.iterfind("{*}dxfs//{*}strike") if style_sheet is not None else ()
    return ["cells that a conditional format strikes out are read as if they stood"] if any(map(is_on, rules)) else []


def _struck_styles(style_sheet: Element) -> set[str]:
    fonts = style_sheet.iterfind("{*}fonts/{*}font")
    struck = {str(number) for number, font in enumerate(fonts) if is_on(font.find("{*}strike"))}
    styles = style_sheet.iterfind("{*}cellXfs/{*}xf")
    return {str(number) for number, style in enumerate(styles) if style.get("fontId", "0") in struck}


def _mark_texts(sheet: Element, strings: list[Element], struck_styles: set[str]) -> list[Element]:
    """Gives the struck cells that hold other values, which have to be formatted first."""
    values = []
    for cell in [*sheet.iter("{*}c")]:
        is_struck, value = cell.get("s", "0") in struck_styles, cell.findtext("{*}v")
        string = strings[int(value)] if strings and value and cell.get("t") == "s" else cell.find("{*}is")
        if string is None:
            values += [cell] if is_struck and value else []
        elif is_struck or string.find(".//{*}strike") is not None:
            _write(cell, "".join(_run(run, is_struck) for run in string.iterchildren("{*}t", "{*}r")))
    return values


def _run(run: Element, is_cell_struck: bool) -> str:
    """A run without a font of its own has the cell's."""
    font = run.find("{*}rPr")
    is_struck = is_cell_struck if font is None else is_on(font.find("{*}strike"))
    return markup.struck(text_in(run)) if is_struck else text_in(run)


def _write(cell: Element, text: str) -> None:
    cell[:] = [cell.makeelement(cell.tag.removesuffix("c") + "v")]
    cell[0].text = text
    cell.set("t", "str")
