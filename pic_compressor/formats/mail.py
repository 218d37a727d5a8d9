"""Reads mail: who wrote what to whom and when, the message, and any message that it forwards."""

import email
import email.policy
import io
import re
from collections.abc import Iterator
from email.headerregistry import HeaderRegistry
from typing import Any

from oxmsg import Message
from w3lib.encoding import resolve_encoding

from _brillm_pic.text import to_text

from . import markup
from .document import OLE, Document, EmptyFile, Refusal, shown
from .pages import page_text

HEADERS = ("From", "To", "Cc", "Date", "Subject")


def read(data: bytes, name: str) -> Document:
    """One message or a mailbox (mbox) of them, a web page saved as MHTML, or Outlook's .msg."""
    attachments: list[str] = []
    if data.startswith(OLE):
        texts = _outlook(data, name, attachments)
    else:
        data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
        letters = re.split(rb"(?m)^(?=From \S+ .*\d\d:\d\d)", data) if data.startswith(b"From ") else [data]
        messages = [email.message_from_bytes(letter, policy=_policy()) for letter in letters if letter]
        texts = [text for message in messages for text in _message(message, name, attachments)]
    listed = ", ".join(map(shown, dict.fromkeys(attachments)))
    text = markup.paragraphs(text.strip() for text in texts).replace("\r\n", "\n").replace("\0", "")
    return Document(text.encode(errors="replace").decode(), [f"attachments were not read: {listed}"] if listed else [])


def _policy() -> Any:
    """Addresses and dates are kept as they were written: the parser of addresses fails on some malformed ones."""
    registry: Any = HeaderRegistry()
    for header in HEADERS:
        registry.map_to_type(header, registry.default_class)
    return email.policy.default.clone(header_factory=registry)


def _message(message: Any, name: str, attachments: list[str]) -> Iterator[str]:
    yield "\n".join(f"{header}: {message[header]}" for header in HEADERS if message[header])
    yield from _part(message, name, attachments)


def _part(part: Any, name: str, attachments: list[str]) -> Iterator[str]:
    kind = part.get_content_type()
    if part.is_multipart():
        children = part.get_payload()
        if kind == "multipart/alternative":
            # The same message in several forms. The last is the richest, and a plain one may only point to it.
            forms = (markup.paragraphs(_part(child, name, attachments)) for child in reversed(children))
            yield next(filter(None, forms), "")
            return
        for child in children:
            yield from (_message if kind.startswith("message/") else _part)(child, name, attachments)
    elif kind.startswith(("text/plain", "text/html", "multipart/")) and not part.is_attachment():
        if transfer := part["Content-Transfer-Encoding"]:  # with a space or comment after it, it would be ignored
            part.replace_header("Content-Transfer-Encoding", transfer.cte)
        try:
            text = to_text(part.get_payload(decode=True), name, resolve_encoding(part.get_content_charset("")))
        except EmptyFile:
            return
        yield page_text(text, name) if kind == "text/html" else text
    elif part.get_filename() or part.is_attachment() or kind.startswith("application/"):
        attachments.append(part.get_filename() or kind)


def _outlook(data: bytes, name: str, attachments: list[str]) -> list[str]:
    try:
        message = Message.load(io.BytesIO(data))
        recipients = ", ".join(f"{person.name} <{person.email_address}>" for person in message.recipients)
        headers = {"From": message.sender, "To": recipients, "Date": message.sent_date, "Subject": message.subject}
        attachments += [attachment.file_name or "a message" for attachment in message.attachments]
        body = message.body
        page = None if body else message.html_body
    except Exception as error:  # the library has no error class of its own
        raise Refusal(
            f"{name} could not be read as an Outlook message. Save it as .eml. The fault: {shown(error)}"
        ) from error
    lines = "\n".join(f"{header}: {value}" for header, value in headers.items() if value)
    return [lines, body or page_text(page or "", name)]
