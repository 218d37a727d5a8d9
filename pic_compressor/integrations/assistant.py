"""What the frameworks' models and retrievers share: one cache for each PIC model."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ..engine.chats import ChatRequest, Chats
from ..engine.contents import ContentCache
from ..engine.jobs import Job
from ..engine.replies import Update
from ..engine.scheduler import Engine
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..store import MemoryStore, Source
from ..tasks.consulting import Consultation
from ..tasks.replying import chat_job

DEFAULT_CHECKPOINT = str(Path(__file__).parents[1] / "checkpoints" / "smollm2-135m-kv")

# A retriever and a language model over the same PIC model meet here, which is how a passage finds its memory.
_caches: WeakKeyDictionary[PicCompressorModel, ContentCache] = WeakKeyDictionary()


@dataclass(frozen=True)
class Progress:
    """An update of a reply, with its job, whose counts of tokens are final by the last."""

    update: Update
    job: Job
    found: Consultation | None

    @property
    def evidence(self) -> dict[str, Any]:
        """What the documents gave, if they were consulted."""
        if self.found is None:
            return {}
        checked = asdict(self.found.answer) if self.found.answer else {}
        evidence = {name: checked[name] for name in ("quote", "confidence", "declined") if checked}
        return evidence | {"sources": list(map(asdict, self.found.sources))}


class Assistant:
    """Searches and replies with a model, or with a checkpoint, which is loaded now."""

    def __init__(self, model: PicCompressorModel | str) -> None:
        self.model = PicCompressorModel.from_pretrained(model) if isinstance(model, str) else model
        self.name, self.cache = Path(self.model.decoder_name).name, _caches.setdefault(self.model, ContentCache())
        self.chats, self.engine = Chats(self.model), Engine(self.model)

    def search(self, store: MemoryStore, question: str, count: int) -> list[Source]:
        """The best passages. A prompt that quotes one of them will read its stored memory."""
        context, sources = store.retrieve(question, read="memory", hits=count)
        for source, memory in zip(sources, reversed(context), strict=True):  # a context has the best one last
            if isinstance(memory, Memory):
                self.cache.add_passage(source.text, memory)
        return sources

    def reply(self, request: ChatRequest, store: MemoryStore | None) -> Iterator[Progress]:
        job, found = chat_job(self.chats, request, self.cache, store)
        for update in self.engine.updates(job):
            yield Progress(update, job, found)
