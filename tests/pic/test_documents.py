import io
import random
import sys
from email.message import EmailMessage

import pytest

from pic_compressor.files import EmptyFile, check_size, load_document, load_stream, read_document
from pic_compressor.formats import document, office_extras, package
from pic_compressor.model.inputs.layout import MAX_CHARACTERS

from .documents import archive, book, paragraph, pdf, run, sheet, slides, word

FRENCH = "Le café est fermé à midi — “désolé”.\nIl coûte 5 € près de l’hôtel.\n"
CHINESE = "长江是中国最长的河流。\n它流经十一个省份，最后注入东海。\n"
JAPANESE = "りんごは青森、みかんは愛媛で作られています。\n"
RAISED = '<w:vertAlign w:val="superscript"/>'
OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99)


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_document(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "text, encoding",
    [
        *((FRENCH, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        *((JAPANESE, encoding) for encoding in ("shift_jis", "euc_jp", "iso2022_jp")),
        (CHINESE, "gb18030"),
        ("It’s 25°C today.", "cp1252"),
        ("The ferry leaves at dawn.", "utf-16-le"),
        pytest.param("Plain words. " * 20_000 + FRENCH, "cp1252", id="late accents"),
    ],
)
def test_text_files_as_people_save_them(load, text, encoding):
    assert load("a.txt", text.replace("\n", "\r\n").encode(encoding)).text == text


def test_valid_utf8_is_never_read_as_anything_else(load):
    generator = random.Random(0)
    odd = ["The fee is €500.", "🙂", "\x1b[31mred\x1b[0m é", '<meta charset="koi8-r">é', "+ADw-a+AD4-", "BMé", "~{<:~}"]
    for text in odd + ["a" + "".join(generator.choices("a €é°’日я\n", k=generator.randint(1, 9))) for _ in range(200)]:
        assert load("a.txt", text).text == text


@pytest.mark.parametrize(
    "text, label, encoding",
    [
        ("배", "euc-kr", "euc_kr"),
        ("ą", "ISO-8859-2", "iso8859_2"),
        ("’", "iso-8859-1", "cp1252"),
        ("é", "latin1", "utf-8"),
    ],
)
def test_a_page_is_in_the_charset_that_it_declares_unless_it_is_utf8(load, text, label, encoding):
    assert load("a.html", f'<meta charset="{label}"><p>{text}'.encode(encoding)).text == text


@pytest.mark.parametrize(
    "page, text",
    [
        ('<title>T</title><script>x()</script><p>my_var * <a href="http://a">li<b>nk</b></a>', "T\n\nmy_var * link"),
        ("<header>H</header><h2>1. Rent</h2>a<br>b<footer>F</footer>", "H\n\n## 1. Rent\n\na\nb\n\nF"),
        ("10<sup>6</sup>, e<sup>x + 1</sup>, 1<sup>st</sup>, H<sub>2</sub>O", "10^6, e^(x + 1), 1st, H2O"),
        ("<math><msup><mn>10</mn><mn>6</mn></msup></math>", "10^6"),
        (
            "<ol start=3><li>x<li value=9>y<ol type=a><li>z</ol></ol><ol type=I start=4><li>w",
            "3. x\n9. y\n  a. z\n\nIV. w",
        ),
        ("<del>$10 </del>$8", "~~$10~~ $8"),
        ("<table><tr><td><p>a<p>b<td>c<tr><td>d<td>e</table>", "| a b | c |\n| --- | --- |\n| d | e |"),
        ("<table><tr><td><table><tr><td>a<td>b</table><td>c<tr><td>d<td>e</table>", "| a | b |\n\nc\n\nd\n\ne"),
        ("<pre>if a:\n    b</pre>", "if a:\n    b"),
        (
            "<table><tr><th colspan=2>A<th>C<tr><td rowspan=2>d<td>e<td>f<tr><td>h<td>i</table>",
            "| A |  | C |\n| --- | --- | --- |\n| d | e | f |\n|  | h | i |",
        ),
        ("<table><tr><td><h1>T</h1><p>x<td>y<tr><td>z</table>", "# T\n\nx\n\ny\n\nz"),
        ('<html><head><script src="a"/></head><body>XHTML</body></html>', "XHTML"),
        ("<font>" * 3000 + "deep", "deep"),
        ('<span style="TEXT-DECORATION: line-through red"><b>$</b>40</span> 55', "~~$40~~ 55"),
        ("<style>@media screen{p .a,.b{text-decoration-line:line-through}}</style><p><i class=a>1</i> 2", "~~1~~ 2"),
        ("<style>#n{text-decoration:none}i,i:hover{text-decoration:line-through}</style><i>1</i> <i id=n>2", "~~1~~ 2"),
        ("<style>@media print{i{text-decoration:line-through}}i::after{text-decoration:line-through}</style><i>1", "1"),
        (
            "<table><tr><th>A<th>B<tr class=line-through><td>c<td>4</table>",
            "| A | B |\n| --- | --- |\n| ~~c~~ | ~~4~~ |",
        ),
        ("<style>.up{vertical-align:super}</style>10<span class=up>6</span>", "10^6"),
        ("<table><tr><th colspan=2>T<tr><td>A<td>B<tr><td>c<td>4</table>", "T\n\n| A | B |\n| --- | --- |\n| c | 4 |"),
    ],
    ids=range(20),
)
def test_pages(load, page, text):
    assert load("a.html", page).text == text


def test_pdf_keeps_columns_and_form_values_and_names_blank_pages(load, tmp_path, caplog):
    left = [(50, 700, "The well-made harbour was re-"), (50, 688, "built, and is well-"), (50, 676, "made.")]
    data = pdf(
        [[*left, (320, 700, "The orchard"), (320, 688, "bore fruit.")], [], [], [], [(50, 700, "End")], []], "Heron"
    )
    text = "The well-made harbour was rebuilt, and is well-made.\nThe orchard\nbore fruit.\nvessel: Heron\n\nEnd"
    assert load("a\x1b[2J.pdf", data) == document.Document(text, ["pages 2 to 4, 6 hold no text"])
    assert read_document(tmp_path / "a\x1b[2J.pdf") == text
    assert "a\\x1b[2J.pdf: pages 2 to 4, 6 hold no text." in caplog.text
    assert load_stream(io.BytesIO(data), "Standard input").text == text


@pytest.mark.parametrize("matrix", ["1 0 0 1", "0 2 -2 0"])
def test_pdf_marks_superscripts(load, matrix):
    def raised(text):
        return f"/F 7 Tf 4 Ts ({text}) Tj /F 10 Tf 0 Ts"

    first = f"(It is 10) Tj {raised('-12')} ( m) Tj {raised(2)} (, on the 1) Tj {raised('st')} ( day 5) Tj"
    data = pdf([f"BT /F 10 Tf {matrix} 300 300 Tm {first} 0 -12 Td (6 of H) Tj -2 Ts (2) Tj 0 Ts (O) Tj ET"])
    assert load("a.pdf", data).text.split() == [
        "It",
        "is",
        "10^-12",
        "m^2,",
        "on",
        "the",
        "1st",
        "day",
        "5",
        "6",
        "of",
        "H2O",
    ]


def test_pdf_marks_what_a_reviewer_struck_out(load):
    strike = "/Subtype/StrikeOut/Rect[50 698 61 710]/QuadPoints[50 710 61 710 50 698 61 698]"
    assert load("a.pdf", pdf([[(50, 700, "40 55")]], annotation=strike)).text == "~~40~~ 55"


def test_pdf_gives_no_letters_that_its_fonts_do_not_name(load):
    def written(shift):
        glyphs = "".join(f"{ord(letter) - shift:04x}" for letter in "The ferry leaves the north quay at dawn")
        system = "/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>"
        font = f"/Subtype/Type0/BaseFont/A/Encoding/Identity-H/DescendantFonts[<</Subtype/CIDFontType2{system}>>]"
        return pdf([f"BT /F 10 Tf 50 700 Td <{glyphs}> Tj ET"], font=font)

    with pytest.raises(ValueError, match="fonts that do not say which letters"):
        load("a.pdf", written(29))
    in_ascii_order = load("a.pdf", written(0))
    assert "ferry" in in_ascii_order.text and "page 1 holds letters that their font" in in_ascii_order.notes[0]


def test_a_character_has_its_line_or_page(load):
    lines, pages = load("a.txt", "a\r\n\r\nb"), load("a.pdf", pdf([[(9, 9, "a")], [], [(9, 9, "b")]]))
    assert [(read.unit, read.place(0), read.place(3)) for read in (lines, pages)] == [("line", 1, 3), ("page", 1, 3)]
    assert load("a.html", "<p>a<p>b").place(3) is None


def test_word_keeps_clause_numbers(load):
    formats = [("decimal", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)")]
    levels = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for n, (kind, text) in enumerate(formats)
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    clauses = [("Rent", 0), ("Pay my_var * 2.", None), ("Repairs", 0), ("Roof", 1), ("slates", 2)]
    data = word("".join(paragraph(*clause) for clause in clauses), numbering=numbering)
    assert load("a.DOCX", data).text == "1. Rent\n\nPay my_var * 2.\n\n2. Repairs\n  2.1 Roof\n    (a) slates"


def test_word_keeps_headers_footers_superscripts_and_annotated_words(load):
    ruby = f"<w:r><w:ruby><w:rt>{run('とうきょう')}</w:rt><w:rubyBase>{run('東京')}</w:rubyBase></w:ruby></w:r>"
    powers = run("10") + run("1", RAISED) + run("2", RAISED) + run(" m") + run("3", '<w:rStyle w:val="Up"/>')
    data = word(
        paragraph(powers) + paragraph(ruby),
        header1=paragraph("Rope Works"),
        header2=paragraph("Rope Works"),
        footer1=paragraph("RW-5512") + paragraph(f'<w:fldSimple w:instr="PAGE">{run(7)}</w:fldSimple>'),
        styles=f'<w:style w:type="character" w:styleId="Up"><w:rPr>{RAISED}</w:rPr></w:style>',
    )
    assert load("a.docx", data).text == "Rope Works\n\n10^12 m^3\n\n東京\n\nRW-5512"


def test_word_keeps_the_columns_of_merged_cells(load):
    def cell(text, span=1):
        return f'<w:tc><w:tcPr><w:gridSpan w:val="{span}"/></w:tcPr>{paragraph(text)}</w:tc>'

    table = f"<w:tbl><w:tr>{cell('A', 2)}{cell('C')}</w:tr><w:tr>{cell('d')}{cell('e')}{cell('f')}</w:tr></w:tbl>"
    assert load("a.docx", word(table)).text == "| A |  | C |\n| --- | --- | --- |\n| d | e | f |"


@pytest.mark.parametrize(
    "name, data, text",
    [
        ("a.pptx", slides('<a:r><a:t>10</a:t></a:r><a:r><a:rPr baseline="30000"/><a:t>6</a:t></a:r>'), "10^6"),
        ("a.xlsx", sheet([["Item", "Code"], ["Desk", "007"]]), "| Item | Code |\n| --- | --- |\n| Desk | 007 |"),
        ("a.epub", book("<h1>One</h1>", '<p><a href="http://a">10</a><sup>6</sup></p>'), "# One\n\n10^6"),
        ("a.rtf", rb"{\rtf1\ansi{\header Works\par}The caf\'e9 has 10{\super 6}.\par}", "Works\n\nThe café has 10^6."),
        ("rtf.doc", rb"{\rtf1\ansi Rent\par}", "Rent"),
        ("page.doc", b"<html><p>Rent", "Rent"),
    ],
    ids=range(6),
)
def test_other_formats(load, name, data, text):
    assert load(name, data) == document.Document(text)


def test_hidden_rows_are_named(load):
    read = load("a.xlsx", sheet([["shown"], ["filtered"]], hidden_row=2))
    assert (read.text, read.notes) == ("shown", ["its hidden or filtered rows and columns were not read"])


def test_mail_gives_its_headers_one_body_and_what_it_forwards(load):
    mail, forwarded = EmailMessage(), EmailMessage()
    mail["From"], mail["Subject"], forwarded["Subject"] = "a@example.com", "Café", "Earlier"
    forwarded.set_content("Łódź", charset="iso-8859-2", cte="base64")
    mail.set_content("See the other part.")
    mail.add_alternative('<p>It opens at <a href="http://a">nine</a>.', subtype="html", cte="base64")
    mail.add_attachment(forwarded)
    mail.add_attachment(b"%PDF", "application", "pdf", filename="menu.pdf")
    text = "From: a@example.com\nSubject: Café\n\nIt opens at nine.\n\nSubject: Earlier\n\nŁódź"
    assert load("a.eml", bytes(mail)) == document.Document(text, ["attachments were not read: menu.pdf"])
    assert (
        load("a.mbox", (b"From a@example.com Mon Jan  1 09:00:00 2024\n" + bytes(mail)) * 2).text == f"{text}\n\n{text}"
    )


def test_mail_as_mailers_really_label_it(load):
    head = b"Content-Type: text/plain; charset=iso-8859-1\r\nContent-Transfer-Encoding: Quoted-Printable \r\n\r\n"
    assert load("a.eml", head + b"It=92s =805.").text == "It’s €5."
    assert (
        load("a.eml", b"To: Ann <ann@\nCc: =?utf-8?q?Zo=C3=AB?= <z@b>\n\nHi").text
        == "To: Ann <ann@\nCc: Zoë <z@b>\n\nHi"
    )


@pytest.mark.parametrize(
    "name, data",
    [
        ("a.txt", b" \r\n"),
        ("a.txt", b"\xff\xfe"),
        ("a.pdf", b""),
        ("a.pdf", pdf([[]])),
        ("a.docx", word("<w:p/>")),
        ("a.html", b"<img>"),
    ],
    ids=range(6),
)
def test_files_without_text_are_empty(load, name, data):
    with pytest.raises(EmptyFile, match=f"{name} (is empty|holds no text.*OCR)"):
        load(name, data)


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.pdf", b"%PDF-1.4 torn", "a.pdf is damaged"),
        ("a.docx", b"plain text", "a.docx is damaged"),
        ("a.docx", word(paragraph("Torn"))[:-30], "a.docx is damaged"),
        ("a.docx", OLE + "EncryptedPackage".encode("utf-16-le"), "locked with a password"),
        ("a.docx", word("<w:p>", header1="<w:p>"), "a.docx is damaged"),
        ("a.doc", OLE, "old Office file"),
        ("a.msg", OLE, "Outlook message"),
        ("a.odt", archive({"mimetype": "application/vnd.oasis.opendocument.text"}), "OpenDocument text.*Save it as"),
        ("a.zip", archive({"a.txt": "text"}), "ZIP archive"),
        ("a\x1b.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1", r"a\\x1b.png is not text: it is a picture"),
        ("a.txt", CHINESE.encode() + b"caf\xe9.", "is UTF-8, but line 3"),
        ("a.txt", b"word " * 1_000_001, "limit of 5,000,000 characters"),
        ("a.html", b"word" * 1_250_001, "limit of 5,000,000 characters"),
        ("a.html", b"<p>" * 1_000_001, "limit of 1,000,000 HTML tags"),
        ("a.html", b"<div>" * 2000, "too deeply"),
        ("a.html", b"<div>" * 100_000, "too deeply"),
        ("a.html", b"<span><div></span>" * 30_000, "too deeply"),
    ],
    ids=range(17),
)
def test_bad_files_are_refused_by_their_cause(load, name, data, message):
    with pytest.raises(ValueError, match=message):
        load(name, data)


@pytest.mark.parametrize("name, limit", [("a.txt", 50), ("a.pdf", 200)])
def test_sizes_are_limited(tmp_path, name, limit):
    with (tmp_path / name).open("wb") as file:
        file.truncate(limit * 10**6 + 1)
    for read in (check_size, load_document):
        with pytest.raises(ValueError, match=f"limit of {limit} MB"):
            read(tmp_path / name)


def test_markup_is_limited_and_text_as_in_the_model(load, monkeypatch):
    assert document.MAX_CHARACTERS == MAX_CHARACTERS
    monkeypatch.setattr(package, "MAX_MARKUP_BYTES", 1_000_000)
    monkeypatch.setattr(office_extras, "MAX_RTF_BYTES", 1_000_000)
    for data in (word(paragraph("word " * 200_000)), b"{\\rtf1 " + b"word " * 200_000 + b"}"):
        with pytest.raises(ValueError, match="without its pictures, is larger than the limit of 1 MB"):
            load("a", data)
    assert load("a.rtf", b"{\\rtf1 Rent{\\pict\\pngblip " + b"00" * 600_000 + b"}}").text == "Rent"


def test_a_missing_extra_is_named(load, monkeypatch):
    monkeypatch.delitem(sys.modules, "pic_compressor.formats.pdf", raising=False)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(ValueError, match="documents extra"):
        load("a.pdf", pdf([[]]))
