import gzip
import io
import json

import pytest
from datasets import Dataset

from pic_compressor import data, files
from pic_compressor.data import Passage, Question, hold_out_texts, load_passages, load_texts

ROWS = [
    {"context": "Café one, closed", "question": "Which?", "answers": "007"},
    {"context": "Café one, closed", "question": "Where?", "answers": "NA"},
    {"context": "Two", "question": "When?", "answers": "2020-01-01"},
]
EXPECTED = [
    Passage("Café one, closed", [Question("Which?", ["007"]), Question("Where?", ["NA"])]),
    Passage("Two", [Question("When?", ["2020-01-01"])]),
]
CSV = 'context,question,answers\n"Café one, closed",Which?,007\n"Café one, closed",Where?,NA\nTwo,When?,2020-01-01\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
NESTED = [
    {"context": p.text, "qas": [{"question": q.text, "answers": [{"text": q.answers[0]}]} for q in p.questions]}
    for p in EXPECTED
]
FILES = {
    "rows.jsonl": LINES.encode(),
    "windows.jsonl": (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "list.json": json.dumps(ROWS, indent=1).encode(),
    "squad.json": json.dumps({"version": "1.1", "data": [{"title": "T", "paragraphs": NESTED}]}, indent=1).encode(),
    "rows.csv": CSV.encode(),
    "excel.CSV": (CSV + ",,\n").replace(",", ";").replace("one;", "one,").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.csv": CSV.encode("utf-16"),
}
FRENCH = "Le café est fermé à midi — “désolé”.\nIl coûte 5 € près de l’hôtel.\n"
CHINESE = "长江是中国最长的河流。\n它流经十一个省份，最后注入东海。\n"


@pytest.mark.parametrize("name", FILES)
def test_every_table_gives_the_same_passages(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert load_passages(str(tmp_path / name)) == EXPECTED


def test_answers_that_all_look_like_dates_stay_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS[2]) + "\n")
    assert load_passages(str(tmp_path / "a.jsonl")) == EXPECTED[1:]


def test_parquet_and_hub_datasets_take_column_names(tmp_path, monkeypatch):
    table = Dataset.from_list([{"c": r["context"], "q": r["question"], "a": {"text": [r["answers"]]}} for r in ROWS])
    table.to_parquet(tmp_path / "rows.parquet")
    assert load_passages(str(tmp_path), "train", "c", "q", "a") == EXPECTED
    monkeypatch.setattr(data, "load_dataset", lambda *name, split: {("org/set", "en", "test"): table}[*name, split])
    assert load_texts("org/set:en", "test", "c") == ["Café one, closed", "Two"]


def test_a_folder_gives_its_text_files(tmp_path):
    for name, content in {"b/two.md": "Two", "a.TXT": "One\r\nline", ".git/x.txt": "no", "c.png": "no"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
    assert load_texts(str(tmp_path)) == ["One\nline", "Two"]
    (tmp_path / "README.md").write_text("About the table")
    (tmp_path / "more.csv").write_text("text\nThree\n")
    assert load_texts(str(tmp_path)) == ["One\nline", "Two", "Three"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", "context,query,answers\na,b,c\n", "no column 'question'.*'query'"),
        ("a.csv", "context,question,answers\na,b,c\nd,,f\n", "row 2: 'question' is empty"),
        ("a.csv", "context,question,answers\na,b,c\nd,e,f,g\n", "line 3"),
        ("a.csv", "context,question,answers\na,b,c,d\n", "a.csv could not be read"),
        ("a.csv", "context,question,answers\n", "a.csv"),
        ("a.jsonl", LINES + "{broken\n", "line 4 is not JSON"),
        ("a.jsonl", LINES + '{"context": "a", "answers": "b"}\n', "row 4: 'question' is missing"),
        ("a.jsonl", "", "a.jsonl"),
        ("a.parquet", "not parquet", "a.parquet could not be read"),
    ],
    ids=range(9),
)
def test_bad_tables_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        load_passages(str(tmp_path / name))


def test_held_out_text_is_not_trained_on_and_nothing_is_lost():
    for texts in (["a" * 900 + "b" * 100], ["a" * 900, "b" * 60, "b" * 40]):
        kept, held = hold_out_texts(texts)
        assert ("".join(kept), "".join(held)) == ("a" * 900, "b" * 100)


@pytest.mark.parametrize(
    "text, encoding",
    [*((FRENCH, e) for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252")), (CHINESE, "gb18030"), (CHINESE, "utf-8")],
)
def test_text_files_as_people_save_them(text, encoding):
    assert files.decode(io.BytesIO(text.replace("\n", "\r\n").encode(encoding)), "a.txt") == text


@pytest.mark.parametrize("text", ["🙂🎉", "x" * 3000, "{[(<@#$%^&*>)]}" * 50 + "é", "\x1b[31mred\x1b[0m é\n" * 40])
def test_odd_but_valid_utf8_is_read_as_it_is(text):
    assert files.decode(io.BytesIO(text.encode()), "a.txt") == text


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "empty"),
        (b" \r\n", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1", "not text"),
        (b"a" * 50_000_001, "50 MB"),
    ],
    ids=range(4),
)
def test_files_that_are_not_text_are_named(content, message):
    with pytest.raises(ValueError, match=f"a.txt is.* {message}"):
        files.decode(io.BytesIO(content), "a.txt")
