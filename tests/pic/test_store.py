import math
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from transformers import AutoModel

from pic_compressor import Memory, MemoryStore
from pic_compressor.store import codec, database
from pic_compressor.store.terms import count_terms

from . import tiny
from .test_processes import free_port

BOOK = "\n\n".join(tiny.text(8, seed) for seed in range(30))
DOCUMENTS = {
    "book": BOOK + "\n\nThe zebras were striped.\n\n" + tiny.text(30),
    "rivers": "黄河流经九个省份。\n\n" * 3 + "长江是中国最长的河流。",
    "café": "Zoë opened the Café Müller.",
}
OPEN = "import sys, pic_compressor as pic\nmodel = pic.PicCompressorModel.from_pretrained(sys.argv[1])\n"
OPEN += "store = pic.MemoryStore(sys.argv[2], model)\n"


@pytest.fixture(scope="module")
def kv(checkpoint):
    return AutoModel.from_pretrained(checkpoint)


@pytest.fixture
def store(kv, tmp_path):
    store = MemoryStore(tmp_path / "store", kv, budget=math.inf, min_confidence=0)
    for name, text in DOCUMENTS.items():
        store.add(name, text)
    return store


@pytest.fixture
def compressed(kv, monkeypatch):
    """The texts that have been compressed."""
    texts, write = [], kv.compressor.write
    monkeypatch.setattr(
        kv.compressor,
        "write",
        lambda tokens, *rest, **options: texts.extend(t.text for t in tokens) or write(tokens, *rest, **options),
    )
    return texts


def on_disk(store):
    return b"".join(file.read_bytes() for file in store.path.iterdir())


@pytest.mark.parametrize("bits, error", [(8, 0.01), (16, 0.001)])
def test_get_returns_the_documents_memory(model, tmp_path, bits, error):
    MemoryStore(tmp_path, model, bits=bits).add("a", text := BOOK.replace("\n\n", ". "))
    stored, direct = MemoryStore(tmp_path, model).get("a"), model.compress(text)
    assert (stored.spans, stored.num_tokens) == (direct.spans, direct.num_tokens)
    assert 0 < (stored.slots - direct.slots).norm() < error * direct.slots.norm()
    assert not direct.routes or torch.allclose(stored.routes.places, direct.routes.places, atol=1e-4)


def test_eight_bits_keep_what_large_key_biases_would_drown(kv):
    memory = kv.compress(BOOK)
    memory.keys.add_(100 * torch.randn(6, 8)[memory.routes.owners.long()])
    assert (codec.decode(codec.encode(memory, 8), "", "").keys - memory.keys).abs().max() < 0.2


@pytest.mark.parametrize(
    "question, name, word",
    [
        ("Was a zebra's stripe seen?", "book", "zebras"),
        ("中国最长的河是什么？", "rivers", "长江"),
        ("CAFE muller", "café", "Zoë"),
    ],
)
def test_sources_point_into_the_right_document(store, question, name, word):
    best = store.ask(question, 6, "memory").sources[0]
    assert best.document_id == name and word in best.text == DOCUMENTS[name][best.start : best.end]


def test_the_hits_are_read_as_the_caller_says(store, kv):
    first, second = store.search("zebra Zoë")
    assert store.retrieve("zebra Zoë", "text", hits=2)[0] == [second.text.strip(), first.text.strip()]
    assert [type(part).__name__ for part in store.retrieve("zebra Zoë", "mixed", hits=2)[0]] == ["Memory", "str"]
    for read, context in {None: store.get("café"), "text": DOCUMENTS["café"]}.items():
        answer = store.ask("Zoë?", 6, read, instruction="Say.")
        assert (answer.text, answer.confidence) == (kv.ask("Zoë?", context, 6, "Say."), None)


@pytest.mark.parametrize("question", ["What is a quasar?", "Who was it?", "'; DROP TABLE texts; --", "猫是什么？"])
def test_nothing_matches(store, question):
    answer = store.ask(question)
    assert answer.declined and answer.sources == [] and answer.text.startswith("Nothing") and len(store) == 3


def test_another_language_than_english_is_read_as_text(store):
    assert {type(part) for part in store.retrieve("中国最长的河是什么？")[0]} == {str}
    assert {type(part) for part in store.retrieve("中国最长的河是什么？", "memory")[0]} == {Memory}


