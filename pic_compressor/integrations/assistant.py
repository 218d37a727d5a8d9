"""What the frameworks' models and retrievers share: one engine and one cache of memories for each PIC model."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..engine.contents import ContentCache
from ..engine.jobs import Job
from ..engine.prompts import Prompter
from ..engine.replies import Sampling, Update
from ..engine.scheduler import Engine
from ..model.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..store.memory_store import MemoryStore, Source

DEFAULT_CHECKPOINT = str(Path(__file__).parents[1] / "checkpoints" / "smollm2-135m-kv")

_assistants: "weakref.WeakValueDictionary[int, Assistant]" = weakref.WeakValueDictionary()


class Assistant:
    """A retriever and a language model over the same PIC model meet here, which is how a passage finds its memory."""

    def __init__(self, model: PicCompressorModel) -> None:
        self.model, self.name = model, Path(model.decoder_name).name
        self.prompter, self.engine, self.cache = Prompter(model), Engine(model), ContentCache()

    @classmethod
    def of(cls, model: PicCompressorModel | str) -> "Assistant":
        """The assistant of a model, or of a checkpoint, which is loaded now."""
        loaded = PicCompressorModel.from_pretrained(model) if isinstance(model, str) else model
        return _assistants.get(id(loaded)) or _assistants.setdefault(id(loaded), cls(loaded))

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
