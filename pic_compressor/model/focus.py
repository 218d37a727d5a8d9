"""Finds the parts of long memories that a question needs, by the attention of a few of the decoder's own heads.

The question passes through the decoder alone, as far as the deepest of those heads. Its queries then meet that head's
keys from the whole memory, all as if from one distance: no part is favoured for where it lies, and no window limits
the length. With a(t, x) the heads' mean attention from the question's token t to the text around x,

    score(x) = Σ_t log(a(t, x) + FLOOR)

so a place scores well where many of the question's tokens look, and a token that looks everywhere changes nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .attention.packing import Packing, batches
from .attention.rotation import Rotation
from .decoder.insertions import Memories, Placement, for_each_row
from .decoder.passes import Pass
from .decoder.reader import Reader
from .inputs.layout import QUESTION_LEAD, Content
from .memory.memory import Memory, Routes
from .memory.quantization import from_codes

Heads = Sequence[Sequence[int]]  # each as (layer, query head)

# Lengths count the text's tokens, so that they mean the same at every ratio.
LONG_TOKENS = 512  # up to this many, memories are read whole
BIN_TOKENS = 8  # the grain at which places are scored
WIDTHS = (64, 208)  # "around x": about a sentence, and about a paragraph. Their scores add up
EXCERPT_TOKENS = 112
MAX_EXCERPTS = 3
MARGIN = 3.0  # a place is read if its score is within this of the best
SLACK_TOKENS = 32
FLOOR = 0.1
DISTANCE = 128  # positions between a query and every key
ROW_SLOTS = 64  # of an embeddings memory, which has keys only once it is read
BATCH_TOKENS = 1024
STEP_QUERIES = 64  # that meet the keys at a time


class Span(NamedTuple):
    """The characters `start` to `end` of a memory's text. `memory` counts the context's memories, from 0."""

    memory: int
    start: int
    end: int


@dataclass(frozen=True)
class Focus:
    """What is read for one question: the `context`, with its long memories cut down, and their `spans`."""

    context: list[Content]
    spans: list[Span]


class Finder:
    """The keys that `heads` have in some memories, end to end, each with the bin of the text that it stands for."""

    def __init__(self, reader: Reader, heads: Heads, memories: Sequence[Memory]) -> None:
        depth, width = len(reader.stack.layers), reader.model.config.num_attention_heads
        if not all(len(own) == 2 and own[0] in range(depth) and own[1] in range(width) for own in heads):
            raise ValueError(f"focus_heads must be [layer, head] pairs below [{depth}, {width}], not {heads}.")
        if reader.stack.sliding and any(memory.carrier == "kv" for memory in memories):
            raise ValueError("A kv memory for sliding layers cannot be read in parts: pass focus=False.")
        self.reader, self.heads, self.memories = reader, heads, memories
        self.firsts = list(accumulate((memory.num_tokens for memory in memories), initial=0))
        self.size = math.ceil(self.firsts[-1] / BIN_TOKENS)
        keys: list[list[Tensor]] = [[] for _ in heads]
        bins: list[list[Tensor]] = [[] for _ in heads]
        for memory, first in zip(memories, self.firsts, strict=False):
            for at, (own, slots) in enumerate(_keys(reader, heads, memory.to(reader.model.device))):
                keys[at].append(own.float())
                bins[at].append((first + (2 * slots + 1) * memory.num_tokens // (2 * len(memory))) // BIN_TOKENS)
        self.keys, self.bins = [torch.cat(own) for own in keys], [torch.cat(own) for own in bins]

    def queries(self, questions: Sequence[list[int]]) -> list[Tensor]:
        """Each question's, as (heads, tokens, head size)."""
        reader, lead = self.reader, self.reader.layout.ids(QUESTION_LEAD)
        rows = [reader.embed(reader.tensor(lead + question)) for question in questions]
        return [own[:, len(lead) :] for own in _read(reader, self.heads, rows, as_queries=True)]

    def attention(self, queries: Tensor) -> Iterator[Tensor]:
        """(tokens, bins) for each head in turn."""
        for own, keys, bins in zip(queries, self.keys, self.bins, strict=True):
            yield own.new_zeros(len(own), self.size).index_add_(1, bins, (own @ keys.T).softmax(dim=1))

    def scores(self, queries: Tensor) -> Tensor:
        """(bins,), for one question."""
        scores = queries.new_zeros(self.size)
        for step in queries.split(STEP_QUERIES, dim=1):
            attention = sum(self.attention(step), start=scores.new_zeros(())) / len(self.heads)
            for width in WIDTHS:
                scores += (_around(attention, width) + FLOOR).log().sum(dim=0)
        return scores

    def runs(self, queries: Tensor) -> list[list[slice]]:
        """For each memory, the runs of slots to read, in the text's order."""
        places, each = _best_places(self.scores(queries).cpu()), []
        for memory, first in zip(self.memories, self.firsts, strict=False):
            ratio = memory.num_tokens / len(memory)
            runs = [slice(math.floor((low - first) / ratio), math.ceil((high - first) / ratio)) for low, high in places]
            each.append(_merged(runs, len(memory)))
        return each


