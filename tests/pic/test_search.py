"""What the store finds, filters, reads and declines. Meanings come from a stand-in, but for the last tests."""

import shutil
import sqlite3
import zlib
from contextlib import closing

import numpy as np
import pytest
from transformers import AutoModel

from pic_compressor import Chat, MemoryStore
from pic_compressor.files import Document
from pic_compressor.store import Hit, encoders, index, memory_store, search
from pic_compressor.store.answers import ranking
from pic_compressor.store.answers.answer import NO_MATCH
from pic_compressor.store.folders import sync
from pic_compressor.store.outline import Outline
from pic_compressor.store.terms import count_terms

from . import documents, tiny
from .test_store import on_disk

SYNONYMS = {"boat": "ferry", "horse": "zebra"}
OFFICE = {
    "ferry": "The night ferry reaches Bergen at dawn. It was built in 1987, and carries cars and people.",
    "mill": "The old mill stands beside the river. It was built in 1874 from local stone.",
    "expenses": "Staff are reimbursed for travel within 30 days. Receipts must be submitted to the finance team.",
    "stock.csv": "item,shelf,price\n" + "".join(f"bolt M{n},A{n},{n}.25\n" for n in range(60)) + "hinge,C7,4.80\n",
}


def vector(text):
    words = [SYNONYMS.get(word, word) for word in text.lower().strip(".?\n").split()]
    total = sum(np.random.default_rng(zlib.crc32(word.encode())).normal(size=encoders.WIDTH) for word in words)
    return (total / np.linalg.norm(total)).astype(np.float32)


@pytest.fixture(scope="module")
def kv(checkpoint):
    return AutoModel.from_pretrained(checkpoint)


@pytest.fixture
def embedded(meanings, monkeypatch):
    """The texts that the stand-in has embedded. Its ranker has no opinion."""
    texts = []
    embedder = lambda batch: texts.extend(batch) or np.stack(list(map(vector, batch)))  # noqa: E731
    monkeypatch.setattr(index, "load_embedder", lambda name, device: embedder)
    for module in (search, ranking):
        monkeypatch.setattr(module, "load_ranker", lambda device: lambda question, batch: np.full(len(batch), -8.0))
    return texts


@pytest.fixture
def store(kv, tmp_path, embedded):
    store = MemoryStore(tmp_path / "store", kv, min_confidence=0)
    store.add("ferry", "ferry", metadata={"year": 1987, "tags": ["sea", "night"], "owner": "Quillon"})
    store.add("zebra", "zebra", metadata={"year": 2001})
    return store


def found(store, question, **options):
    return [source.document_id for source in store.search(question, **options)]


def test_a_meaning_is_found_and_an_absent_one_declined(store, kv):
    answer, declined = store.ask("boat?", 2), store.ask("quasar?", 2)
    assert [source.document_id for source in answer.sources] == ["ferry"] and answer.score == answer.sources[0].score
    assert declined.sources == [] and 0 < declined.score < 0.5 < answer.score
    assert MemoryStore(store.path, kv, min_score=0, min_confidence=0).ask("quasar?", 2).sources


def test_the_ranker_decides_between_close_hits(store, kv, monkeypatch):
    ranker = lambda question, texts: np.array([10.0 * (text == "ferry") - 5 for text in texts])  # noqa: E731
    monkeypatch.setattr(search, "load_ranker", lambda device: ranker)
    store.add("ferry", "ferry?")
    store.add("other", "ferry")
    assert found(store, "boat") == ["other", "ferry"]
    assert found(MemoryStore(store.path, kv, rerank=False), "boat") == ["ferry", "other"]


def test_another_script_is_searched_by_its_words(store, embedded):
    store.add("river", "长江是中国最长的河流。")
    assert found(store, "中国最长的河是什么？", limit=1) == ["river"] and not embedded[-1].endswith("？")


@pytest.mark.parametrize("a, b", [("सोना", "सेना"), ("கல்", "கால்"), ("ไม้", "ไม่")])
def test_words_that_differ_in_a_mark_differ(a, b):
    assert count_terms(a) != count_terms(b) and len(count_terms("सोना")) == 1


