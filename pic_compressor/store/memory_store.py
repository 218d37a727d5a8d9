"""`MemoryStore`: add documents once, and answer from the memories of the segments that a question matches."""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..model.fingerprint import same_decoder
from ..model.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..model.segments import check_ratio, count_slots, text_edges
from .database import Database, TemporaryDatabase, read_settings, write_settings
from .documents import Segment, rank, read_segments, read_text, segments_of, write_document
from .origins import parse_origin, still_holds
from .shelf import Shelf, evict

NO_MATCH = "Nothing in the store matches the question."
READS = ("memory", "mixed", "text")
MAX_HITS = 3
# A weaker hit is read only if it scores this share of the best one's: to a small decoder, more is a distraction.
RIVAL_SHARE = 0.9

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A segment that was read: `text` is characters `start` to `end` of its document.

    `out_of_reach` marks the copy of an indexed file that cannot be opened now, and so may be out of date.
    """

    document_id: str
    start: int
    end: int
    text: str
    score: float
    out_of_reach: bool = False


@dataclass(frozen=True)
class Answer:
    """`sources` come best first. Where nothing matched there are none, and `text` says so."""

    text: str
    sources: list[Source]


class MemoryStore:
    """Opens the store in the folder `path`, or creates it. A setting that is left out stays as the store has it.

    Args:
        path: the store's folder. With `None`, the store lasts as long as this object, and leaves nothing on disk.
        model: the compressor, with the decoder that answers.
        ratio: tokens for each slot; at first the model's.
        bits: 8 (at first) or 16, for each number of a stored memory.
        budget: bytes of disk. With one, a segment is compressed when it is first read, and the memories used longest
            ago make room. Texts are never evicted. `math.inf` lifts it.
        rebuild: drop the memories, and make them again from the stored texts, for this model and these settings.
        compress: `False` leaves all compression to first use, or to `compress_missing`, while this object is open.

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
    ) -> None:
        if ratio is not None:
            check_ratio(ratio)
        if bits not in (None, 8, 16):
            raise ValueError(f"bits must be 8 or 16, not {bits!r}.")
        if budget is not None and not budget >= 0:
            raise ValueError(f"budget is a number of bytes, and cannot be {budget}.")
        self.path, self.model = None if path is None else Path(path), model
        wanted: dict[str, Any] = {"decoder": model.decoder_name, "fingerprint": model.fingerprint}
        wanted |= {"carrier": model.config.carrier, "ratio": ratio, "bits": bits}
        wanted = {name: value for name, value in wanted.items() if value is not None}
        defaults = {"ratio": model.config.ratio, "bits": 8, "budget": None, "build": 0}
        settings = defaults | wanted
        self._database = TemporaryDatabase(settings) if self.path is None else Database(self.path, settings)
        with self._database.reading() as connection:
            self._settings = read_settings(connection)
        if not rebuild:
            self._check(wanted)
        if rebuild or budget is not None:
            limit = {} if budget is None else {"budget": None if budget == math.inf else int(budget)}
            self._change(limit | (wanted if rebuild else {}), rebuild)
        self._shelf = Shelf(self._database, model, self._settings)
        self._is_eager = compress and self.budget is None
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
            if rebuild:
                connection.execute("DELETE FROM segments")
                for name, stamp in connection.execute("SELECT name, stamp FROM documents").fetchall():
                    write_document(connection, name, read_text(connection, name) or "", stamp, self._cut)
            evict(connection)

    @property
    def budget(self) -> int | None:
        """The bytes of disk within which memories are kept, if there is a limit."""
        return self._settings["budget"]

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

    def add(self, document_id: str, text: str, stamp: str | None = None, erase: bool = True) -> None:
        """Add a document, or replace the one of that id. Only segments that have changed are compressed.

        Args:
            document_id: any name.
            text: the document.
            stamp: any text by which to tell later whether the document's origin has changed, such as a version.
            erase: overwrite a replaced text on disk now, as `remove` does. `False` leaves that to the next `remove`.

        Example:
            >>> store.add("mill", "The old mill stands beside the river.")
        """
        if not isinstance(document_id, str) or not isinstance(text, str):
            raise TypeError("A document's id and text must both be text.")
        if not document_id or not text.strip():
            raise ValueError(f"The text of {document_id} is empty." if document_id else "The document's id is empty.")
        self.model.source_layout.check_text(text)
        with self._database.writing() as connection:
            is_replaced = read_text(connection, document_id) not in (None, text)
            write_document(connection, document_id, text, stamp, self._cut)
            evict(connection)
        if self._is_eager:
            self._shelf.fill([id for id, _ in self._shelf.missing(document_id)])
        if is_replaced and erase:
            self._database.erase()

    def _cut(self, text: str) -> list[tuple[int, int, int]]:
        tokens = self.model.source_layout.tokenize(text)
        total = count_slots(len(tokens.ids), self._settings["ratio"], None)
        edges = [
            (at, -(-token * total // len(tokens.ids)))
            for token, at in text_edges(tokens, self.model.config.segment_size)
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
                    if not connection.execute("DELETE FROM documents WHERE name = ?", [name]).rowcount:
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

    def search(self, question: str, limit: int = MAX_HITS) -> list[Source]:
        """Up to `limit` segments that share words with `question`, best first, by BM25.

        A passage that its indexed file no longer holds is left out, with a warning.

        Example:
            >>> [source.document_id for source in store.search("Where is the mill?")]
            ['mill']
        """
        return [source for _, source in self._search(question, limit)]

    def _search(self, question: str, limit: int) -> list[tuple[Segment, Source]]:
        self.model.layout.check_text(question)
        if not question.strip() or limit < 1:
            raise ValueError("The question is empty." if limit >= 1 else f"At least 1 hit is needed, not {limit}.")
        found: list[tuple[Segment, Source]] = []
        seen: set[int] = set()
        outdated: set[str] = set()
        while len(found) < limit and (hits := self._rank(question, limit + 2 * len(seen), seen)):
            for segment, score, stamp in hits:
                seen.add(segment.id)
                name, out_of_reach = segment.document_id, False
                try:
                    if (origin := parse_origin(name, stamp)) and not still_holds(Path(name), origin, segment.text):
                        outdated.add(name)
                        continue
                except OSError:
                    out_of_reach = True
                found.append((segment, Source(name, segment.start, segment.end, segment.text, score, out_of_reach)))
        for name in sorted(outdated):
            logger.warning("%r has changed since it was indexed, so its old text was not read. Index it again.", name)
        return found[:limit]

    def _rank(self, question: str, limit: int, seen: set[int]) -> list[tuple[Segment, float, str | None]]:
        """The best segments, less those `seen`, each with its score and its document's stamp."""
        query = "SELECT stamp FROM documents WHERE name = ?"
        with self._database.reading() as connection:
            scores = rank(connection, question, limit)
            segments = read_segments(connection, [id for id in scores if id not in seen])
            return [(s, scores[s.id], connection.execute(query, [s.document_id]).fetchone()[0]) for s in segments]

    def retrieve(
        self, question: str, read: str | None = None, hits: int | None = None
    ) -> tuple[list[str | Memory], list[Source]]:
        """What `ask` reads, as a context for the model's own `ask` or `prepare_inputs`, and its sources.

        The arguments are those of `ask`.

        Example:
            >>> context, sources = store.retrieve("Where is the mill?", hits=2)
            >>> model.ask("Where is the mill?", context)
        """
        if read is not None and read not in READS:
            raise ValueError(f"read must be one of {', '.join(READS)}, not {read!r}.")
        found = self._search(question, MAX_HITS if hits is None else hits)
        if hits is None:
            found = [hit for hit in found if hit[1].score >= RIVAL_SHARE * found[0][1].score]
        segments = [segment for segment, _ in found]
        default = "memory" if self.model.config.form == "selected" else "mixed"
        as_text = {"memory": 0, "mixed": 1, "text": len(found)}[read or default]
        context: list[str | Memory] = [segment.text.strip() for segment in segments[:as_text]]
        context += self._shelf.fetch(segments[as_text:])
        return context[::-1], [source for _, source in found]  # the best stands nearest to the question

    def ask(
        self,
        question: str,
        max_new_tokens: int = 32,
        read: str | None = None,
        hits: int | None = None,
        instruction: str | None = None,
    ) -> Answer:
        """Answer from the best segment and its close rivals, or from exactly `hits` segments.

        Args:
            question: what to ask.
            max_new_tokens: the longest answer.
            read: "memory", "text", or "mixed": the best segment as text and the others as memories. The default is
                "memory" for the `selected` form, and "mixed" for the other forms, which lose more.
            hits: how many segments to read.
            instruction: a written instruction, in place of the task prompt that asks for a short span.

        Example:
            >>> answer = store.ask("When was the ferry built?")
            >>> answer.text, answer.sources[0].document_id
            ('1987', 'ferry')
        """
        context, sources = self.retrieve(question, read, hits)
        text = self.model.ask(question, context, max_new_tokens, instruction, focus=False) if sources else NO_MATCH
        return Answer(text, sources)
