import gzip
import json

import datasets
import pandas as pd
import pytest
from datasets import Dataset

from _brillm_pic import sources
from pic_compressor.data import (
    Passage,
    Question,
    hold_out_texts,
    load_conversations,
    load_passages,
    load_tables,
    load_texts,
)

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
    "rows.ndjson": LINES.encode(),
    "ansi.jsonl": LINES.encode("cp1252"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "capitals.csv": CSV.replace("context,question", "CONTEXT, Question ").encode(),
    "declared.csv": ("sep=|\n" + CSV.replace(",", "|").replace("one|", "one,")).encode(),
    "titled.csv": ("Exported on Monday,,\n\n" + CSV).encode(),
    "rows.tsv": CSV.replace(",", "\t").replace("one\t", "one,").encode(),
}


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
    monkeypatch.setattr(datasets, "load_dataset", lambda *id, split: {("org/set", "en", "test"): table}[*id, split])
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
        ("a.csv", "context,question,answers\na,b,c,d\n", "line 2 has more cells"),
        ("a.csv", 'context,question,answers\na,b,c\nd,"e,f\ng,h,i\n', "line 3 has a quote"),
        ("a.csv", "context,question,answers,answers\na,b,c,d\n", "two columns named"),
        ("a.jsonl.gz", LINES, "is not gzipped"),
        ("a.csv", "a,b,c\ncontext,question,answers\nd,e,f\n", "no column 'context'"),
        ("a.txt", LINES, "is no table"),
        ("a.csv", "context,question,answers\n", "a.csv"),
        ("a.jsonl", LINES + "{broken\n", "line 4 starts what is not JSON"),
        ("a.jsonl", LINES + '{"context": "a", "answers": "b"}\n', "row 4: 'question' is missing"),
        ("a.jsonl", "", "a.jsonl"),
        ("a.parquet", "not parquet", "a.parquet could not be read"),
    ],
    ids=range(14),
)
def test_bad_tables_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        load_passages(str(tmp_path / name))


def test_held_out_text_is_not_trained_on_and_nothing_is_lost():
    for texts in (["a" * 900 + "b" * 100], ["a" * 900, "b" * 60, "b" * 40]):
        kept, held = hold_out_texts(texts)
        assert ("".join(kept), "".join(held)) == ("a" * 900, "b" * 100)


def test_brackets_in_a_name_are_no_pattern(tmp_path):
    for name in ("data[1]", "data1"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": name}))
        pd.DataFrame({"text": [name]}).to_parquet(tmp_path / "plain.parquet")
        (tmp_path / "plain.parquet").rename(tmp_path / f"{name}.parquet")
    assert load_texts(str(tmp_path / "data[1].jsonl")) == load_texts(str(tmp_path / "data[1].parquet")) == ["data[1]"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," she said.', '"Unclosed start', "Third row", 'He is 6" tall'],
        ['"Opens a quote', "Second, with a comma", 'closes one"'],
        ["One, two; three", "x" * 200_000],
    ],
    ids=range(3),
)
def test_a_tsv_without_quoting_keeps_every_row(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    assert load_texts(str(tmp_path / "a.tsv")) == texts


@pytest.mark.parametrize("index", [True, False])
def test_a_tsv_from_pandas_is_unquoted(tmp_path, index):
    texts = ['"Hello," she said.', "Two\nlines", "A\ttab", "One, two"]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.tsv", sep="\t", index=index)
    assert load_texts(str(tmp_path / "a.tsv")) == texts


def answers(path):
    return [question.answers for passage in load_passages(str(path)) for question in passage.questions]


def test_numbers_stay_as_they_were_written(tmp_path):
    written = ["18", '"1.10"', "1.10", "12345678901234567890", '[2, "two"]']
    (tmp_path / "a.jsonl").write_text(
        "".join(f'{{"context": "c", "question": "q", "answers": {a}}}\n' for a in written)
    )
    assert answers(tmp_path / "a.jsonl") == [["18"], ["1.10"], ["1.10"], ["12345678901234567890"], ["2", "two"]]
    pd.DataFrame({"context": "c", "question": "q", "answers": [18, 1.5]}).to_parquet(tmp_path / "a.parquet")
    assert answers(tmp_path / "a.parquet") == [["18"], ["1.5"]]


@pytest.mark.parametrize("shape", [lambda texts: {"text": texts, "answer_start": [1, 2]}, lambda texts: texts])
def test_lists_and_dictionaries_come_back_from_a_csv(tmp_path, shape):
    texts = ["Ann's " + "long " * 20 + "answer", 'the "Heron"']
    messages = [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]
    rows = [{"context": "c", "question": "q", "answers": shape(texts), "messages": messages}]
    for frame in (pd.DataFrame(rows), Dataset.from_list(rows).to_pandas()):  # Python's spelling, and NumPy's
        frame.to_csv(tmp_path / "a.csv")
        assert answers(tmp_path / "a.csv") == [texts]
        assert load_conversations(str(tmp_path / "a.csv")) == [messages]


def test_answers_that_only_look_like_lists_stay_text(tmp_path):
    texts = ["[1, 2]", "[sic]", '{"a": 1}', "['Tis the season]"]
    pd.DataFrame({"context": "c", "question": "q", "answers": texts}).to_csv(tmp_path / "a.csv")
    assert answers(tmp_path / "a.csv") == [[text] for text in texts]


def test_a_folder_gives_documents_as_text_and_names_what_it_skipped(tmp_path, caplog):
    files = {"a.html": "<p>A <b>page</b>", "b.pdf": "torn", "c.txt": "", "credentials.json": '{"text": "hunter2"}'}
    for name, content in (files | {".gitignore": "*.md", "d\x1b[2J.md": "ignored", "e.png": ""}).items():
        (tmp_path / name).write_text(content)
    assert load_texts(str(tmp_path)) == load_texts(str(tmp_path / "a.html")) == ["A page"]
    for said in (
        "credentials.json (a key",
        "d\\x1b[2J.md (ignored",
        "e.png (not",
        "b.pdf is damaged",
        "c.txt is empty",
    ):
        assert said in caplog.text
    assert load_texts(str(tmp_path / "credentials.json")) == ["hunter2"]


def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_DATA_BYTES", 1_000_000)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 1_000_001))
    with pytest.raises(ValueError, match="limit of 1 MB"):
        load_texts(str(tmp_path / "a.txt.gz"))


def test_a_row_may_hold_its_questions_as_pairs(tmp_path):
    rows = [
        {"context": "A mill.", "questions": [["What?", "mill"], ["How many?", 1]]},
        {"context": "B", "questions": []},
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    expected = Passage("A mill.", [Question("What?", ["mill"]), Question("How many?", ["1"])])
    assert load_passages(str(tmp_path / "a.json")) == [expected]


def test_tables_come_from_a_column_of_rows_or_from_a_whole_file(tmp_path):
    table = [["item", "price"], ["tea", "2.50"], ["jam", ""]]
    (tmp_path / "a.jsonl").write_text('{"rows": [["item", "price"], ["tea", 2.50], ["jam", null]]}\n')
    (tmp_path / "a.csv").write_text("item;price\ntea;2.50\njam\n")
    assert load_tables(str(tmp_path / "a.jsonl")) == load_tables(str(tmp_path / "a.csv")) == [table]
    (tmp_path / "a.jsonl").write_text('{"rows": ["tea"]}\n')
    with pytest.raises(ValueError, match="row 1: 'rows' is not a list of lists"):
        load_tables(str(tmp_path / "a.jsonl"))
