"""Turns bytes into text."""

import chardet

KINDS = {"image": "a picture", "audio": "sound", "video": "a video", "font": "a font"}


class Refusal(ValueError):
    """A file is not read, for a cause that the message names."""


class EmptyFile(Refusal):
    """A file that holds no text."""


def check_bytes(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise Refusal(f"{name} is larger than the limit of {limit // 10**6:,} MB.")


def to_text(data: bytes, name: str, declared: str | None = None) -> str:
    """The text, without a byte-order mark, and with `\\n` for every line ending.

    Valid UTF-8 is UTF-8. Other bytes are in the `declared` encoding if they fit it, or else in the one chardet finds.
    """
    is_seven_bit_japanese = b"\x1b$B" in data and data.isascii()
    text = None if is_seven_bit_japanese else _decoded(data, "utf-8")
    if text is None and declared:
        text = _decoded(data, declared)
    if text is None:
        text = _detected(data, name)
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise EmptyFile(f"{name} is empty.")
    return text


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        text = data.decode(encoding)
    except (UnicodeError, LookupError):
        return None
    return None if "\0" in text else text


def _detected(data: bytes, name: str) -> str:
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, encoding_era=era, prefer_superset=True, max_bytes=len(data))
    if found["encoding"] is None:
        kind = found["mime_type"] or "application/octet-stream"
        raise Refusal(f"{name} is not text: it is {KINDS.get(kind.partition('/')[0], 'a binary file')} ({kind}).")
    if b"\0" not in data:
        _check_for_broken_utf8(data, name)
    if (text := _decoded(data, found["encoding"])) is None:
        raise Refusal(f"{name} is not text: it holds NUL bytes, or bytes that fit no encoding.")
    return text


def _check_for_broken_utf8(data: bytes, name: str) -> None:
    """One stray byte in UTF-8 makes chardet choose another encoding, which would garble all the rest."""
    text = data.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    sound = len(text) - len(text.encode("ascii", "ignore")) - broken
    if sound >= 4 * broken > 0:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise Refusal(f"{name} is UTF-8, but line {line:,} holds bytes that are not. Mend that line.")