@pytest.mark.parametrize("a, b", [("الذَّهَبُ", "الذهب"), ("أحمـد", "احمد"), ("שָׁלוֹם", "שלום"), ("Ｃafé", "cafe")])
def test_optional_marks_do_not_matter(a, b):
    assert count_terms(a) == count_terms(b) and len(count_terms(a)) == 1


@pytest.mark.parametrize(
    "where, names",
    [
        ({"year": 2001}, ["zebra"]),
        ({"year": [1987, 2001]}, ["ferry", "zebra"]),
        ({"year": lambda year: year < 2000}, ["ferry"]),
        ({"tags": "sea"}, ["ferry"]),
        ({"tags": "sea", "year": 2001}, []),
    ],
)
def test_a_filter_keeps_the_documents_whose_metadata_match(store, where, names):
    store.add("bare", "boat horse")
    assert sorted(found(store, "boat horse", where=where)) == names
    assert {source.document_id for source in store.ask("boat horse", 4, hits=3, where=where).sources} == set(names)


def test_metadata_outlast_an_edit_and_a_rebuild(store, kv):
    store.add("zebra", "horse")
    assert MemoryStore(store.path, kv, rebuild=True).search("horse")[0].metadata == {"year": 2001}
    with pytest.raises(TypeError, match="JSON"):
        store.add("zebra", "other", metadata={"when": object()})
    assert store.text("zebra") == "horse"


@pytest.mark.parametrize("replace", [False, True])
def test_vectors_and_metadata_are_erased_with_their_text(store, replace):
    traces = [vector("ferry").astype("<f2").tobytes()[at : at + 32] for at in (0, 700)] + [b"Quillon"]
    for name in range(70):
        store.add(str(name), tiny.text(3, name), metadata={"n": name})
    with closing(sqlite3.connect(store.path / "store.sqlite")) as other:  # keeps the log from being deleted
        other.execute("SELECT * FROM settings").fetchall()
        assert all(trace in on_disk(store) for trace in traces)
        store.add("ferry", "harmless", metadata={}) if replace else store.remove("ferry")
        assert not any(trace in on_disk(store) for trace in traces)
    assert found(store, "boat") == [] and found(store, "horse") == ["zebra"]


def test_a_search_sees_what_another_process_did_and_embeds_only_the_question(store, kv, embedded):
    assert found(store, "boat") == ["ferry"]
    other = MemoryStore(store.path, kv)
    other.add("new", "boat")
    other.remove("ferry")
    embedded.clear()
    assert found(store, "ferry") == ["new"] and embedded == ["ferry"]
    MemoryStore(store.path, kv, embedder="multilingual")
    with pytest.raises(ValueError, match="another embedder"):
        store.search("boat")


