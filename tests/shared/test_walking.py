import os
from pathlib import Path

import pytest

from _brillm_pic.walking import is_secret, walk

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "b3Bl" * 17 + "\n-----END OPENSSH PRIVATE KEY-----\n"
SECRETS = [
    "id_rsa", "id_ed25519_work", "server.PEM", "prod.env", "prod.env.bak", "credentials.json", "credentials",
    "gcp-credentials.json", "secrets.yaml", "secrets.prod.yml", "client_secret_12.apps.json", "passwords.txt",
    "Chrome Passwords.csv", "ann_accessKeys.csv", "terraform.tfstate", "token.json", "api_key.txt",
]  # fmt: skip
ORDINARY = [
    "password-policy.md", "secrets-of-the-sea.txt", "the-secret.txt", "keys.md", "tokenizer.json", "environment.yml",
    "credentials-guide.pdf", "process.env.md", "vendor/contract.txt", "env/climate.md", "secret_garden.jsonl",
]  # fmt: skip


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names(paths, folder):
    return [path.relative_to(folder).as_posix() for path in paths]


def test_secrets_are_skipped_and_documents_about_them_are_not(tmp_path):
    described = "A key starts with -----BEGIN RSA PRIVATE KEY-----, so keep such files safe."
    make(tmp_path, dict.fromkeys(SECRETS, "x") | dict.fromkeys(ORDINARY, described))
    make(tmp_path, {"backup.txt": "My key:\n" + KEY, "project-12.json": repr({"private_key": KEY})})
    (tmp_path / "notepad.txt").write_text(KEY, encoding="utf-16")
    listing = walk(tmp_path)
    assert set(names(listing.files, tmp_path)) == set(ORDINARY)
    assert set(names(listing.skipped, tmp_path)) == {*SECRETS, "backup.txt", "project-12.json", "notepad.txt"}
    assert set(listing.skipped.values()) == {"a key or credentials"}
    assert walk(tmp_path / "id_rsa").files == [tmp_path / "id_rsa"]


def test_each_skipped_thing_has_its_reason(tmp_path, monkeypatch):
    files = ["a.txt", ".env", "~$a.docx", "store.sqlite-wal", "node_modules/x/a.md", "py311/pyvenv.cfg", "sub/b.txt"]
    make(tmp_path / "in", dict.fromkeys([*files, "vendor/modules.txt", "../out.txt"], "x"))
    links = {"same": "a.txt", "out": "../out.txt", "up": "..", "env": ".env", "dep": "node_modules/x/a.md"}
    for name, target in (links | {"gone": "nothing", "again": "sub", "loop": "loop"}).items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in" / "pipe")
    monkeypatch.chdir(tmp_path)
    listing = walk(Path("in"))
    assert names(listing.files, "in") == ["a.txt", "same", "sub/b.txt"]
    assert {path.name: reason for path, reason in listing.skipped.items()} == {
        **dict.fromkeys([".env", "~$a.docx"], "hidden"),
        **dict.fromkeys(["node_modules", "py311", "vendor"], "a dependency folder"),
        **dict.fromkeys(["out", "up"], "a link that leads outside the folder"),
        **dict.fromkeys(["env", "dep"], "a link to a skipped file"),
        **dict.fromkeys(["gone", "loop"], "a broken link"),
        "again": "a link to a folder",
        "pipe": "not a regular file",
        "store.sqlite-wal": "a store's own file",
    }


def test_gitignore_files_nest_as_in_git(tmp_path):
    files = ["a.log", "top.txt", "build/a.txt", "sub/top.txt", "sub/keep.log", "sub/b.log", "sub/own.md", "own.md"]
    make(tmp_path, dict.fromkeys(files, "x"))
    make(
        tmp_path,
        {".gitignore": "\ufeff*.log\r\n!\r\nbad\\\r\n/top.txt\r\nbuild/\r\n", "sub/.gitignore": "!keep.log\nown.md"},
    )
    assert names(walk(tmp_path).files, tmp_path) == ["own.md", "sub/keep.log", "sub/top.txt"]


@pytest.mark.parametrize("rule", ["", "data/", "data/*", "/data", "data/**"])
def test_a_named_folder_is_read_under_the_other_rules_of_its_repository(tmp_path, rule):
    make(tmp_path, {".git/info/exclude": "mine.md", ".gitignore": f"# ours\nlive.yaml\n{rule}"})
    make(tmp_path / "data", dict.fromkeys(["live.yaml", "mine.md", "a.txt", "deep/b.txt"], "x"))
    assert names(walk(tmp_path / "data").files, tmp_path) == ["data/a.txt", "data/deep/b.txt"]


def test_a_secret_is_known_by_its_name_or_its_bytes():
    assert is_secret("id_rsa", b"") and is_secret("notes.txt", KEY.encode("utf-16"))
    assert not is_secret("notes.txt", b"A key starts with -----BEGIN OPENSSH PRIVATE KEY-----.")


def test_a_folder_that_cannot_be_read_is_a_problem(tmp_path):
    assert walk(tmp_path / "gone").problems == [f"{tmp_path / 'gone'} could not be read: No such file or directory."]
