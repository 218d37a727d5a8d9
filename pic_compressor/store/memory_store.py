"""`MemoryStore`: add documents once, and answer from the memories of the segments that a question matches."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..model.decoder.fingerprint import same_decoder
from ..model.inputs.segments import check_ratio, count_slots, text_edges
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .database import Database, TemporaryDatabase, read_settings, write_settings
from .documents import delete_document, read_metadata, read_text, segments_of, write_document, write_metadata
from .encoders import EMBEDDERS
from .index import Index
from .migration import migrate
from .reading import READS, lay_out
from .search import Filter, Match, Retriever, Searcher, Source
from .shelf import Shelf, evict

NO_MATCH = "Nothing in the documents answers that."
DEFAULT_EMBEDDER = "english"
CACHE_BYTES = 100_000_000
SEGMENT_TOKENS = 256  # at most: a longer text has too many subjects for one vector
MAX_HITS = 3
# A weaker hit is read only if its evidence is this share of the best one's: to a small decoder, more is a distraction.
RIVAL_SHARE = 0.9


@dataclass(frozen=True)
class Answer:
    """`sources` come best first, and `score` is the best one's. A declined question has none, and `text` says so."""

    text: str
    sources: list[Source]
    score: float = 0.0


class MemoryStore:
    """Opens the store in the folder `path`, or creates it. A setting that is left out stays as the store has it.

    Args:
        path: the store's folder. With `None`, the store lasts as long as this object, and leaves nothing on disk.
        model: the compressor, with the decoder that answers.
        ratio: tokens for each slot; at first the model's.
        bits: 8 (at first) or 16, for each number of a stored memory.
        budget: bytes of disk for the whole store, in place of a new store's 100 MB for memories alone. Within either, a
            segment is compressed when it is first read, and the memories used longest ago make room. Texts are never
            evicted. `math.inf` keeps every memory, and compresses documents as they are added.
        rebuild: drop the memories, and make them again from the stored texts, for this model and these settings.
        compress: `False` leaves all compression to first use, or to `compress_missing`, while this object is open.
        embedder: "english" (at first), "multilingual", or "none" to search by words alone.
        rerank: let a cross-encoder decide between close hits of the English embedder.
        retriever: your own search, in place of the store's.
        min_score: a question whose best hit scores less is declined.

    Example:
        >>> store = MemoryStore("pic-store", model)
        >>> store.add("ferry", "The night ferry was built in 1987.")
        >>> store.ask("When was the ferry built?").text
        '1987'
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        model: PicCompressorModel,
        ratio: float | None = None,
        bits: int | None = None,
        budget: float | None = None,
        rebuild: bool = False,
        compress: bool = True,
        *,
        embedder: str | None = None,
        rerank: bool = True,
        retriever: Retriever | None = None,
        min_score: float = 0.5,
    ) -> None:
        if ratio is not None:
            check_ratio(ratio)
        if bits not in (None, 8, 16):
            raise ValueError(f"bits must be 8 or 16, not {bits!r}.")
        if budget is not None and not budget >= 0:
            raise ValueError(f"budget is a number of bytes, and cannot be {budget}.")
        if embedder not in (None, "none", *EMBEDDERS):
            raise ValueError(f"embedder must be {', '.join(EMBEDDERS)} or none, not {embedder!r}.")
        if not 0 <= min_score <= 1:
            raise ValueError(f"min_score must be from 0 to 1, not {min_score}.")
        self.path, self.model, self.min_score = None if path is None else Path(path), model, min_score
        wanted: dict[str, Any] = {"decoder": model.decoder_name, "fingerprint": model.fingerprint}
        wanted |= {"carrier": model.config.carrier, "ratio": ratio, "bits": bits}
        wanted = {name: value for name, value in wanted.items() if value is not None}
        settings = {"ratio": model.config.ratio, "bits": 8, "budget": None, "cache": CACHE_BYTES, "build": 0} | wanted
        settings["embedder"] = embedder or (DEFAULT_EMBEDDER if retriever is None else "none")
        self._database = TemporaryDatabase(settings) if self.path is None else Database(self.path, settings)
        with self._database.reading() as connection:
            self._settings = read_settings(connection)
        if not rebuild:
            self._check(wanted)
        migrate(self._database, str(settings["embedder"]))
        with self._database.reading() as connection:
            self._settings = read_settings(connection)
        changes = dict(wanted) if rebuild else {}
        if budget is not None:
            changes |= {"budget": None if budget == math.inf else int(budget), "cache": None}
        if embedder not in (None, self.embedder):
            changes["embedder"] = embedder
        if changes:
            self._change(changes, rebuild)
        self._shelf = Shelf(self._database, model, self._settings)
        self._index = Index(self._database, self.embedder, model.device)
        self._searcher = Searcher(self._database, self._index, retriever, rerank)
        self._is_eager = compress and self.budget is None and self.cache is None
        if rebuild and self._is_eager:
            self.compress_missing()

    def _check(self, wanted: dict[str, Any]) -> None:
        stored, remedy = self._settings, "Rebuild it from its texts with rebuild=True, or `index --rebuild`."
        if not same_decoder(stored["fingerprint"], wanted["fingerprint"]):
            raise ValueError(
                f"{self.path} was made for the decoder {stored['decoder']}, and {wanted['decoder']} differs in "
                f"weights, adapters, tokenizer or rotary settings. {remedy}"
            )
        for name in ("carrier", "ratio", "bits"):
            if wanted.get(name, stored[name]) != stored[name]:
                raise ValueError(f"{self.path} has {name} {stored[name]}, not {wanted[name]}. {remedy}")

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
                    write_document(connection, name, read_text(connection, name) or "", stamp, None, self._cut)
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
        text: str,
        stamp: str | None = None,
        erase: bool = True,
        *,
        metadata: Mapping[str, Any] | None = None,
        pages: Sequence[int] | None = None,
    ) -> None:
        """Add a document, or replace the one of that id. Segments that have not changed keep their memories.

        Args:
            document_id: any name.
            text: the document.
            stamp: any text by which to tell later whether the document's origin has changed, such as a version.
            erase: overwrite a replaced text on disk now, as `remove` does. `False` leaves that to the next `remove`.
            metadata: anything that JSON holds, for `where` to filter by. Left out, a replaced document keeps its own.
            pages: the character at which each page starts, as `load_document` gives them.

        Example:
            >>> store.add("mill", "The old mill stands beside the river.", metadata={"town": "Tessel"})
        """
        if not isinstance(document_id, str) or not isinstance(text, str):
            raise TypeError("A document's id and text must both be text.")
        if not document_id or not text.strip():
            raise ValueError(f"The text of {document_id} is empty." if document_id else "The document's id is empty.")
        self.model.source_layout.check_text(text)
        encoded = None if metadata is None else json.dumps({**metadata}, allow_nan=False)
        if pages is not None and list(pages) != sorted(pages):
            raise ValueError("pages are the characters at which pages start, in order.")
        self._index.load()  # if this fails, nothing has changed
        with self._database.writing() as connection:
            is_replaced = read_text(connection, document_id) not in (None, text)
            write_document(connection, document_id, text, stamp, pages, self._cut)
            if encoded is not None:
                is_replaced |= json.dumps(read_metadata(connection, document_id)) not in ("{}", encoded)
                write_metadata(connection, document_id, encoded)
            evict(connection)
        try:
            self._index.fill(name=document_id)
            if self._is_eager:
                self._shelf.fill([id for id, _ in self._shelf.missing(document_id)])
        finally:
            if is_replaced and erase:
                self._database.erase()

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
        self._database.erase()

    def text(self, document_id: str) -> str:
        """A document's text, as it was added."""
        with self._database.reading() as connection:
            if (text := read_text(connection, document_id)) is None:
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
        return Memory.join(self._shelf.fetch(segments))

    def _unknown(self, document_id: str) -> KeyError:
        return KeyError(f"{self.path or 'The store'} holds no document {document_id}.")

    def missing_bytes(self) -> int:
        """The disk that `compress_missing` would take."""
        missing = self._shelf.missing()
        return self._shelf.expected_bytes([slots for _, slots in missing]) if missing else 0

    def compress_missing(self, process: int = 0, processes: int = 1) -> None:
        """Store a memory for every segment that lacks one, or for this process's share of them."""
        self._shelf.fill([id for id, _ in self._shelf.missing() if id % processes == process])

    def embed_missing(self, process: int = 0, processes: int = 1) -> None:
        """Make now the vectors that the next search would, after an upgrade or a change of embedder."""
        self._index.fill(process, processes)

    def search(self, question: str, limit: int = MAX_HITS, where: Filter | None = None) -> list[Source]:
        """Up to `limit` segments, best first, that share a word with `question` or score `min_score`.

        A passage that its indexed file no longer holds is left out, with a warning.

        Args:
            where: what the documents' metadata must be. Each key takes a value, a list of values, or a function.

        Example:
            >>> [source.document_id for source in store.search("Where is the mill?", where={"town": "Tessel"})]
            ['mill']
        """
        found = self._find(question, limit, where)
        return [match.source for match in found if match.word_share or match.source.score >= self.min_score]

    def _find(self, question: str, limit: int, where: Filter | None, within: str | None = None) -> list[Match]:
        self.model.layout.check_text(question)
        if not question.strip() or limit < 1:
            raise ValueError("The question is empty." if limit >= 1 else f"At least 1 hit is needed, not {limit}.")
        if not isinstance(where, Mapping | None):
            raise TypeError(f"where maps keys of the metadata to values, and cannot be a {type(where).__name__}.")
        return self._searcher.find(question, limit, where, within)

    def retrieve(
        self,
        question: str,
        read: str | None = None,
        hits: int | None = None,
        where: Filter | None = None,
        within: str | None = None,
    ) -> tuple[list[str | Memory], list[Source]]:
        """What `ask` reads, as a context for the model's own `ask` or `prepare_inputs`, and its sources.

        Both are empty if the question is declined. The arguments are those of `ask`, and `within`, one document's id.

        Example:
            >>> context, sources = store.retrieve("Where is the mill?", hits=2)
            >>> model.ask("Where is the mill?", context)
        """
        return self._retrieve(question, read, hits, where, within)[:2]

    def _retrieve(
        self, question: str, read: str | None, hits: int | None, where: Filter | None, within: str | None = None
    ) -> tuple[list[str | Memory], list[Source], float]:
        if read is not None and read not in READS:
            raise ValueError(f"read must be one of {', '.join(READS)}, not {read!r}.")
        found = self._find(question, MAX_HITS if hits is None else hits, where, within)
        score = found[0].source.score if found else 0.0
        if not found or score < self.min_score:
            return [], [], score
        if hits is None:
            rivals = [match for match in found[1:] if match.evidence >= RIVAL_SHARE * found[0].evidence]
            found = self._searcher.with_neighbours(question, [found[0], *rivals])
        context = lay_out(self._shelf, [match.segment for match in found], question, read, in_runs=hits is None)
        return context, [match.source for match in found], score

    def ask(
        self,
        question: str,
        max_new_tokens: int = 32,
        read: str | None = None,
        hits: int | None = None,
        instruction: str | None = None,
        where: Filter | None = None,
    ) -> Answer:
        """Answer from the best segment, its close rivals and their neighbours; or decline, if none scores `min_score`.

        Args:
            question: what to ask.
            max_new_tokens: the longest answer.
            read: "memory", "text", or "mixed": the best segment as text and the others as memories. The default is
                "memory" for the `selected` form, and "mixed" for the other forms, which lose more; but of a table,
                the rows that the question names, as text.
            hits: read exactly so many segments, the best last, and no neighbours.
            instruction: a written instruction, in place of the task prompt that asks for a short span.
            where: as in `search`.

        Example:
            >>> answer = store.ask("When was the ferry built?")
            >>> answer.text, answer.sources[0].document_id
            ('1987', 'ferry')
        """
        context, sources, score = self._retrieve(question, read, hits, where)
        text = self.model.ask(question, context, max_new_tokens, instruction, focus=False) if sources else NO_MATCH
        return Answer(text, sources, score)