def test_missing_vectors_are_made_without_waiting_for_a_writer(store, kv):
    MemoryStore(store.path, kv, embedder="none")
    again = MemoryStore(store.path, kv, embedder="english")
    with closing(sqlite3.connect(store.path / "store.sqlite", isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert found(again, "boat") == ["ferry"]


def test_vectors_can_be_left_to_slices_and_words_find_a_document_meanwhile(store, kv, embedded):
    later = MemoryStore(store.path, kv, embed=False)
    for name in ("okapi", "yak"):
        later.add(name, name)
    embedded.clear()
    assert later.search("okapi")[0].score > 0.5 and embedded == ["okapi"] and later.unembedded() == {"okapi", "yak"}
    assert [later.embed_missing(limit=1), later.embed_missing(limit=1)] == [1, 0] and not later.unembedded()


def test_rows_of_numbers_are_embedded_once_and_rows_of_sentences_each(store, embedded):
    embedded.clear()
    store.add("stock.csv", OFFICE["stock.csv"])
    assert len(embedded) <= 3 < len(store.get("stock.csv").spans)
    store.add("help.csv", "topic,help\n" + "".join(f"{n},ask at the desk by the door\n" for n in range(9)))
    assert sum("door" in text for text in embedded) > 3


def test_a_slide_has_its_number_and_no_earlier_slides_title(kv):
    (store := MemoryStore(None, kv)).add("a.pptx", Document("# Cats\n\nA puma.\n\nA pug.", pages=[0, 17], unit="slide"))
    places = [(source.slide, source.page, source.heading) for word in ("puma", "pug") for source in store.search(word)]
    assert places == [(1, None, "Cats"), (2, None, None)] and store.ask("pug", 1).quote.slide == 2


def test_a_file_that_is_found_by_its_meaning_is_read_again_too(store, tmp_path):
    (file := tmp_path / "horse.txt").write_text("horse")
    sync(store, [file])
    assert str(file) in found(store, "zebra")
    file.write_text("mill")
    assert [source.text for source in store.search("zebra")] == ["zebra", "mill"]


def test_format_1_gains_vectors_and_keeps_its_memories(tmp_path, embedded):
    model, folder = tiny.make_model(tiny.STORED_BASE), shutil.copytree(tiny.FORMAT_1 / "store", tmp_path / "copy")
    query = "SELECT text, start, end, data FROM texts JOIN segments USING (document) JOIN memories ON segment = id"
    with closing(sqlite3.connect(folder / "store.sqlite")) as file:
        before = file.execute(query).fetchall()
        store = MemoryStore(folder, model)
        assert found(store, "cafes") == ["café"] and store.text("river") in embedded and store.cache is None
        assert file.execute(query).fetchall() == before != [] and file.execute("PRAGMA user_version").fetchone() == (3,)
    embedded.clear()
    MemoryStore(folder, model).add("new", "ferry", metadata={"a": 1})
    assert found(store, "boat", where={"a": 1}) == ["new"] and embedded == ["ferry", "boat"]


def test_a_users_retriever_takes_the_place_of_the_search(kv, embedded):
    class Mine:
        def search(self, question, limit):
            return [Hit("gone", 1.0), Hit("a", 0.9), Hit("b", 0.8, start=len(long) - 2), Hit("c", 0.1)][:limit]

    store, long = MemoryStore(None, kv, retriever=Mine(), min_confidence=0), tiny.text(99)
    for name, text in {"a": "mill", "b": long, "c": "river"}.items():
        store.add(name, text, metadata={"name": name})
    assert store.ask("what?", 4, hits=1).sources[0].document_id == "a" and embedded == []
    assert [(source.end, source.score) for source in store.search("what?", 1, {"name": "b"})] == [(len(long), 0.8)]
    assert store.ask("what?", 1, where={"name": "c"}).sources == []


def test_sources_give_the_heading_and_the_page(kv, tmp_path):
    (tmp_path / "a.md").write_text(f"# Zoo\n\n## Cats\n\n```\n# lion\n```\n{tiny.text(60)} puma\n\n## Dogs\n\nA pug.")
    (tmp_path / "b.py").write_text("# a comment\nokapi = 1")
    (tmp_path / "c.pdf").write_bytes(documents.pdf([[(9, 700, "A yak.")], [], [(9, 700, "# A gnu.")]]))
    sync(store := MemoryStore(None, kv), [tmp_path])
    places = {word: (s.heading, s.page) for word in ("puma", "pug", "okapi", "yak", "gnu") for s in store.search(word)}
    assert list(places.values()) == [("Cats", None), ("Dogs", None), (None, None), (None, 1), (None, 3)]
    name = str(tmp_path / "a.md")
    store.add(name, store.text(name).replace("Cats", "Felines"))
    assert store.search("puma")[0].heading == "Felines" and not store.search("cats")


def test_a_file_is_found_by_its_name(kv):
    (store := MemoryStore(None, kv)).add("parental_leave.txt", "Twelve weeks.")
    assert found(store, "parental leave") == ["parental_leave.txt"]


def test_sections_cover_the_text_and_none_is_blank():
    text = "\n# A\n## B\none\n# C\n\ntwo\n\n"
    assert [text[a:b] for a, b in Outline("a", Document(text, pages=[0, len(text) - 1])).sections(0, len(text))] == [
        "\n# A\n## B\none\n",
        "# C\n\ntwo\n\n",
    ]


@pytest.mark.parametrize(
    "name, head, row",
    [
        ("a.csv", "item,price\n", "{},{}\n"),
        ("a.CSV", "sep=;\nStock list\n\nitem;price\n", '"{}";{}\n'),
        ("a.tsv", "item\tprice\r\n", "{}\t{}\r\n"),
        ("a.md", "Our stock:\n\n| item | price |\n| --- | --- |\n", "| {} | {} |\n"),
    ],
)
def test_a_row_is_read_with_its_header(base, name, head, row):
    store = MemoryStore(None, tiny.make_model(base, segment_size=96))
    store.add(name, head + "".join(row.format(item, 7 + len(item)) for item in [*["bolt"] * 50, "hinge", "nut"]))
    context, (source,) = store.retrieve("What is the price of a hinge?")
    assert context == ["item: hinge\nprice: 12"] and "price" not in source.text
    assert "price" in store.retrieve("hinge", "text")[0][0] and len(store.retrieve("hinge", "memory")[0]) == 1


def test_what_lies_between_two_hits_or_past_an_edge_is_read(kv):
    store = MemoryStore(None, kv)
    store._cut = lambda text: [(at, at + 12, 2) for at in range(0, len(text), 12)]
    store.add("receipt", "a zebra. a\n\n" + "total 41.20\n" + "a zebra. a\n\n" + "the river.\n\n")
    store.add("edge", "mill. okapi " + "is 42. mill." + "north mill. ")
    assert store.retrieve("zebra", "text")[0] == ["a zebra. a", "total 41.20", "a zebra. a"]
    assert store.retrieve("okapi", "text")[0] == ["mill. okapi", "is 42. mill."]
    assert len(store.retrieve("okapi", hits=1)[1]) == len(store.retrieve("river")[1]) == 1


def test_by_default_memories_are_a_cache_beside_a_small_index(kv, tmp_path, embedded, monkeypatch):
    monkeypatch.setattr(memory_store, "CACHE_BYTES", 20_000)
    store = MemoryStore(tmp_path, kv)
    store.add("a", text := tiny.text(3000))
    bare, missing = store.nbytes, store.missing_bytes()
    assert bare < 50 * len(text) and len(store.get("a")) > 1
    assert 0 < missing - store.missing_bytes() <= 20_000 < missing


@pytest.fixture
def office(shipped, meanings):
    store = MemoryStore(None, shipped)
    for name, text in OFFICE.items():
        store.add(name, text)
    return store


def test_the_real_models_find_meanings_and_decline(office):
    assert found(office, "When does the overnight boat get to Norway?")[0] == "ferry"
    assert office.ask("What is the price of a hinge?").text == "4.80"
    assert office.ask("What is our parental leave policy?").sources == []


def test_a_chat_names_sources_keeps_its_subject_and_declines(office):
    chat = Chat(office.model, document=office)
    for first, name, year in [("Where is the mill?", "mill", "1874"), ("Where does the ferry go?", "ferry", "1987")]:
        chat.send(first)
        assert year in chat.send("When was it built?") and [s.document_id for s in chat.sources] == [name]
    assert "".join(chat.stream("What is our parental leave policy?")) == NO_MATCH and not chat.sources


def test_the_tokenizers_give_every_window_of_a_long_text():
    """tokenizers 0.23.1 and 0.23.2 drop the windows after the first."""
    tokenizer = tiny.make_tokenizer()
    text = tiny.text(200)
    windows = tokenizer([text], truncation=True, max_length=32, return_overflowing_tokens=True)["input_ids"]
    assert [token for window in windows for token in window] == tokenizer(text)["input_ids"]


def test_the_encoders_read_past_their_window(shipped):
    filler, cpu = "The committee met again. " * 130, shipped.device
    vectors = encoders.load_embedder("english", cpu)([filler + "Zebras graze in Kenya. " * 40, filler, "zebras"])
    assert vectors[0] @ vectors[2] > vectors[1] @ vectors[2] + 0.1
    logits = encoders.load_ranker(cpu)("Where do zebras graze?", [filler + "Zebras graze in Kenya.", filler])
    assert logits[0] > logits[1] + 3
