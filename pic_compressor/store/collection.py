"""The documents of a store, with their index and memories: adding, removing and getting them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..files import Document
from ..model.inputs.segments import count_slots, text_edges
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..tables import forget as forget_tables
from .database import Database, read_settings, write_settings
from .documents import delete_document, read_metadata, read_stored, segments_of, write_document, write_metadata
from .index import Index
from .outline import read_markup
from .segment_memories import SegmentMemories, evict
from .settings import Settings

SEGMENT_TOKENS = 256  # at most: a longer text has too many subjects for one vector


class Collection:
    """The part of a `MemoryStore` that holds documents. `changes` are made to its `settings` first."""

    def __init__(
        self,
        path: Path | None,
        model: PicCompressorModel,
        database: Database,
        settings: Settings,
        changes: Settings,
        *,
        rebuild: bool,
        compress: bool,
        embed: bool,
    ) -> None:
        self.path, self.model, self._database, self._settings = path, model, database, settings
        if changes:
            self._change(changes, rebuild)
        self._segment_memories = SegmentMemories(database, model, self._settings)
        self._index = Index(database, self.embedder, model.device)
        self._embeds, self._is_eager = embed, compress and self.budget is None and self.cache is None
        if rebuild and self._is_eager:
            self.compress_missing()

    def _change(self, changes: dict[str, Any], rebuild: bool) -> None:
        with self._database.writing() as connection:
            self._settings = read_settings(connection) | changes
            self._settings["build"] += rebuild
            write_settings(connection, self._settings)
            if rebuild or "embedder" in changes:
                connection.execute("DELETE FROM vectors")
                connection.execute("UPDATE segments SET embedded = 0")
                connection.execute("UPDATE revision SET number = number + 1")
            if rebuild:
                connection.execute("DELETE FROM segments")
                for name, stamp in connection.execute("SELECT name, stamp FROM documents").fetchall():
                    write_document(connection, name, read_stored(connection, name), stamp, self._cut)
            evict(connection)

    @property
    def budget(self) -> int | None:
        """The bytes of disk within which memories are kept, if there is a limit."""
        return self._settings["budget"]

    @property
    def cache(self) -> int | None:
        """The bytes that memories may take in a store that was never given a `budget`."""
        return self._settings["cache"]

    @property
    def embedder(self) -> str:
        return self._settings["embedder"]

    @property
    def nbytes(self) -> int:
        """The store's size on disk."""
        return self._database.nbytes

    def stamps(self) -> dict[str, str | None]:
        """Each document's id, with the `stamp` that it was added under."""
        with self._database.reading() as connection:
            return dict(connection.execute("SELECT name, stamp FROM documents ORDER BY id"))

    def __iter__(self) -> Iterator[str]:
        return iter(self.stamps())

    def __len__(self) -> int:
        return len(self.stamps())

    def __contains__(self, document_id: str) -> bool:
        with self._database.reading() as connection:
            return bool(connection.execute("SELECT 1 FROM documents WHERE name = ?", [document_id]).fetchone())

    def add(
        self,
        document_id: str,
        text: str | Document,
        stamp: str | None = None,
        erase: bool = True,
        *,
        metadata: Mapping[str, Any] | None = None,
        pages: Sequence[int] | None = None,
    ) -> None:
        """Add a document, or replace the one of that id. Segments that have not changed keep their memories.

        Args:
            document_id: any name.
            text: the document. What `load_document` gives also says whether it has lines, pages or slides.
            stamp: any text by which to tell later whether the document's origin has changed, such as a version.
            erase: overwrite a replaced text on disk now, as `remove` does. `False` leaves that to the next `remove`.
            metadata: anything that JSON holds, for `where` to filter by. Left out, a replaced document keeps its own.
            pages: the character at which each page starts, as `load_document` gives them.

        Example:
            >>> store.add("mill", "The old mill stands beside the river.", metadata={"town": "Tessel"})
        """
        if not isinstance(document_id, str) or not isinstance(text, str | Document):
            raise TypeError("A document's id and text must both be text.")
        source = Document(text, unit="line") if isinstance(text, str) else text
        if not document_id or not source.text.strip():
            raise ValueError(f"The text of {document_id} is empty." if document_id else "The document's id is empty.")
        self.model.source_layout.check_text(source.text)
        encoded = None if metadata is None else json.dumps({**metadata}, allow_nan=False)
        if pages is not None and list(pages) != sorted(pages):
            raise ValueError("pages are the characters at which pages start, in order.")
        self._index.load()  # if this fails, nothing has changed
        with self._database.writing() as connection:
            before = read_stored(connection, document_id)
            is_replaced = before.text not in ("", source.text)
            if pages:
                source = Document(source.text, pages=list(pages), unit="page")
            elif pages is None and before.text == text:  # the same text keeps its pages
                source = before
            write_document(connection, document_id, source, stamp, self._cut)
            if encoded is not None:
                is_replaced |= json.dumps(read_metadata(connection, document_id)) not in ("{}", encoded)
                write_metadata(connection, document_id, encoded)
            evict(connection)
        try:
            if self._embeds:
                self._index.fill(name=document_id)
            if self._is_eager:
                self._segment_memories.fill([id for id, _ in self._segment_memories.missing(document_id)])
        finally:
            if is_replaced and erase:
                self._erase()

    def _cut(self, text: str) -> list[tuple[int, int, int]]:
        tokens = self.model.source_layout.tokenize(text)
        total = count_slots(len(tokens.ids), self._settings["ratio"], None)
        edges = [
            (at, -(-token * total // len(tokens.ids)))
            for token, at in text_edges(tokens, min(self.model.config.segment_size, SEGMENT_TOKENS))
        ]
        return [(start, end, max(1, last - first)) for (start, first), (end, last) in pairwise(edges)]

    def remove(self, *document_ids: str) -> None:
        """Remove documents, all or none. When it returns, their texts, index entries and memories are overwritten.

        Raises:
            KeyError: for an id that the store does not hold.
            OSError: if another program's reading keeps the text on disk. The documents are removed all the same.

        Example:
            >>> store.remove("mill")
        """
        try:
            with self._database.writing() as connection:
                for name in dict.fromkeys(document_ids):
                    if not delete_document(connection, name):
                        raise self._unknown(name)
        except KeyError:
            self._database.erase()  # this may repeat a removal that a reader held up
            raise
        self._erase()

    def _erase(self) -> None:
        forget_tables()
        read_markup.cache_clear()
        self._database.erase()

    def text(self, document_id: str) -> str:
        """A document's text, as it was added."""
        with self._database.reading() as connection:
            if not (text := read_stored(connection, document_id).text):
                raise self._unknown(document_id)
        return text

    def get(self, document_id: str) -> Memory:
        """A whole document's memory, which is made now if it is not stored.

        Example:
            >>> model.ask("Where is the mill?", store.get("mill"))
        """
        with self._database.reading() as connection:
            if not (segments := segments_of(connection, document_id)):
                raise self._unknown(document_id)
        return Memory.join(self._segment_memories.fetch(segments))

    def _unknown(self, document_id: str) -> KeyError:
        return KeyError(f"{self.path or 'The store'} holds no document {document_id}.")

    def missing_bytes(self) -> int:
        """The disk that `compress_missing` would take."""
        missing = self._segment_memories.missing()
        return self._segment_memories.expected_bytes([slots for _, slots in missing]) if missing else 0

    def compress_missing(self, process: int = 0, processes: int = 1) -> None:
        """Store a memory for every segment that lacks one, or for this process's share of them."""
        self._segment_memories.fill([id for id, _ in self._segment_memories.missing() if id % processes == process])

    def embed_missing(self, process: int = 0, processes: int = 1, limit: int | None = None) -> int:
        """Make now the vectors that the next search would, for up to `limit` segments. It returns how many are left."""
        return self._index.fill(process, processes, limit=limit)

    def unembedded(self) -> set[str]:
        """The ids of the documents that still lack vectors, and so are found by their words alone."""
        query = "SELECT name FROM documents WHERE id IN (SELECT document FROM segments WHERE NOT embedded)"
        with self._database.reading() as connection:
            return set() if self.embedder == "none" else {name for (name,) in connection.execute(query)}
