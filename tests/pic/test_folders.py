"""Keeping a store in step with folders: nothing true is lost, and nothing false or secret lingers."""

import hashlib
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from transformers import AutoModel

from pic_compressor import MemoryStore
from pic_compressor.files import Document
from pic_compressor.store import folders, freshness
from pic_compressor.store.folders import sync

FILES = {"a.txt": "the mill has 4 sails", "b.txt": "the river", "deep/c.md": "a bridge", "deep/d.md": "north gate"}


@pytest.fixture
def store(checkpoint, tmp_path):
    return MemoryStore(tmp_path / "store", AutoModel.from_pretrained(checkpoint), compress=False)


@pytest.fixture
def notes(store, tmp_path):
    sync(store, [write(tmp_path / "notes", FILES)])
    return tmp_path / "notes"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def held(store):
    return {os.path.relpath(name, store.path.parent): store.text(name) for name in store}


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


def add_as_0_4(store, file, text=None):
    store.add(str(file), text or file.read_text(), hashlib.sha256(file.read_bytes()).hexdigest())


def test_a_folder_is_kept_in_step(store, notes, monkeypatch):
    store.add("mine", "not a file")
    write(notes, {"a.txt": "the hill", "e.txt": "copper"})
    (notes / "deep/c.md").unlink()
    read, load = [], folders.load_document
    monkeypatch.setattr(folders, "load_document", lambda file: read.append(file.name) or load(file))
    changes = sync(store, [notes])
    names = [[Path(name).name for name in getattr(changes, kind)] for kind in ("added", "replaced", "removed")]
    assert names == [["e.txt"], ["a.txt"], ["c.md"]] and read == ["a.txt", "e.txt"] and "mine" in store
    assert store.text(str(notes / "a.txt")) == "the hill"


@pytest.mark.parametrize("contents", [b"", b" \n", bytes(range(256))])
@pytest.mark.parametrize("named", [False, True])
def test_a_file_that_lost_its_text_stops_answering(store, notes, contents, named):
    (notes / "a.txt").write_bytes(contents)
    assert store.search("mill") == []
    assert sync(store, [notes / "a.txt" if named else notes]).removed == [str(notes / "a.txt")]
    assert b"sails" not in b"".join(file.read_bytes() for file in store.path.iterdir())


@pytest.mark.parametrize(
    "edit", ["the mill has 40 sails", "No: the mill has 4 sails", "the mill has 4 sails. CANCELLED"]
)
def test_an_edited_file_is_read_again_before_it_is_used(store, notes, edit):
    write(notes, {"a.txt": edit})
    assert store.whole(str(notes / "a.txt")).text == edit
    write(notes, {"a.txt": edit + "!"})
    assert store.ask("mill sails", 1).quote.text == edit + "!"
    assert sync(store, [notes]).replaced == []


