"""One prompt's way to its first token, in slices that are short enough to go between others' steps."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..model.attention.cache import MemoryCache, Text
from ..model.decoder.branches import embed_part
from ..model.decoder.reader import Insertions
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .contents import ContentCache, Piece
from .prompts import Prompt
from .replies import Sampling, Update

SLICE_TOKENS = 256


@dataclass(eq=False)
class Job:
    """`emit` is called from the engine's thread, with each update or with the error that ends the job."""

    prompt: Prompt
    sampling: Sampling
    cache: ContentCache
    emit: Callable[[Update | Exception], object] = lambda update: None
    is_cancelled: bool = field(default=False, init=False)
    cached_tokens: int = field(default=0, init=False)  # of the prompt, whose memories were there already
    new_tokens: int = field(default=0, init=False)  # of all its replies

    def cancel(self) -> None:
        self.is_cancelled = True

    def cost(self) -> int:
        """The tokens that would have to go through the model before the first new one."""
        pieces = (part for part in self.prompt.parts if isinstance(part, Piece))
        return len(self.prompt.ids) + sum(piece.num_tokens for piece in pieces if self.cache.get(piece.key) is None)

    def read_parts(self, model: PicCompressorModel) -> Iterator[tuple[list[int] | Memory, bool]]:
        """Each part as it is read, and whether it was compressed now: alone, so that no neighbour can change it."""
        for part in self.prompt.parts:
            if isinstance(part, list):
                yield part, False
            elif (memory := self.cache.get(part.key) if isinstance(part, Piece) else part) is not None:
                self.cached_tokens += part.num_tokens
                yield memory, False
            elif isinstance(part, Piece):
                yield from (([], True) for _ in (part.picture.look() if part.picture else ()))
                memory = model.compress(part.picture or part.text, slots=part.slots)
                self.cache.put(part.key, memory)
                yield memory, True

    def prefill(self, model: PicCompressorModel) -> Generator[None, None, tuple[MemoryCache, Tensor]]:
        """A cache that has read the prompt, and the last token's state."""
        parts = []
        for part, is_new in self.read_parts(model):
            parts.append(part)
            if is_new:
                yield
        model.reader.check([parts], [1])  # the decoder may have changed since a memory was cached
        given, insertions = _lay_out(model, parts)
        cache = model.reader.open([insertions])
        *earlier, last = (given[at : at + SLICE_TOKENS] for at in range(0, len(given), SLICE_TOKENS))
        for tokens in earlier:
            model.reader.read(cache, [tokens], keep=0)
            yield
        return cache, model.reader.read(cache, [last], keep=1)


def _lay_out(model: PicCompressorModel, parts: list[list[int] | Memory]) -> tuple[Text, Insertions]:
    """What goes through the layers, and so can be sliced; and the kv memories that stand amid it."""
    if model.config.carrier == "embeddings":
        embedded = [embed_part(model.embed, part) for part in parts]
        return torch.cat([own.to(model.dtype) for own in embedded]), []
    ids: list[int] = []
    insertions = []
    for part in parts:
        if isinstance(part, Memory):
            insertions.append((len(ids), part))
        else:
            ids += part
    return ids, insertions