def test_a_weaker_form_reads_its_best_hit_as_text(base, tmp_path):
    store = MemoryStore(tmp_path, tiny.make_model(base, carrier="embeddings"))
    store.add("a", "The zebra.")
    assert store.retrieve("zebra")[0] == ["The zebra."]


def test_scores_of_words_alone_follow_bm25(kv, tmp_path):
    store, texts = MemoryStore(tmp_path, kv, compress=False), [tiny.text(1 + i % 5, i) for i in range(25)]
    for name, text in enumerate(texts):
        store.add(str(name), text)
    counts, expected = list(map(count_terms, texts)), Counter()
    whole = 0
    mean = sum(own.total() for own in counts) / len(counts)
    for term in count_terms("copper mill 42"):
        having = {str(name): own for name, own in enumerate(counts) if term in own}
        for name, own in having.items():
            rarity = math.log(1 + (100 - len(having) + 0.5) / (len(having) + 0.5))
            expected[name] += rarity * own[term] * 2.2 / (own[term] + 1.2 * (0.25 + 0.75 * own.total() / mean))
        whole += rarity
    scores = {name: 1 / (1 + math.exp(4.7 - 10 * score / whole)) for name, score in expected.items()}
    assert {hit.document_id: hit.score for hit in store.search("copper mill 42", 99)} == pytest.approx(scores)


def test_an_edit_compresses_only_its_own_segment(store, compressed):
    store.add("book", DOCUMENTS["book"])
    assert compressed == []
    store.add("book", DOCUMENTS["book"].replace("zebras", "okapis"))
    assert 1 <= len(compressed) <= 2 and "okapis" in "".join(compressed)
    assert not store.search("zebra") and store.search("okapi")


@pytest.mark.parametrize("seed", range(6))
def test_after_any_edits_the_memory_spans_the_text(kv, tmp_path, seed):
    store, rng, text = MemoryStore(tmp_path, kv), random.Random(seed), BOOK[:400]
    for _ in range(8):
        start = rng.choice([0, len(text), rng.randrange(len(text))])
        new = rng.choice(["", "\n\n", " " * 90, "河🙂", tiny.text(20, seed), text[:60]])
        text = text[:start] + new + text[start + rng.choice([0, 1, 40]) :]
        store.add("a", text)
        assert "".join(text[a:b] for a, b in store.get("a").spans) == text == store.text("a")


def test_removing_or_replacing_leaves_no_text_on_disk(kv, tmp_path):
    store, rng = MemoryStore(tmp_path, kv, compress=False), random.Random(0)
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as other:  # keeps the log from being deleted
        other.execute("SELECT * FROM settings").fetchall()
        for i in range(60):
            store.add(str(i), f"secret{i}x " * rng.choice([1, 30, 150]))
        assert b"secret7x" in on_disk(store)
        gone = rng.sample(range(60), 40)
        for i in gone:
            store.remove(str(i)) if i % 2 else store.add(str(i), "harmless")
        data = on_disk(store)
    assert [i for i in range(60) if f"secret{i}x".encode() not in data] == sorted(gone)
    with pytest.raises(KeyError, match="no document nothing"):
        store.remove("nothing")


