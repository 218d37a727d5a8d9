"""Lists the files of a folder that its owner would want read: no secrets, no dependencies, and nothing outside it."""

import os
import re
from dataclasses import dataclass, field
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


@dataclass
class Listing:
    """The files to read, what was left out on purpose with the reason, and the folders that could not be read."""

    files: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def walk(folder: Path) -> Listing:
    """The files in `folder` at any depth, sorted. Every path starts with `folder` as it was given.

    A skipped folder is listed once, without its contents. If `folder` is a file, it is taken whatever it is.

    Example:
        >>> listing = walk(Path("notes"))
        >>> listing.skipped
        {PosixPath('notes/id_rsa'): 'a key or credentials'}
    """
    if folder.exists() and not folder.is_dir():
        return Listing([folder])
    root, listing, links = folder.resolve(), Listing(), []
    pending = [(folder, _rules_above(root))]
    while pending:
        current, rules = pending.pop()
        real = root / current.relative_to(folder)
        try:
            rules = rules + _rules(real)
            entries = [(Path(entry), os.path.isdir(entry), entry.is_symlink()) for entry in os.scandir(current)]
        except OSError as error:
            listing.problems.append(f"{current} could not be read: {error.strerror}.")
            continue
        for path, is_folder, is_link in entries:
            if reason := _reason_to_skip(real / path.name, is_folder, is_link, rules):
                listing.skipped[path] = reason
            elif is_link:
                links.append(path)
            elif is_folder:
                pending.append((path, rules))
            else:
                listing.files.append(path)

    taken = {root / file.relative_to(folder) for file in listing.files}
    for link in links:
        if (target := Path(os.path.realpath(link))) in taken:
            listing.files.append(link)
        else:
            listing.skipped[link] = _reason_to_skip_link(target, root)
    return Listing(sorted(listing.files), dict(sorted(listing.skipped.items())), sorted(listing.problems))


def is_secret(name: str, start: bytes) -> bool:
    """Whether a file of that name, which starts with those bytes, holds a key or credentials."""
    searched = start[:SEARCHED_BYTES].replace(b"\0", b"")  # so that UTF-16 is searched too
    return bool(SECRET_NAME.fullmatch(name)) or any(pattern.search(searched) for pattern in SECRET_CONTENTS)


def _reason_to_skip(path: Path, is_folder: bool, is_link: bool, rules: Rules) -> str | None:
    if HIDDEN_NAME.fullmatch(path.name):
        return "hidden"
    if _is_ignored(path, is_folder, rules):
        return "ignored by .gitignore"
    if is_folder:
        return "a dependency folder" if _holds_dependencies(path) else None
    if path.name.startswith("store.sqlite"):
        return "a store's own file"
    if SECRET_NAME.fullmatch(path.name):
        return "a key or credentials"
    if is_link:
        return None
    if os.path.exists(path) and not os.path.isfile(path):
        return "not a regular file"
    return "a key or credentials" if _holds_secret(path) else None


def _reason_to_skip_link(target: Path, root: Path) -> str:
    if not target.is_relative_to(root):
        return "a link that leads outside the folder"
    if not os.path.exists(target):
        return "a broken link"
    return "a link to a folder" if os.path.isdir(target) else "a link to a skipped file"


def _holds_dependencies(folder: Path) -> bool:
    marks = DEPENDENCY_MARKS + (VENDOR_MARKS if folder.name in ("vendor", "Pods") else ())
    return bool(DEPENDENCY_NAME.fullmatch(folder.name)) or any(os.path.exists(folder / mark) for mark in marks)


def _holds_secret(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return is_secret(file.name, stream.read(SEARCHED_BYTES))
    except OSError:
        return False  # whoever reads the file reports it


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