def is_long(heads: Heads | None, parts: Sequence[Content]) -> bool:
    """Whether there is a choice to make among the memories in `parts`."""
    return bool(heads) and sum(part.num_tokens for part in parts if isinstance(part, Memory)) > LONG_TOKENS


@torch.no_grad()
def choose(
    reader: Reader, heads: Heads | None, memories: Sequence[Memory], questions: Sequence[list[int]]
) -> list[list[list[slice]]]:
    """For each question and memory, the runs of slots to read. Without heads, or of short memories, that is all."""
    if not heads or not is_long(heads, memories):
        return [[[slice(0, len(memory))] for memory in memories] for _ in questions]
    identity = reader.name, reader.fingerprint
    for memory in memories:
        memory.check_decoder(*identity)
    reader.check([[reader.layout.sink]] * len(questions), list(map(len, questions)))
    finder = Finder(reader, heads, memories)
    return [finder.runs(own) for own in finder.queries(questions)]


def focus_contexts(
    reader: Reader, heads: Heads | None, parts: Sequence[Content], questions: Sequence[str]
) -> list[Focus]:
    """What each question reads of `parts`. Texts among them stay as they are."""
    memories, found = [part for part in parts if isinstance(part, Memory)], []
    for chosen in choose(reader, heads, memories, [_words(reader, reader.layout.question(q)) for q in questions]):
        pieces = (excerpt(memory, runs) for memory, runs in zip(memories, chosen, strict=True))
        context = [next(pieces) if isinstance(part, Memory) else part for part in parts]
        spans = [Span(at, *own) for at, runs in enumerate(chosen) for own in _characters(memories[at], runs)]
        found.append(Focus([part for part in context if part is not None], spans))
    return found


def focus_rows(
    reader: Reader, heads: Heads | None, inputs: Tensor | None, mask: Tensor | None, memory: Memories, focus: bool | str
) -> Memories:
    """`generate`'s memories, cut down to what the question `focus` needs, or else what each row's prompt needs."""
    if inputs is None:
        return memory
    if isinstance(focus, str):
        prompts = [reader.layout.question(focus)] * len(inputs)
    elif inputs.is_floating_point():
        raise ValueError("focus=True takes its question from input_ids. With inputs_embeds, give the question itself.")
    else:
        prompts = [row.tolist() if mask is None else row[mask[at].bool()].tolist() for at, row in enumerate(inputs)]
    rows: list[Memory | Placement | None] = []
    for prompt, given in zip(prompts, for_each_row(memory, len(prompts)), strict=True):
        placed = given.memories if isinstance(given, Placement) else [(0, given)] if isinstance(given, Memory) else []
        if not is_long(heads, memories := [own for _, own in placed]):
            rows.append(given)
            continue
        (chosen,) = choose(reader, heads, memories, [_words(reader, prompt)])
        kept = [(at, cut) for (at, own), runs in zip(placed, chosen, strict=True) if (cut := excerpt(own, runs))]
        rows.append(Placement(kept) if isinstance(given, Placement) else kept[0][1])
    return rows


def _words(reader: Reader, prompt: list[int]) -> list[int]:
    """The prompt without the chat template's opening and ending."""
    sink, ending = reader.layout.sink, reader.layout.turn_end
    start = len(sink) if prompt[: len(sink)] == sink else 0
    stop = len(prompt) - len(ending) if prompt[len(prompt) - len(ending) :] == ending else len(prompt)
    if start >= stop:
        raise ValueError("The prompt is empty, so there is no question to focus on.")
    return prompt[start:stop]


def excerpt(memory: Memory, runs: Sequence[slice]) -> Memory | None:
    """Those runs of slots as a memory of their own."""
    if runs == [slice(0, len(memory))]:
        return memory
    return Memory.join([_cut(memory, run) for run in runs]) if runs else None


def _cut(memory: Memory, run: slice) -> Memory:
    """Cells lie in the text's order, but unevenly: those of n slots may have more than n places, and are drawn in."""
    spans, routes, levels = memory.spans[run], memory.routes, memory.levels
    if routes is not None:
        places = routes.places[..., run]
        low, high = places.aminmax()
        scale = ((len(spans) - 0.5) / (high - low)).clamp(max=1)
        places = (places - (low + high) / 2) * scale + (len(spans) - 1) / 2
        routes = Routes(routes.owners[..., run], places, routes.scores[..., run])
    return replace(
        memory,
        slots=memory.slots[..., run, :],
        salience=memory.salience[run],
        spans=[(start - spans[0][0], end - spans[0][0]) for start, end in spans],
        num_tokens=math.ceil(len(spans) * memory.num_tokens / len(memory)),
        routes=routes,
        levels=levels and replace(levels, peaks=levels.peaks[..., run, :]),
    )


