import sys
import zipfile

import pytest
from matplotlib.figure import Figure

from pic_compressor.files import read_document

SENTENCE = "The café’s ferry was built in 1987."
WORD = '<document xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main"><body><p><r><t>{}</t></r></p>'


def write_pdf(path, text):
    figure = Figure()
    figure.text(0.1, 0.5, text)
    figure.savefig(path)


def test_pdf_word_and_html_give_their_text(tmp_path):
    write_pdf(tmp_path / "a.pdf", "The mill sold corn in 1987.")
    assert read_document(tmp_path / "a.pdf").strip() == "The mill sold corn in 1987."
    with zipfile.ZipFile(tmp_path / "a.DOCX", "w") as word:
        word.writestr("word/document.xml", WORD.format(SENTENCE) + "</body></document>")
    assert read_document(tmp_path / "a.DOCX") == SENTENCE
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        page = f'<html><head><meta charset="{encoding}"><script>x()</script></head>\r\n<body><p>{SENTENCE}</p></body>'
        (tmp_path / "a.html").write_bytes(page.encode(encoding))
        assert read_document(tmp_path / "a.html") == SENTENCE


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.pdf", b"%PDF-1.4 torn", "a.pdf is damaged"),
        ("a.docx", b"plain text", "a.docx is damaged"),
        ("a.pdf", b"", "a.pdf is empty"),
        ("a.html", b"<html><script>x()</script></html>", "a.html holds no text"),
        ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "a.doc is not text"),
        ("a.txt", b"word " * 1_000_001, "a.txt has 5,000,005 characters"),
    ],
    ids=range(6),
)
def test_bad_files_are_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_document(tmp_path / name)


def test_a_scan_a_huge_file_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    write_pdf(path := tmp_path / "a.pdf", "")
    with pytest.raises(ValueError, match="OCR"):
        read_document(path)
    monkeypatch.setitem(sys.modules, "markitdown", None)
    with pytest.raises(ValueError, match="documents extra"):
        read_document(path)
    with path.open("ab") as file:
        file.truncate(200_000_001)
    with pytest.raises(ValueError, match="limit of 200 MB"):
        read_document(path)