@pytest.mark.parametrize("replace", [False, True])
def test_a_reader_that_keeps_old_text_on_disk_is_reported(store, monkeypatch, replace):
    monkeypatch.setattr(database, "ERASE_SECONDS", 0.2)
    with closing(sqlite3.connect(store.path / "store.sqlite", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM texts").fetchall()
        with pytest.raises(OSError, match="still on disk"):
            store.add("book", "harmless") if replace else store.remove("book")
        assert b"zebras" in on_disk(store) and not store.search("zebra")
        reader.commit()
        with pytest.raises(KeyError):
            store.remove("café", "nothing")
        assert b"zebras" not in on_disk(store) and "café" in store


def test_a_store_is_its_owners_alone(store):
    with closing(sqlite3.connect(store.path / "store.sqlite")) as other:  # keeps the log
        other.execute("SELECT * FROM settings").fetchall()
        assert [path.stat().st_mode & 0o777 for path in (store.path, *store.path.iterdir())] == [0o700] + [0o600] * 3


def test_a_temporary_store_answers_as_a_lasting_one(store, kv):
    temporary = MemoryStore(None, kv, min_confidence=0)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(temporary.add, DOCUMENTS, DOCUMENTS.values()))
    with pytest.raises(KeyError):
        temporary.remove("book", "nothing")
    assert temporary.ask("zebra", 4) == store.ask("zebra", 4) and temporary.nbytes > len(BOOK)


def test_the_stated_disk_is_what_is_taken(kv, tmp_path):
    store = MemoryStore(tmp_path, kv, compress=False)
    store.add("a", tiny.text(3000))
    before, stated = store.nbytes, store.missing_bytes()
    store.compress_missing()
    assert stated <= store.nbytes - before <= 1.7 * stated and store.missing_bytes() == 0


def test_a_budget_compresses_on_first_use_and_evicts_the_oldest(kv, tmp_path, compressed):
    store = MemoryStore(tmp_path, kv, ratio=1, budget=0)
    for name in range(12):
        store.add(str(name), f"{name} " + tiny.text(6, name))
    assert compressed == []
    store = MemoryStore(tmp_path, kv, budget=(budget := store.nbytes + 30_000))
    for name in range(12):
        store.get("0"), store.get(str(name))
        assert store.nbytes <= budget
    assert len(compressed) == 12
    store = MemoryStore(tmp_path, kv)
    assert torch.equal(store.get("1").slots, store.get("1").slots) and len(compressed) == 13
    assert MemoryStore(tmp_path, kv, budget=math.inf).budget is None


def test_another_decoder_or_setting_is_refused_until_the_store_is_rebuilt(store, kv, bases):
    other = tiny.make_model(bases["llama"])
    with pytest.raises(ValueError, match=f"{kv.decoder_name}.*{other.decoder_name}.*rebuild"):
        MemoryStore(store.path, other)
    with pytest.raises(ValueError, match="has ratio 4, not 8"):
        MemoryStore(store.path, kv, ratio=8)
    rebuilt = MemoryStore(store.path, other, ratio=8, rebuild=True)
    assert {name: rebuilt.text(name) for name in rebuilt} == DOCUMENTS and rebuilt.missing_bytes() == 0
    assert rebuilt.get("café").spans == other.compress(DOCUMENTS["café"], ratio=8).spans
    with pytest.raises(ValueError, match="Open it again"):
        store.get("café")


def test_readers_work_during_a_write_and_see_none_of_it(store, kv):
    lazy = MemoryStore(store.path, kv, compress=False)
    lazy.add("new", "An okapi.")
    expected = store.ask("zebra", 4)
    with closing(sqlite3.connect(store.path / "store.sqlite", isolation_level=None)) as writer:
        writer.executescript("BEGIN IMMEDIATE; DELETE FROM texts; DELETE FROM postings")
        assert MemoryStore(store.path, kv, min_confidence=0).ask("zebra", 4) == expected
        assert store.ask("okapi", 4, read="memory").sources


def test_threads_share_a_store(store):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: (store.add(str(i % 6), tiny.text(40, i % 6)), store.ask("mill", 2)), range(12)))
    assert len(store) == 9 and store.missing_bytes() == 0


