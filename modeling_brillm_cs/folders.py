"""Lists the files of a folder that may be trained on: no secrets, no dependencies, and nothing outside it."""

import os
import re
from pathlib import Path

from pathspec import GitIgnoreSpec

SECRET_NAME = re.compile(
    r"""
    id_(rsa|dsa|ecdsa|ed25519)([-_][^.]*)?(\.(pub|bak|old|txt))?
    | .*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|keytab|ovpn|tfvars|secrets?|credentials|htpasswd|netrc|pgpass)
    | .*\.(env|tfstate)(\.(?!md$|rst$|html$|pdf$|docx$)\w+)? | env\.(local|dev|prod|production|staging)
    | (.*[-_. ])?(credentials?|creds|secrets?|passwords?|(api|access)[-_ ]?(keys?|tokens?)|service[-_]?account)
      ([-_.][^.]*)?\.(json|ya?ml|toml|ini|cfg|conf|xml|properties)
    | (.*[-_. ])?(credentials|creds|passwords|(api|access)[-_ ]?(keys?|tokens?))(\.(txt|csv|xlsx?))?
    | (secrets?|password|token)(\.txt)? | (token|auth)\.json | client_secret.*\.json
    | [_]?netrc | htpasswd | kubeconfig(\.ya?ml)? | wp-config\.php
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Each asks for the secret itself, so that a page which only describes one is still read.
SECRET_CONTENTS = [
    re.compile(pattern)
    for pattern in (
        rb"PRIVATE KEY(?: BLOCK)?-----(?s:.{0,200}?)[A-Za-z0-9+/]{40}",
        rb"PuTTY-User-Key-File-\d: ",
        rb"AGE-SECRET-KEY-1[A-Z0-9]{58}",
        rb"client-key-data: *[A-Za-z0-9+/]{40}",
        rb"aws_secret_access_key *= *(?!\S*EXAMPLE)[A-Za-z0-9+/]{40}",
    )
]
SEARCHED_BYTES = 1_000_000
DEPENDENCY_NAME = re.compile(
    r"node_modules|bower_components|jspm_packages|venv|(site|dist)-packages|__py(cache|packages)__|.*\.(egg|dist)-info"
)
DEPENDENCY_MARKS = ("pyvenv.cfg", "conda-meta", "bin/activate", "Scripts/activate.bat", "CACHEDIR.TAG")
VENDOR_MARKS = ("modules.txt", "autoload.php", "bundle", "Manifest.lock")  # `vendor` alone may hold contracts
HIDDEN_NAME = re.compile(r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini", re.DOTALL)

Rules = list[tuple[Path, GitIgnoreSpec]]  # each .gitignore with its folder, outermost first


def walk(folder: Path) -> tuple[list[Path], dict[Path, str]]:
    """The files at any depth, sorted, and the reason for each file or folder that is left out."""
    root = folder.resolve()
    files, skipped, pending = [], {}, [(root, _rules_above(root))]
    while pending:
        current, rules = pending.pop()
        rules = rules + _rules(current)
        for path in current.iterdir():
            if reason := _reason_to_skip(path, rules):
                skipped[path] = reason
            elif path.is_symlink() or path.is_file():
                files.append(path)
            else:
                pending.append((path, rules))
    taken = {file for file in files if not file.is_symlink()}
    skipped |= {f: "a link to no file that is read" for f in files if Path(os.path.realpath(f)) not in taken}
    files = [folder / file.relative_to(root) for file in sorted(files) if file not in skipped]
    return files, {folder / path.relative_to(root): skipped[path] for path in sorted(skipped)}


def _reason_to_skip(path: Path, rules: Rules) -> str | None:
    is_folder = os.path.isdir(path)
    if HIDDEN_NAME.fullmatch(path.name):
        return "hidden"
    if _is_ignored(path, is_folder, rules):
        return "ignored by .gitignore"
    if is_folder:
        return "a dependency folder" if _holds_dependencies(path) else None
    if not os.path.isfile(path):
        return "not a regular file"
    is_secret = SECRET_NAME.fullmatch(path.name) or (not path.is_symlink() and _holds_secret(path))
    return "a key or credentials" if is_secret else None


def _holds_dependencies(folder: Path) -> bool:
    marks = DEPENDENCY_MARKS + (VENDOR_MARKS if folder.name in ("vendor", "Pods") else ())
    return bool(DEPENDENCY_NAME.fullmatch(folder.name)) or any(os.path.exists(folder / mark) for mark in marks)


def _holds_secret(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            start = stream.read(SEARCHED_BYTES).replace(b"\0", b"")  # so that UTF-16 is searched too
    except OSError:
        return False  # whoever reads the file reports it
    return any(pattern.search(start) for pattern in SECRET_CONTENTS)


def _rules(folder: Path) -> Rules:
    files = [file for file in (folder / ".git/info/exclude", folder / ".gitignore") if os.path.isfile(file)]
    lines = [line for file in files for line in file.read_text("utf-8-sig", "surrogateescape").splitlines()]
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))] if lines else []


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _rules_above(root: Path) -> Rules:
    """The rules of the repository that holds `root`, but for those that ignore all of it: it was asked for by name."""
    chain = [root, *root.parents]
    top = next((depth for depth, folder in enumerate(chain) if os.path.exists(folder / ".git")), 0)
    rules = []
    for folder in chain[top:0:-1]:
        any_file = (root / "any").relative_to(folder).as_posix()
        for _, spec in _rules(folder):
            rules.append((folder, GitIgnoreSpec([line for line in spec.patterns if not line.match_file(any_file)])))
    return rules


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False
