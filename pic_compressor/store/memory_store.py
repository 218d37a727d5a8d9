"""`MemoryStore`: add documents once, and answer from the memories of the segments that a question matches."""

import os
from contextlib import suppress
from pathlib import Path

from _brillm_pic.progress import working

from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .answers.answer import Answer
from .answers.answerer import Answerer, Request
from .answers.confidence import MIN_CONFIDENCE
from .answers.questions import Question
from .collection import Collection
from .freshness import Freshness, Reread
from .reading import check_read, lay_out
from .search import Filter, Searcher
from .settings import budget_settings, check_options, maker_of, open_database
from .sources import Retriever, Source

DEFAULT_EMBEDDER = "english"
CACHE_BYTES = 100_000_000
MAX_HITS = 3


class MemoryStore(Collection):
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
        embed: `False` leaves all embedding to `embed_missing`. Until then, a segment is found by its words.
        rerank: let a cross-encoder decide between close hits, and choose the quote. By default it does with the English
            embedder. With another, `True` has it choose the quotes of English texts.
        retriever: your own search, in place of the store's.
        min_score: a question whose best hit scores less is declined.
        min_confidence: an answer that is less likely to be right is withheld.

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
        embed: bool = True,
        rerank: bool | None = None,
        retriever: Retriever | None = None,
        min_score: float = 0.5,
        min_confidence: float = MIN_CONFIDENCE,
    ) -> None:
        check_options(ratio, bits, budget, embedder)
        for name, threshold in {"min_score": min_score, "min_confidence": min_confidence}.items():
            if not 0 <= threshold <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {threshold}.")
        self.min_score, self.min_confidence = min_score, min_confidence
        with working("Identifying the model"):  # which reads all of its weights. A temporary store meets no other
            maker = {} if path is None else maker_of(model)
        wanted = maker | {name: value for name, value in {"ratio": ratio, "bits": bits}.items() if value}
        initial = {"ratio": model.config.ratio, "bits": 8, "budget": None, "cache": CACHE_BYTES, "build": 0} | wanted
        initial["embedder"] = embedder or (DEFAULT_EMBEDDER if retriever is None else "none")
        folder = None if path is None else Path(path)
        database, settings = open_database(folder, initial, required=wanted if maker and not rebuild else None)
        changes = (wanted if rebuild else {}) | ({} if budget is None else budget_settings(budget))
        if embedder not in (None, settings["embedder"]):
            changes["embedder"] = embedder
        super().__init__(folder, model, database, settings, changes, rebuild=rebuild, compress=compress, embed=embed)
        ranks = self.embedder == "english" if rerank is None else rerank
        self.searcher = Searcher(self._index, Freshness(database, self.add), retriever, rerank=ranks, embeds=embed)
        self.answerer = Answerer(self.searcher, self._segment_memories)

    def search(self, question: str, limit: int = MAX_HITS, where: Filter | None = None) -> list[Source]:
        """Up to `limit` segments, best first, that share a word with `question` or score `min_score`.

        An indexed file that has changed is read again first. If it cannot be, it is left out, with a warning.

        Args:
            where: what the documents' metadata must be. Each key takes a value, a list of values, or a function.

        Example:
            >>> [source.document_id for source in store.search("Where is the mill?", where={"town": "Tessel"})]
            ['mill']
        """
        found = self.searcher.find(question, limit, where)
        return [match.source for match in found if match.word_share or match.source.score >= self.min_score]

    def whole(self, document_id: str) -> Source | None:
        """A document as one source, from its file if that has changed. None if the file cannot be read again."""
        while True:
            with suppress(Reread):
                stamp, text = self.stamps().get(document_id), self.text(document_id)
                state = self.searcher.freshness.check(document_id, stamp)
                source = Source(document_id, 0, len(text), text, 1.0, out_of_reach=state == "out of reach")
                return None if state == "outdated" else source

    def retrieve(
        self,
        question: str,
        read: str | None = None,
        hits: int | None = None,
        where: Filter | None = None,
        within: str | None = None,
    ) -> tuple[list[str | Memory], list[Source]]:
        """The best segment, its close rivals and their neighbours, as a context for the model, and their sources.

        Both are empty if none scores `min_score`. The arguments are those of `ask`.

        Example:
            >>> context, sources = store.retrieve("Where is the mill?", hits=2)
            >>> model.ask("Where is the mill?", context)
        """
        check_read(read)
        found = self.searcher.find(question, MAX_HITS if hits is None else hits, where, within)
        if not found or found[0].source.score < self.min_score:
            return [], []
        if hits is None:
            found = self.searcher.with_neighbours(question, found)
        context = lay_out(
            self._segment_memories, [match.segment for match in found], question, read, in_runs=hits is None
        )
        return context, [match.source for match in found]

    def ask(
        self,
        question: str,
        max_new_tokens: int = 32,
        read: str | None = None,
        hits: int | None = None,
        instruction: str | None = None,
        where: Filter | None = None,
        *,
        within: str | None = None,
    ) -> Answer:
        """Answer in the documents' own words, with a quote and a confidence; or decline.

        Args:
            question: what to ask.
            max_new_tokens: the most that the decoder writes. A sentence or a table's cell is given whole.
            read: "memory", "text", or "mixed": the best segment as text and the others as memories. The default is
                "memory" for the `selected` form and "mixed" for the others, with a second try from the text if
                that leaves doubt. Texts that are not English are read as text.
            hits: read exactly so many segments, the best last, and no neighbours.
            instruction: a written instruction, for a free reply. That is not checked, and has no confidence.
            where: as in `search`.
            within: the id of the one document to answer from.

        Example:
            >>> answer = store.ask("When was the ferry built?")
            >>> answer.text, answer.quote.text, answer.quote.line
            ('1987', 'The night ferry was built in 1987.', 1)
        """
        request = Request(
            Question(question),
            min_score=self.min_score,
            min_confidence=self.min_confidence,
            max_new_tokens=max_new_tokens,
            read=read,
            hits=hits,
            instruction=instruction,
            where=where,
            within=within,
        )
        return self.answerer.answer(request)