@pytest.mark.parametrize("change", ["a secret", "a link", "another folder", "a busy store"])
def test_one_that_may_not_be_read_again_is_left_out_and_named(store, notes, tmp_path, caplog, monkeypatch, change):
    monkeypatch.setattr(freshness, "WAIT_SECONDS", 0)
    file, edit = notes / "a.txt", "the mill has 4 sails " + ("AGE-SECRET-KEY-1" + "A" * 58) * (change == "a secret")
    if change == "a link":
        file.unlink()
        file.symlink_to(tmp_path / "private.txt")
    elif change == "another folder":  # as on the machine of someone to whom the store is sent
        shutil.copytree(notes.rename(tmp_path / "old"), notes)
    file.write_text(edit)
    with closing(sqlite3.connect(store.path / "store.sqlite", isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE" if change == "a busy store" else "BEGIN")
        assert store.search("mill") == [] and store.whole(str(file)) is None
    assert caplog.text.count(str(file)) == 1 and store.text(str(file)) == FILES["a.txt"]


def test_what_an_earlier_reader_garbled_is_read_again_before_it_is_used(store, tmp_path):
    add_as_0_4(store, write(tmp_path, {"a.txt": "rent €500"}) / "a.txt", "rent â‚¬500")
    assert store.search("rent")[0].text == "rent €500"


def test_a_copy_stays_while_its_file_cannot_be_opened(store, notes, monkeypatch):
    def denied(file):
        raise PermissionError(f"{file}: denied")

    monkeypatch.setattr(folders, "hash_file", denied)
    assert len(sync(store, [notes]).refused) == 4 and held(store) == under("notes", FILES)


@pytest.mark.parametrize("left", [{}, {".DS_Store": "x"}])
def test_a_folder_that_is_suddenly_empty_is_refused(store, notes, left):
    shutil.rmtree(notes)
    notes.mkdir()
    with pytest.raises(ValueError, match="is empty now.*--remove"):
        sync(store, [write(notes, left)])
    assert held(store) == under("notes", FILES) and store.search("mill")[0].out_of_reach


def test_an_emptied_inner_folder_keeps_its_copies_and_a_deleted_one_does_not(store, notes):
    for file in (notes / "deep").iterdir():
        file.unlink()
    assert "deep is empty now" in sync(store, [notes]).notes[0] and len(store) == 4
    (notes / "deep").rmdir()
    assert len(sync(store, [notes]).removed) == 2


def test_a_renamed_folder_takes_its_old_texts_along(store, notes, tmp_path):
    new = notes.rename(tmp_path / "new")
    shutil.rmtree(new / "deep")
    sync(store, [write(new, edits := {"a.txt": "wholly other", "b.txt": "words"})])
    assert held(store) == under("new", edits)


@pytest.mark.parametrize("files", [{"a.txt": ""}, {"renamed.txt": "the mill has 6 sails"}])
def test_so_does_one_whose_only_file_was_emptied_or_renamed_too(store, tmp_path, files):
    sync(store, [write(tmp_path / "notes", {"a.txt": FILES["a.txt"]})])
    (new := (tmp_path / "notes").rename(tmp_path / "new")).joinpath("a.txt").unlink()
    assert sync(store, [write(new, files)]).removed == [str(tmp_path / "notes/a.txt")]


@pytest.mark.parametrize("is_old_store", [False, True])
def test_so_does_one_that_moved_to_another_drive(store, notes, tmp_path, is_old_store):
    for name in FILES if is_old_store else ():
        add_as_0_4(store, notes / name)
    new = write(tmp_path / "new", edited := FILES | {"a.txt": "the mill has 6 sails"})
    shutil.rmtree(notes)
    sync(store, [new])
    assert held(store) == under("new", edited)


def test_an_absent_folder_is_not_mistaken_for_a_namesake_or_its_backup(store, notes, tmp_path):
    sync(store, [backup := write(tmp_path / "backup", FILES)])
    other = write(tmp_path / "other", dict.fromkeys(FILES, "unrelated words") | {"b.txt": FILES["b.txt"]})
    notes.rename(tmp_path / "unmounted")
    assert sync(store, [backup, other]).removed == []
    assert [source.out_of_reach for source in store.search("mill")] == [True, False]


def test_secrets_that_0_4_stored_are_removed_and_garbled_files_read_again(store, tmp_path):
    secrets = dict.fromkeys(["id_rsa", "prod.cfg", "node_modules/x/a.md"], "hunter2")
    kept = {"a.txt": "€500", ".named": "on purpose", ".folder/a.txt": "on purpose"}
    notes = write(tmp_path / "notes", secrets | kept | {".gitignore": "prod.cfg"})
    for name in secrets | kept:
        add_as_0_4(store, notes / name, "â‚¬500" if name == "a.txt" else None)
    changes = sync(store, [notes])
    assert held(store) == under("notes", kept) and changes.replaced == [str(notes / "a.txt")]
    assert b"hunter2" not in b"".join(file.read_bytes() for file in store.path.iterdir())


def test_what_was_named_outright_stays_and_is_kept_current(store, tmp_path):
    notes = write(tmp_path / "notes", {"a.txt": "a", "id_rsa": "one", "build/b.txt": "one", ".gitignore": "build"})
    sync(store, [notes / "id_rsa", notes / "build"])
    write(notes, edits := {"id_rsa": "two", "build/b.txt": "two"})
    for _ in range(2):
        sync(store, [notes])
        assert held(store) == under("notes", edits | {"a.txt": "a"})


def test_a_readers_notes_are_passed_on(store, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "load_document", lambda file: Document("text", ["page 2 holds no text"]))
    file = write(tmp_path, {"a.txt": "x"}) / "a.txt"
    assert sync(store, [file]).notes == [f"{file}: page 2 holds no text."]