def _characters(memory: Memory, runs: Sequence[slice]) -> list[tuple[int, int]]:
    """Those that the runs' cells stand for. A place tells its token only roughly, so they reach a little further."""
    if memory.routes is not None:
        slack = SLACK_TOKENS * len(memory) / memory.num_tokens
        places = (memory.routes.places[..., run].aminmax() for run in runs)
        runs = [
            slice(min(run.start, round(float(low) - slack)), max(run.stop, round(float(high) + slack) + 1))
            for run, (low, high) in zip(runs, places, strict=True)
        ]
    return [(memory.spans[run.start][0], memory.spans[run.stop - 1][1]) for run in _merged(runs, len(memory))]


def _merged(runs: Sequence[slice], length: int) -> list[slice]:
    """What lies within `length` of each run, in order, with those that touch as one."""
    merged: list[slice] = []
    for start, stop in sorted((max(run.start, 0), min(run.stop, length)) for run in runs):
        if start >= stop:
            continue
        if merged and start <= merged[-1].stop:
            merged[-1] = slice(merged[-1].start, max(stop, merged[-1].stop))
        else:
            merged.append(slice(start, stop))
    return merged


def _best_places(scores: Tensor) -> list[tuple[int, int]]:
    """The tokens around the highest peaks."""
    least, reach = scores.max() - MARGIN, EXCERPT_TOKENS // BIN_TOKENS // 2
    places: list[tuple[int, int]] = []
    while len(places) < MAX_EXCERPTS and scores.max() >= least:
        peak = int(scores.argmax())
        start = max(min(peak - reach, len(scores) - 2 * reach - 1), 0)
        places.append((start * BIN_TOKENS, (start + 2 * reach + 1) * BIN_TOKENS))
        scores[max(peak - reach, 0) : peak + reach + 1] = -torch.inf
    return places


def _around(attention: Tensor, tokens: int) -> Tensor:
    """Each bin with its neighbours, which count the less the further they lie."""
    reach = tokens // BIN_TOKENS // 2
    weights = torch.hann_window(2 * reach + 3, periodic=False, device=attention.device)[1:-1]
    return F.conv1d(attention[:, None], weights[None, None], padding=reach)[:, 0]


def _keys(reader: Reader, heads: Heads, memory: Memory) -> Iterator[tuple[Tensor, Tensor]]:
    """For each head, its keys, (cells, head size), and the slot that holds each."""
    if memory.carrier == "embeddings":
        keys = torch.cat(_read(reader, heads, memory.embeddings.split(ROW_SLOTS), as_queries=False), dim=1)
        yield from ((own, torch.arange(len(memory), device=own.device)) for own in keys)
        return
    owners = memory.full_routes().owners
    kv_heads = owners.shape[1]
    group = reader.model.config.num_attention_heads // kv_heads
    for layer, head in heads:
        owner = layer * kv_heads + head // group
        cells = (owners == owner).nonzero(as_tuple=True)
        keys = memory.slots[:, 0][cells]
        if levels := memory.levels:
            means, spreads = levels.frames[owner, :, 0]
            keys = means + spreads * from_codes(keys, levels.steps[:, 0][cells], levels.bits)
        yield keys, cells[2]


def _read(reader: Reader, heads: Heads, rows: Sequence[Tensor], as_queries: bool) -> list[Tensor]:
    """Each row of embeddings read alone, after the sink: the heads' keys, as a memory would hold them, or their
    queries, scaled and turned by `DISTANCE`. Each row's are (heads, tokens, head size).
    """
    reader.refresh()
    layers = reader.stack.layers[: max(layer for layer, _ in heads) + 1]
    found: list[list[Tensor]] = [[] for _ in heads]

    def observe(index: int, hidden: Tensor, inputs: Tensor) -> None:
        if not (own := [(at, head) for at, (layer, head) in enumerate(heads) if layer == index]):
            return
        layer = layers[index]
        turn = Rotation.by(reader.tensor([DISTANCE if as_queries else 0]), layer.frequencies, layer.rotary_gain)
        _, query, key, _ = layer.begin(hidden.to(layer.device), turn)
        query, key = query.to(hidden.device), key.to(hidden.device)
        group = query.shape[1] // key.shape[1]
        for at, head in own:
            found[at].append(query[:, head].float() * layer.scale if as_queries else key[:, head // group])

    lengths = list(map(len, rows))
    for batch in batches(lengths, BATCH_TOKENS):
        cache = reader.open([()] * len(rows[batch]))
        reader.start_with_sink(cache)
        offsets = reader.tensor(list(chain.from_iterable(map(range, lengths[batch]))))
        run = Pass(cache, Packing(lengths[batch], offsets.device), len(reader.layout.sink) + offsets)
        reader.run(run, torch.cat(list(rows[batch])).to(reader.model.dtype), offsets[:0], observe, depth=len(layers))
    return list(torch.stack([torch.cat(own) for own in found]).split(lengths, dim=1))
