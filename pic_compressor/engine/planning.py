"""Decides what of a prompt comes from the cache, and what becomes memory so that the rest has room."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..model.inputs.segments import count_slots
from ..model.modeling_pic import PicCompressorModel
from .blocks import Block, Prompt, Role, merge
from .contents import ContentCache
from .spans import Span

SLICE_TOKENS = 256  # that are read between two steps of the running replies
MIN_PART_TOKENS = 64  # a shorter one takes in the next block, of whatever kind, since each costs a pass
MIN_COMPRESSED_TOKENS = 16  # a shorter part of the latest turns, such as their markup, is compressed last
REPLY_SHARE = 1 / 4  # of the window, that is kept free for a reply of unknown length
RECENT_SHARE = 1 / 4  # of the room, in which the latest turns count as part of the last message
MIN_SHARE_SLOTS = 192  # with less of the cache for each conversation, compressing would cost more than it saves
ROUNDED_SLOT_BYTES = 1.2  # for each number of a slot in 8 bits, with its scales and routes

# What is compressed to which ratio, in order, until there is room: (role, whether exact content is too, ratio).
CACHE_STEPS = [(Role.EARLIER, False, 4), (Role.EARLIER, True, 4), (Role.EARLIER, False, 16), (Role.EARLIER, True, 16)]
WINDOW_STEPS = [
    *CACHE_STEPS[:2],
    (Role.LATEST, False, 4),
    *CACHE_STEPS[2:],
    (Role.LATEST, True, 4),
    (Role.LATEST, False, 16),
    (Role.LATEST, True, 16),
    (Role.EARLIER, True, 64),
    (Role.LATEST, True, 64),
]
LAST_STEPS = [(Role.RESULT, True, ratio) for ratio in (4, 16, 64)]  # only where the request would otherwise fail


class PromptTooLong(ValueError):
    """Clients look for the words that open its message."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The prompt is too long: {reason}.")


@dataclass(eq=False)
class Part:
    """A block that is to take `slots` positions, and what the cache has of it.

    One that `is_tied` goes on with the code, table or JSON of the part before it, and shares that part's fate.
    """

    block: Block
    slots: int
    span: Span | None = None
    is_tied: bool = False

    @property
    def is_text(self) -> bool:
        return not self.block.is_piece and self.slots == self.block.num_tokens


@dataclass(frozen=True)
class Plan:
    """`is_rounded` if the conversation is past its share of the cache, and is kept there in 8 bits."""

    parts: list[Part]
    is_rounded: bool = False

    @property
    def positions(self) -> int:
        return sum(part.slots for part in self.parts)


def fit(prompt: Prompt, window: int, max_tokens: int | None) -> list[Part]:
    """The prompt's parts, with nothing cached, in sizes that leave room for a reply. Raises `PromptTooLong`."""
    parts = _parts(prompt, [])
    _fit_window(parts, prompt, window, max_tokens)
    return parts


def plan(model: PicCompressorModel, prompt: Prompt, cache: ContentCache, max_tokens: int | None) -> Plan:
    window, architecture = model.window, model.reader.architecture
    # Such layers go on only from a part's end, and templates write the reply's opening otherwise in the next turn.
    ends_apart = bool(architecture.sliding or architecture.recurrent)
    system = sum(block.slots for block in prompt.blocks if block.role == Role.SYSTEM)
    rest, share = sum(block.slots for block in prompt.blocks) - system, math.inf
    if prompt.may_compress and prompt.conversation is not None:
        share = cache.share(prompt.conversation, system, rest)
    rounded_share = share * model.reader.cell_dtype.itemsize / ROUNDED_SLOT_BYTES
    is_rounded = rest > share and rounded_share >= MIN_SHARE_SLOTS
    kept = sum(block.slots for block in prompt.blocks if block.role > Role.LATEST)
    is_roomy = not is_rounded and system + rest <= _window_room(window, kept, max_tokens)
    parts = _parts(prompt, cache.prefix(prompt.content[:-1], faithful=is_roomy or not prompt.may_compress), ends_apart)
    for at, part in enumerate(parts):
        if part.block.role > Role.RESULT and part.slots < part.block.slots:  # an edit has made an old turn the last
            length = sum(len(earlier.block.content) for earlier in parts[:at])
            parts = _parts(prompt, cache.prefix(prompt.content[:length], faithful=False), ends_apart)
            break
    _fit_window(parts, prompt, window, max_tokens)
    if is_rounded:
        _compress(parts, CACHE_STEPS, system + rounded_share, RECENT_SHARE * rounded_share)
    return Plan(parts, is_rounded)


