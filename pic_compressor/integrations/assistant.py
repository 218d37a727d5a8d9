"""What the frameworks' models and retrievers share: one cache of memories for each PIC model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ..engine.contents import ContentCache
from ..engine.jobs import Job
from ..engine.prompts import Prompter
from ..engine.replies import Sampling, Update
from ..engine.scheduler import Engine
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..store.memory_store import MemoryStore, Source

DEFAULT_CHECKPOINT = str(Path(__file__).parents[1] / "checkpoints" / "smollm2-135m-kv")

# A retriever and a language model over the same PIC model meet here, which is how a passage finds its memory.
_caches: WeakKeyDictionary[PicCompressorModel, ContentCache] = WeakKeyDictionary()


class Assistant:
    """Searches and replies with a model, or with a checkpoint, which is loaded now."""

    def __init__(self, model: PicCompressorModel | str) -> None:
        self.model = PicCompressorModel.from_pretrained(model) if isinstance(model, str) else model
        self.name, self.cache = Path(self.model.decoder_name).name, _caches.setdefault(self.model, ContentCache())
        self.prompter, self.engine = Prompter(self.model), Engine(self.model)

    def search(self, store: MemoryStore, question: str, count: int) -> list[Source]:
        """The best passages. A prompt that quotes one of them will read its stored memory."""
        context, sources = store.retrieve(question, read="memory", hits=count)
        for source, memory in zip(sources, reversed(context), strict=True):  # a context has the best one last
            if isinstance(memory, Memory):
                self.cache.add_passage(source.text, memory)
        return sources

    def reply(
        self, messages: Sequence[Mapping[str, Any]], ratio: float | None, **sampling: Any
    ) -> Iterator[tuple[Update, Job]]:
        """Each update of one reply, with the job, whose counts of tokens are final by the last."""
        job = Job(self.prompter.chat(messages, self.cache, ratio), Sampling(n=1, **sampling), self.cache)
        for update in self.engine.updates(job):
            yield update, job
