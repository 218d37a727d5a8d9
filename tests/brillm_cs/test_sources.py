import gzip
import json

import datasets
import pytest
from datasets import Dataset

from modeling_brillm_cs.sources import read_documents

TEXTS = ["北京, a city.\nIts second line.", "007", "NA"]
LINES = "".join(json.dumps({"body": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = 'id,body\n1,"北京, a city.\nIts second line."\n2,007\n3,NA\n'
FILES = {
    "a.jsonl": LINES.encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "windows.JSONL": (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "a[1].jsonl": LINES.encode(),
    "a.json": json.dumps([{"body": text} for text in TEXTS], indent=1).encode(),
    "a.csv": CSV.encode(),
    "a.ndjson": LINES.encode(),
    "unicode.jsonl": LINES.encode("utf-16"),
    "capitals.csv": CSV.replace("body", "BODY").encode(),
    "declared.csv": ("sep=,\n" + CSV).encode(),
    "titled.csv": ("Exported on Monday\n\n" + CSV).encode(),
    "pandas.tsv": 'id\tbody\n1\t"北京, a city.\nIts second line."\n2\t007\n3\tNA\n'.encode(),
    "typed.csv": CSV.replace("id,", "id, ").replace("1,", "1, ").encode(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": 'id;body\n1;"北京, a city.\nIts second line."\n2;007\n3;NA\n;\n'.encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    (tmp_path / "README.md").write_text("About the data.")
    assert read_documents(str(tmp_path / name), "body") == read_documents(str(tmp_path), "body") == TEXTS


def test_parquet_a_folder_of_text_and_squad(tmp_path):
    Dataset.from_dict({"text": TEXTS}).to_parquet(tmp_path / "a.parquet")
    assert read_documents(str(tmp_path / "a.parquet")) == TEXTS
    (tmp_path / "texts" / ".git").mkdir(parents=True)
    (tmp_path / "texts" / ".git" / "hidden.txt").write_text("hidden")
    for number, text in enumerate([*TEXTS, "", TEXTS[0]]):
        (tmp_path / "texts" / f"{number}*.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_documents(str(tmp_path / "texts")) == TEXTS
    paragraphs = [{"context": text, "qas": []} for text in ("One.", "Two.")]
    (tmp_path / "squad.json").write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}))
    assert read_documents(str(tmp_path / "squad.json")) == ["One.\n\nTwo."]


def test_a_hub_id_goes_to_datasets_with_its_configuration_and_split(monkeypatch):
    def load_dataset(name, configuration, split):
        return Dataset.from_dict({"body": [name, configuration, split]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_documents("user/wiki:20231101.zh", "body", "test") == ["user/wiki", "20231101.zh", "test"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", LINES.encode(), "no column 'text'. Its columns are 'body'"),
        ("a.jsonl", b'{"text": "a"}\n{"other": "b"}\n', "row 2: 'text' is missing"),
        ("a.jsonl", b'{"text": "a"}\n{"text": [5]}\n', "row 2: 'text' is not text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"}\n{"text": \n', "line 3 starts what is not JSON"),
        ("a.jsonl", b"", "is empty"),
        ("a.csv", b"text\none, two\n", "more cells than the header"),
        ("a.txt", b" \n", "is empty"),
        ("a.csv", b'text\none\n"two\nthree\n', "line 3 has a quote"),
        ("a.txt", "北京是首都\n".encode() + b"\xe9.", "line 2 holds bytes"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1", "not text"),
        ("a.csv", b"kind,body\ntext,One\nlink,Two\n", "no column 'text'"),
        ("a.html", b"<p>A page", "formatted document"),
    ],
)
def test_bad_data_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_documents(str(tmp_path / name))


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("The fee is €500.", "utf-8"),
        ("It’s 25°C today.", "cp1252"),
        ("The ferry leaves at dawn.", "utf-16-le"),
        ("长江是中国最长的河流。", "gb18030"),
    ],
)
def test_text_in_the_encodings_that_people_save(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_documents(str(tmp_path / "a.txt")) == [text]


@pytest.mark.parametrize("texts", [['"Hi," she said.', '"Open', "One, two"], ['"Opens', "Second", 'closes"']])
def test_a_tsv_without_quoting_keeps_every_row(texts, tmp_path):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    (tmp_path / "b.tsv").write_text("text\nOne, two\nThree, four, five\n")
    assert read_documents(str(tmp_path)) == [*dict.fromkeys([*texts, "One, two", "Three, four, five"])]


def test_a_folder_names_what_it_skipped(tmp_path, caplog):
    files = {"a.txt": "Kept", "passwords.txt": "hunter2", "b\x1b.md": "Draft", ".gitignore": "*.md", "c.html": "<p>"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert read_documents(str(tmp_path)) == ["Kept"]
    assert all(said in caplog.text for said in ("passwords.txt (a key", "b\\x1b.md (ignored", "c.html is a format"))
    assert read_documents(str(tmp_path / "passwords.txt")) == ["hunter2"]
