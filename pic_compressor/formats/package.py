"""The ZIP package of an Office file or a book, whose parts are mended before anydoc reads them."""

import io
import posixpath
import re
import zipfile
from typing import Any
from urllib.parse import unquote

from lxml import etree

from .document import check_bytes

Element = Any  # lxml's, which has no types

MAX_MARKUP_BYTES = 100_000_000  # unpacked, without the pictures
MEDIA = re.compile(
    r"(^|/)(media|embeddings|fonts)/|\.(jpe?g|png|gif|tiff?|bmp|webp|[ew]mf|[ot]tf|woff2?|mp[34])$", re.I
)
SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONS = f"{SCHEMAS}/officeDocument/2006/relationships"


class Package(dict[str, bytes]):
    """Each part's bytes, by its name."""

    @classmethod
    def unpack(cls, data: bytes, name: str) -> "Package":
        """Pictures are left empty, so that only text counts towards any limit."""
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            sizes = {part.filename: part.file_size for part in archive.infolist() if not MEDIA.search(part.filename)}
            check_bytes(sum(sizes.values()), MAX_MARKUP_BYTES, f"{name}, unpacked and without its pictures,")
            return cls({part: archive.read(part) if part in sizes else b"" for part in archive.namelist()})

    def pack(self) -> bytes:
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for part, content in self.items():
                archive.writestr(part, content)
        return data.getvalue()

    def root(self, part: str) -> Element:
        return etree.fromstring(self[part], etree.XMLParser(resolve_entities=False, huge_tree=True))

    def replace(self, part: str, root: Element) -> None:
        self[part] = etree.tostring(root, encoding="utf-8")

    def links(self, part: str, kind: str) -> dict[str, str]:
        """The parts of one kind, such as "slide", that `part` refers to, by their ids. The package itself is ""."""
        folder, file = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{file}.rels")
        links = [link for link in self.root(listing).iter("{*}Relationship")] if listing in self else []
        targets = {
            link.get("Id"): posixpath.normpath(posixpath.join(folder, unquote(link.get("Target", "")))).lstrip("/")
            for link in links
            if link.get("Type", "").endswith(f"/{kind}")
        }
        return {id: target for id, target in targets.items() if target in self}

    def link(self, part: str, kind: str) -> str:
        """The first of `links`, or "" if there is none."""
        return next(iter(self.links(part, kind).values()), "")


def is_archive(data: bytes) -> bool:
    return zipfile.is_zipfile(io.BytesIO(data))


def is_on(element: Element | None) -> bool:
    """Whether a switch such as `<strike/>` or `<date1904 val="0"/>` is there, and on."""
    return element is not None and element.get("val", "1") not in ("0", "false")


def text_in(element: Element | None, tag: str = "t") -> str:
    return "" if element is None else "".join(text.text or "" for text in element.iter(f"{{*}}{tag}"))
