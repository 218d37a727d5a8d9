"""Builds the smallest PDF, Office and EPUB files that hold what a test needs."""

import io
import zipfile

SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONS = f"{SCHEMAS}/officeDocument/2006/relationships"
W = f'xmlns:w="{SCHEMAS}/wordprocessingml/2006/main" xmlns:r="{RELATIONS}"'


def pdf(pages, field=None, font="/Subtype/Type1/BaseFont/Helvetica", annotation=None):
    """Each page is a list of (x, y, text), or its own operators. `field` is a form field's value on the first."""
    objects = [
        "<</Type/Catalog/Pages 2 0 R" + ("/AcroForm<</Fields[4 0 R]>>" if field else "") + ">>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{' '.join(f'{5 + 2 * n} 0 R' for n in range(len(pages)))}]>>",
        f"<</Type/Font{font}>>",
        f"<</Type/Annot{annotation or f'/Subtype/Widget/FT/Tx/T(vessel)/V({field})/Rect[0 0 99 20]'}>>",
    ]
    for n, lines in enumerate(pages):
        annotations = "/Annots[4 0 R]" if (field or annotation) and n == 0 else ""
        if not isinstance(stream := lines, str):
            stream = "\n".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in lines)
        page = f"/MediaBox[0 0 600 800]/Resources<</Font<</F 3 0 R>>>>/Contents {6 + 2 * n} 0 R{annotations}"
        objects += [f"<</Type/Page/Parent 2 0 R{page}>>", f"<</Length {len(stream)}>>stream\n{stream}\nendstream"]
    body = "".join(f"{number} 0 obj\n{item}\nendobj\n" for number, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def archive(parts):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as package:
        for name, content in parts.items():
            package.writestr(name, content)
    return data.getvalue()


def relations(**targets):
    """Each relationship's id is its type."""
    links = "".join(f'<Relationship Id="{k}" Type="{RELATIONS}/{k}" Target="{v}"/>' for k, v in targets.items())
    return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{links}</Relationships>'


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text, level=None):
    numbering = f'<w:pPr><w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr></w:pPr>'
    return f"<w:p>{'' if level is None else numbering}{text if text.startswith('<') else run(text)}</w:p>"


def word(body, **parts):
    """`parts` are the contents of the other parts, such as `header1` or `numbering`."""
    return archive(
        {
            "_rels/.rels": relations(officeDocument="word/document.xml"),
            "word/document.xml": f"<w:document {W}><w:body>{body}</w:body></w:document>",
            "word/_rels/document.xml.rels": relations(**{name: f"{name}.xml" for name in parts}),
            **{f"word/{name}.xml": f"<w:{name} {W}>{content}</w:{name}>" for name, content in parts.items()},
        }
    )


def slides(runs):
    names = f'xmlns="{SCHEMAS}/presentationml/2006/main" xmlns:a="{SCHEMAS}/drawingml/2006/main" xmlns:r="{RELATIONS}"'
    shape = f"<sp><txBody><a:p>{runs}</a:p></txBody></sp>"
    return archive(
        {
            "_rels/.rels": relations(officeDocument="ppt/presentation.xml"),
            "ppt/presentation.xml": f'<presentation {names}><sldIdLst><sldId r:id="slide"/></sldIdLst></presentation>',
            "ppt/_rels/presentation.xml.rels": relations(slide="slides/slide1.xml"),
            "ppt/slides/slide1.xml": f"<sld {names}><cSld><spTree>{shape}</spTree></cSld></sld>",
        }
    )


def sheet(rows, hidden_row=None):
    names = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{RELATIONS}"'
    data = ""
    for number, row in enumerate(rows, 1):
        cells = "".join(f'<c t="inlineStr"><is><t>{cell}</t></is></c>' for cell in row)
        data += f'<row r="{number}" hidden="{int(number == hidden_row)}">{cells}</row>'
    return archive(
        {
            "_rels/.rels": relations(officeDocument="xl/workbook.xml"),
            "xl/workbook.xml": f'<workbook {names}><sheets><sheet name="S" r:id="worksheet"/></sheets></workbook>',
            "xl/_rels/workbook.xml.rels": relations(worksheet="worksheets/sheet1.xml"),
            "xl/worksheets/sheet1.xml": f"<worksheet {names}><sheetData>{data}</sheetData></worksheet>",
        }
    )


def book(*chapters):
    """The chapters lie in the archive in the reverse of their order."""
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{n}" href="{n}.xhtml" media-type="application/xhtml+xml"/>' for n in numbers)
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    return archive(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container><rootfiles><rootfile full-path="a.opf"/></rootfiles></container>',
            "a.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
            **{f"{n}.xhtml": f"<html><body>{chapters[n]}</body></html>" for n in reversed(numbers)},
        }
    )