def test_a_kill_or_a_full_disk_in_a_write_loses_nothing(store, checkpoint):
    script = """
import os, resource, signal
from pic_compressor.store import documents
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
try:
    store.add("book", "A very long text. " * 9000)
except OSError as error:
    print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
documents.count_terms = lambda text: os.kill(os.getpid(), signal.SIGKILL)
store.add("book", "A short text. " * 50)
"""
    before = store.get("book").slots
    done = subprocess.run([sys.executable, "-c", OPEN + script, checkpoint, store.path], capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL and "stored before is unharmed" in done.stdout, done.stderr
    assert {name: store.text(name) for name in store} == DOCUMENTS and torch.equal(store.get("book").slots, before)


def test_a_damaged_memory_is_made_again_and_other_damage_is_named(store, kv):
    before, file = store.get("café").slots, store.path / "store.sqlite"
    with closing(sqlite3.connect(file)) as other, other:
        other.execute("UPDATE memories SET data = zeroblob(99)")
    assert torch.equal(store.get("café").slots, before)
    with closing(sqlite3.connect(file)) as other:
        other.execute("PRAGMA user_version = 4")
    with pytest.raises(ValueError, match="format 4.*Upgrade"):
        MemoryStore(store.path, kv)
    file.write_bytes(b"not a database" * 99)
    with pytest.raises(ValueError, match="damaged"):
        MemoryStore(store.path, kv)


def test_a_store_of_format_1_opens(tmp_path):
    model = tiny.make_model(tiny.STORED_BASE)
    model.compressor.write = lambda tokens, *_, **__: (
        pytest.fail("its memories should be read, not made") if tokens else []
    )
    store = MemoryStore(shutil.copytree(tiny.FORMAT_1 / "store", tmp_path / "copy"), model)
    assert [store.search(word)[0].document_id for word in ("cafes", "长江")] == ["café", "river"]
    assert store.text("river") == "长江。" and store.get("river").num_tokens == 9


def test_a_store_of_format_2_opens_with_its_pages_metadata_and_memories(tmp_path):
    model = tiny.make_model(tiny.STORED_BASE)
    model.compressor.write = lambda tokens, *_, **__: pytest.fail("its memories should be read") if tokens else []
    store = MemoryStore(shutil.copytree(tiny.FORMAT_1.with_name("store-format-2"), tmp_path / "copy"), model)
    (guide,), (scan,) = store.search("22.04", 1), store.search("gnu")
    assert (guide.heading, guide.metadata, scan.page) == ("Mills", {"town": "Tessel"}, 2)
    assert (
        "".join(store.text("scan.pdf")[start:end] for start, end in store.get("scan.pdf").spans) == "A yak.\n\nA gnu."
    )
    assert store.ask("gnu", 1, "text").quote.page == 2 and store.ask("mills", 1, "text").quote.line is None


@pytest.mark.parametrize(
    "name, text, is_kept",
    [
        ("/gone/id_rsa", "hunter2", False),
        ("/gone/notes.txt", "hunter2 AGE-SECRET-KEY-1" + "A" * 58, False),
        ("/gone/notes.txt", "hunter2", True),
        ("/gone/.env", "hunter2", True),  # hidden, so it was named outright
    ],
)
def test_the_secrets_of_a_0_4_store_are_erased_when_it_is_opened(tmp_path, caplog, name, text, is_kept):
    folder = shutil.copytree(tiny.FORMAT_1 / "store", tmp_path / "copy")
    with closing(sqlite3.connect(folder / "store.sqlite")) as file, file:
        file.execute("UPDATE texts SET text = ? WHERE text = '长江。'", [text])
        file.execute("UPDATE documents SET name = ?, stamp = ? WHERE name = 'river'", [name, "0" * 64])
    store = MemoryStore(folder, tiny.make_model(tiny.STORED_BASE))
    assert (name in store) == (b"hunter2" in on_disk(store)) == (name not in caplog.text) == is_kept
    assert "café" in store


def test_several_processes_share_the_indexing(checkpoint, kv, tmp_path):
    for i in range(5):
        (tmp_path / f"{i}.txt").write_text(tiny.text(60, i))
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port()), "-m", "pic_compressor_cli"]
    command = [*launch, "index", ".", "--budget", "none", "--model", checkpoint]
    done = subprocess.run(command, cwd=tmp_path, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True)
    assert done.returncode == 0 and done.stderr.count(b"5 added") == 1, done.stderr
    store = MemoryStore(tmp_path / "pic-store", kv)
    assert len(store) == 5 and store.missing_bytes() == 0 and store.embedder == "english"
    with closing(sqlite3.connect(store.path / "store.sqlite")) as file:
        assert file.execute("SELECT min(embedded) FROM segments").fetchone() == (1,)


def test_bad_calls_are_named(store, kv):
    for call, message in [
        (lambda: store.add("book", " \n"), "book is empty"),
        (lambda: store.add("book", "a" * 5_000_001), "limit is 5,000,000"),
        (lambda: store.ask(" "), "question is empty"),
        (lambda: store.ask("mill", read="aloud"), "memory, mixed, text"),
        (lambda: MemoryStore(store.path, kv, bits=4), "8 or 16"),
        (lambda: MemoryStore(store.path, kv, budget=-1), "number of bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert store.text("book") == DOCUMENTS["book"]
