"""One prompt's way to its first token, in slices that are short enough to go between others' steps."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

from torch import Tensor

from ..model.attention.cache import MemoryCache
from ..model.inputs.segments import text_edges
from ..model.inputs.vision import Picture
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .blocks import Block, Prompt, Role, cut_tokens
from .contents import ContentCache
from .planning import SLICE_TOKENS, Part, Plan, plan
from .replies import Form, Update
from .rows import ReplyRow, remember
from .sampling import Sampling
from .spans import CodeRecorder, Span, selects_cells, shrunk

COMPRESSED_TOKENS = 1024  # at a time
SHRINK_SPEEDUP = 10  # how many times quicker cached text is shrunk than it is read
EDITED_TOKENS = 256  # how far back a decoder with sliding or recurrent layers can take up a prompt that has changed


@dataclass(eq=False)
class Job:
    """`emit` is called from the engine's thread, with each update or with the error that ends the job."""

    prompt: Prompt
    sampling: Sampling
    cache: ContentCache
    form: Form = Form()
    emit: Callable[[Update | Exception], object] = lambda update: None
    is_cancelled: bool = field(default=False, init=False)
    cached_tokens: int = field(default=0, init=False)  # of the prompt, that were not read again
    compressed_tokens: int = field(default=0, init=False)  # of the prompt, that were read as memory
    positions: int = field(default=0, init=False)  # that the prompt takes
    new_tokens: int = field(default=0, init=False)  # of all its replies

    def __post_init__(self) -> None:
        self.unread = self.prompt.num_tokens  # until the cache has been asked
        self._clearings = self.cache.clearings  # a file that is deleted from now on must not come back into the cache
        self._plan, self._fingerprint = Plan([]), ""
        self._since_pause = 0  # tokens read since the running replies last had their turn

    def cancel(self) -> None:
        self.is_cancelled = True

    def fail(self, error: Exception) -> None:
        self.cancel()
        with suppress(Exception):  # its listener may be what failed, and other jobs go on
            self.emit(error)

    def prefill(self, model: PicCompressorModel) -> Iterator[None]:
        """Read the prompt, pausing after each slice."""
        self._fingerprint = model.fingerprint
        self.cache.bind(self._fingerprint)
        self._plan = plan(model, self.prompt, self.cache, self.sampling.max_tokens)
        parts = self._plan.parts
        self.cached_tokens = sum(part.block.num_tokens for part in parts if part.span)
        self.compressed_tokens = sum(part.block.num_tokens for part in parts if part.slots < part.block.num_tokens)
        self.unread -= self.cached_tokens
        insertions, given, is_faithful = [], 0, True
        for part in parts:
            yield from self._make_memory(model, part)
            is_faithful &= part.span is None or part.span.is_faithful
            if part.span:
                part.span = part.span if is_faithful else replace(part.span, is_faithful=False)
                insertions.append((given, part.span.memory.dequantize()))
            else:
                given += part.slots
        cache, is_faithful = model.reader.open([insertions]), True
        for part, following in zip(parts, [*parts[1:], None], strict=True):
            if part.span is None:
                state = yield from self._read(model, cache, part, is_faithful)
                if part.span and following and following.span:  # the row has taken on that memory's state already
                    part.span = replace(part.span, has_end=not part.span.memory.state)
            is_faithful = bool(part.span and part.span.is_faithful)
            self.positions += part.slots
        self._keep()
        self._read_prompt = [(cache, state)]

    def hand_over(self) -> tuple[MemoryCache, Tensor]:
        """After `prefill`, and only once: the cache that has read the prompt, and the last token's state."""
        return self._read_prompt.pop()

    def _make_memory(self, model: PicCompressorModel, part: Part) -> Iterator[None]:
        """Give the part a span of its size, unless it is text that has yet to be read."""
        block = part.block
        if part.span is None and block.is_piece:
            if memory := block.memory or self.cache.piece(block.content[0]):
                memory.check_decoder(model.decoder_name, self._fingerprint)
                self.cached_tokens += block.num_tokens
            else:
                memory = yield from compress_block(model, block, block.slots)
                if self.may_keep:
                    self.cache.add_piece(block.content[0], memory)
            part.span, self.unread = Span(block.content, memory), self.unread - block.num_tokens
        if part.is_text or (part.span and len(part.span.memory) <= part.slots):
            return
        if part.span and (selects_cells(model) or not part.span.is_text):
            yield from self._pause_before(1 + block.num_tokens // SHRINK_SPEEDUP)
            part.span = shrunk(model, part.span, block.tokens, part.slots)
        else:
            self.cached_tokens -= block.num_tokens if part.span else 0
            memory = yield from compress_block(model, block, part.slots)
            part.span, part.slots = Span(block.content, memory, is_faithful=False), len(memory)

    def _read(
        self, model: PicCompressorModel, cache: MemoryCache, part: Part, is_faithful: bool
    ) -> Generator[None, None, Tensor]:
        """Read a part as text, and give it its span. Returns its last token's state."""
        ids = part.block.tokens.ids
        recorder = CodeRecorder(model) if selects_cells(model) and self.prompt.may_compress else None
        for at in range(0, len(ids), SLICE_TOKENS):
            tokens = ids[at : at + SLICE_TOKENS]
            yield from self._pause_before(len(tokens))
            if recorder:
                states = model.reader.read(cache, [tokens], observe=recorder.observe)
            else:
                states = model.reader.read(cache, [tokens], keep=1)
            self.unread -= len(tokens)
        memory = remember(model.reader, self._fingerprint, cache, 0, range(self.positions, self.positions + len(ids)))
        part.span = Span(ids, memory, is_text=True, is_faithful=is_faithful, codes=recorder.codes if recorder else None)
        return states[-1:]

    def _pause_before(self, tokens: int) -> Iterator[None]:
        """Give the running replies their turn, if work as long as reading `tokens` would overrun this slice."""
        if self._since_pause and self._since_pause + tokens > SLICE_TOKENS:
            self._since_pause = 0
            yield
        self._since_pause += tokens

    def keep_reply(self, model: PicCompressorModel, reply_row: ReplyRow, ids: list[int]) -> None:
        """Add the `ids` that the row has read of a reply to the cached prompt, as the next turn will repeat them."""
        if ids and self.may_keep:
            positions = range(self.positions, self.positions + len(ids))
            memory = remember(model.reader, self._fingerprint, reply_row.cache, reply_row.row, positions)
            last = self._plan.parts[-1].span
            self._keep(Span(ids, memory, is_text=True, is_faithful=bool(last and last.is_faithful)))

    @property
    def may_keep(self) -> bool:
        """False once a file has been deleted, whose text the prompt may hold."""
        return self.cache.clearings == self._clearings

    def _keep(self, reply: Span | None = None) -> None:
        following = 0  # tokens
        for part in reversed(self._plan.parts):
            if part.span and part.block.role != Role.SYSTEM:
                part.span = part.span.rounded() if self._plan.is_rounded else part.span
                part.span = part.span.passed() if following > part.span.memory.window + EDITED_TOKENS else part.span
            following += part.block.num_tokens
        if reply and self._plan.is_rounded:
            reply = reply.rounded()
        if self.may_keep:
            spans = [span for span in (*(part.span for part in self._plan.parts), reply) if span]
            self.cache.add_prefix(spans, settled=len(self.prompt.content) - self.prompt.reply_opening)


def compress_block(
    model: PicCompressorModel, block: Block, slots: int, even: bool = False
) -> Generator[None, None, Memory]:
    """A block's memory, made from it alone, so that no neighbour can change it."""
    tokens = block.tokens
    if isinstance(tokens, Picture):
        yield from tokens.look()
        return model.compress(tokens, slots=slots, even=even)
    if model.source_layout.identity != model.layout.identity:
        tokens = model.source_layout.tokenize(tokens.text)
    memories, count = [], len(tokens.ids)
    for (start, _), (end, _) in pairwise(text_edges(tokens, COMPRESSED_TOKENS)):
        share = max(slots * end // count - slots * start // count, 1)
        memories.append(model.compress(cut_tokens(tokens, start, end), slots=share, even=even))
        yield
    return model.compress(Memory.join(memories), slots=slots, even=even) if len(memories) > 1 else memories[0]