def _window_room(window: int, kept: int, max_tokens: int | None) -> float:
    """The positions that a prompt may take, of which `kept` stay text in any case."""
    return window - max(min(max_tokens or math.inf, REPLY_SHARE * (window - kept)), 1)


def _fit_window(parts: list[Part], prompt: Prompt, window: int, max_tokens: int | None) -> None:
    def above(role: Role) -> int:
        return sum(part.slots for part in parts if part.block.role > role)

    if prompt.may_compress:
        if above(Role.LATEST) >= window - 1:
            results = [part for part in parts if part.block.role == Role.RESULT]
            _compress(results, LAST_STEPS, (window - above(Role.RESULT)) / 2, recent=0)
        room = _window_room(window, above(Role.LATEST), max_tokens)
        _compress(parts, WINDOW_STEPS, room, RECENT_SHARE * room)
        _compress(parts, LAST_STEPS, window - 1, recent=0, smallest=1)
    if (needed := sum(part.slots for part in parts)) >= window:
        how = "even with all but its instructions compressed" if prompt.may_compress else "as text"
        raise PromptTooLong(f"it needs {needed:,} positions {how}, and the decoder's window holds {window:,}")


def _compress(
    parts: list[Part],
    steps: Sequence[tuple[Role, bool, int]],
    room: float,
    recent: float,
    smallest: int = MIN_COMPRESSED_TOKENS,
) -> None:
    """Take `steps`, each from the oldest part on, until the parts fit `room`. The last `recent` tokens are LATEST."""
    excess = sum(part.slots for part in parts) - room
    if excess <= 0:
        return
    groups: list[list[Part]] = []
    for part in parts:
        if part.is_tied and groups:
            groups[-1].append(part)
        else:
            groups.append([part])
    sizes = [sum(part.block.num_tokens for part in group) for group in groups]
    from_here = list(accumulate(reversed(sizes)))[::-1]
    for highest_role, takes_exact, ratio in steps:
        for group, size, tokens_left in zip(groups, sizes, from_here, strict=True):
            role = max(Role.LATEST if tokens_left <= recent else Role.EARLIER, *(part.block.role for part in group))
            is_exact = any(part.block.is_exact for part in group)
            if role > highest_role or (is_exact and not takes_exact) or (role != Role.EARLIER and size < smallest):
                continue
            for part in group:
                if part.block.is_piece or part.block.tokens.text.strip():
                    slots = min(part.slots, count_slots(part.block.num_tokens, ratio, None))
                    excess, part.slots = excess - (part.slots - slots), slots
            if excess <= 0:
                return


def _parts(prompt: Prompt, spans: list[Span], ends_apart: bool = False) -> list[Part]:
    """A part for each cached span, and then the rest of the prompt in slices."""
    blocks = prompt.blocks
    edges = list(accumulate((len(block.content) for block in blocks), initial=0))

    def between(start: int, end: int) -> Iterator[Block]:
        for at in range(bisect_right(edges, start) - 1, len(blocks)):
            if edges[at] >= end:
                return
            yield blocks[at].cut(max(start - edges[at], 0), min(end, edges[at + 1]) - edges[at])

    def is_tied(start: int) -> bool:
        at = bisect_right(edges, start) - 1
        return start > edges[at] and blocks[at].is_exact

    parts, done = [], 0
    for span in spans:
        block = merge(list(between(done, done + len(span.content))))
        parts.append(Part(block, len(span.memory), span, is_tied(done)))
        done += len(span.content)
    runs = list(_slices(between(done, edges[-1])))
    if ends_apart and len(runs[-1]) > 1:
        runs.append([runs[-1].pop()])
    for run in runs:
        block = merge(run)
        parts.append(Part(block, block.slots, is_tied=is_tied(done)))
        done += len(block.content)
    return parts


def _slices(blocks: Iterator[Block]) -> Iterator[list[Block]]:
    run = [next(blocks)]
    size = run[0].num_tokens
    for block in blocks:
        is_alike = (block.role, block.is_exact) == (run[-1].role, run[-1].is_exact)
        is_short = size < MIN_PART_TOKENS and (run[0].role != Role.SYSTEM or block.num_tokens < MIN_PART_TOKENS)
        is_short |= block.role == Role.INSTRUCTION and run[-1].role == Role.RESULT
        fits = size + block.num_tokens <= SLICE_TOKENS
        if block.is_piece or run[-1].is_piece or not (fits and (is_alike or is_short)):
            yield run
            run, size = [], 0
        run.append(block)
        size += block.num_tokens
    yield run
