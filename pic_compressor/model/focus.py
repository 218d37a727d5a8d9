"""Finds the parts of long memories that a question needs, by the attention of a few of the decoder's own heads.

The question passes through the decoder alone, as far as the deepest of those heads. Its queries then meet that head's
keys from the whole memory, all as if from one distance: no part is favoured for where it lies, and no window limits
the length. With a(t, x) the heads' mean attention from the question's token t to the text around x,

    score(x) = Σ_t log(a(t, x) + FLOOR)

so a place scores well where many of the question's tokens look, and a token that looks everywhere changes nothing.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.nn import functional as F

from .attention.packing import Packing, batches
from .decoder.insertions import Memories, Placement, for_each_row
from .decoder.passes import Pass
from .decoder.reader import Reader
from .excerpts import Focus, Place, count_tokens, cut_context, excerpt, memories_in, slot_runs
from .inputs.layout import QUESTION_LEAD, Content
from .memory.memory import Memory
from .memory.quantization import from_codes
from .question_kinds import needs_everything

Heads = Sequence[Sequence[int]]  # each as (layer, query head)

# Lengths count the text's tokens, so that they mean the same at every ratio.
LONG_TOKENS = 512  # up to this many, memories are read whole
BIN_TOKENS = 8  # the grain at which places are scored
WIDTHS = (64, 208)  # "around x": about a sentence, and about a paragraph. Their scores add up
EXCERPT_TOKENS = 112
OVERLAP_TOKENS = 32
MAX_EXCERPTS = 10
MARGIN = 3.0  # a place is read if its score is within this of the best
FLOOR = 0.1
DISTANCE = 128  # positions between a query and every key
ROW_SLOTS = 64  # of an embeddings memory, which has keys only once it is read
BATCH_TOKENS = 1024
STEP_QUERIES = 64  # that meet the keys at a time


class Finder:
    """The keys that `heads` have in some memories, end to end, each with the bin of the text that it stands for."""

    def __init__(self, reader: Reader, heads: Heads, memories: Sequence[Memory]) -> None:
        usable = {tuple(head) for head in usable_heads(reader, memories[0].carrier)}
        if not all(tuple(head) in usable for head in heads):
            raise ValueError(f"focus_heads must be [layer, head] pairs of the decoder's full attention, not {heads}.")
        self.reader, self.heads, self.memories = reader, heads, memories
        self.firsts = list(accumulate((memory.num_tokens for memory in memories), initial=0))
        self.size = math.ceil(self.firsts[-1] / BIN_TOKENS)
        keys: list[list[Tensor]] = [[] for _ in heads]
        bins: list[list[Tensor]] = [[] for _ in heads]
        for memory, first in zip(memories, self.firsts, strict=False):
            for at, (head_keys, slots) in enumerate(_keys(reader, heads, memory.to(reader.decoder.device))):
                keys[at].append(head_keys.float())
                bins[at].append((first + (2 * slots + 1) * memory.num_tokens // (2 * len(memory))) // BIN_TOKENS)
        self.keys, self.bins = list(map(torch.cat, keys)), list(map(torch.cat, bins))

    def queries(self, questions: Sequence[list[int]]) -> list[Tensor]:
        """Each question's, as (heads, tokens, head size)."""
        reader, lead = self.reader, self.reader.layout.ids(QUESTION_LEAD)
        rows = [reader.embed(reader.tensor(lead + question)) for question in questions]
        return [queries[:, len(lead) :] for queries in _read(reader, self.heads, rows, as_queries=True)]

    def attention(self, queries: Tensor) -> Iterator[Tensor]:
        """(tokens, bins) for each head in turn."""
        for asking, keys, bins in zip(queries, self.keys, self.bins, strict=True):
            yield asking.new_zeros(len(asking), self.size).index_add_(
                1, bins, (asking[:, : keys.shape[1]] @ keys.T).softmax(dim=1)
            )

    def scores(self, queries: Tensor) -> Tensor:
        """(bins,), for one question."""
        scores = queries.new_zeros(self.size)
        for step in queries.split(STEP_QUERIES, dim=1):
            attention = sum(self.attention(step), start=scores.new_zeros(())) / len(self.heads)
            for width in WIDTHS:
                scores += (_around(attention, width) + FLOOR).log().sum(dim=0)
        return scores


def usable_heads(reader: Reader, carrier: str) -> list[tuple[int, int]]:
    """Those whose keys a memory holds from all over its text. With absolute positions there is no one distance."""
    layers = reader.architecture.attention.values() if reader.can_move else ()
    return [(x.index, head) for x in layers if carrier != "kv" or not x.window for head in range(x.heads)]


def is_long(heads: Heads | None, parts: Sequence[Content]) -> bool:
    """Whether there is a choice to make among the memories in `parts`."""
    return bool(heads) and count_tokens(parts) > LONG_TOKENS


@torch.no_grad()
def score_places(
    reader: Reader, heads: Heads, memories: Sequence[Memory], prompts: Sequence[list[int]]
) -> list[Tensor]:
    """For each prompt, the score of every bin of the memories' texts."""
    questions = [_words(reader, prompt) for prompt in prompts]
    reader.check_memories(memories)
    reader.check([[reader.layout.sink]] * len(questions), list(map(len, questions)))
    finder = Finder(reader, heads, memories)
    return [finder.scores(queries).cpu() for queries in finder.queries(questions)]


def peaks(scores: Tensor, count: int) -> list[Place]:
    """The excerpts around the `count` highest peaks, the best first."""
    scores, reach = scores.clone(), EXCERPT_TOKENS // BIN_TOKENS // 2
    places: list[Place] = []
    while len(places) < count and scores.max() > -torch.inf:
        peak = int(scores.argmax())
        start = max(min(peak - reach, len(scores) - 2 * reach - 1), 0)
        places.append(Place(start * BIN_TOKENS, (start + 2 * reach + 1) * BIN_TOKENS, float(scores[peak])))
        scores[max(peak - reach, 0) : peak + reach + 1] = -torch.inf
    return places


def best_places(scores: Tensor) -> list[Place]:
    """The best excerpt, and its rivals."""
    places = peaks(scores, MAX_EXCERPTS)
    return [place for place in places if place.score >= places[0].score - MARGIN]


def all_places(scores: Tensor) -> list[Place]:
    """Overlapping excerpts that cover the texts, in order. Each has the score of its best bin."""
    width, step = EXCERPT_TOKENS // BIN_TOKENS + 1, (EXCERPT_TOKENS - OVERLAP_TOKENS) // BIN_TOKENS + 1
    starts = [*range(0, len(scores) - width, step), max(len(scores) - width, 0)]
    return [Place(at * BIN_TOKENS, (at + width) * BIN_TOKENS, float(scores[at : at + width].max())) for at in starts]


def focus_contexts(
    reader: Reader, heads: Heads | None, parts: Sequence[Content], questions: Sequence[str]
) -> list[Focus]:
    """What each question reads of `parts` at first. That is all of short memories, and for a question about all."""
    prompts = list(map(reader.layout.question, questions))
    everything = cut_context(parts, [Place(0, count_tokens(parts) + 1)])
    if not heads or not is_long(heads, parts):
        return [everything] * len(questions)
    found = zip(questions, score_places(reader, heads, memories_in(parts), prompts), strict=True)
    return [everything if needs_everything(text) else cut_context(parts, best_places(scores)) for text, scores in found]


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
        memories = [part for _, part in placed]
        if not heads or not is_long(heads, memories) or needs_everything(reader.layout.text(_words(reader, prompt))):
            rows.append(given)
            continue
        (scores,) = score_places(reader, heads, memories, [prompt])
        chosen = slot_runs(memories, best_places(scores))
        kept = [(at, cut) for (at, part), runs in zip(placed, chosen, strict=True) if (cut := excerpt(part, runs))]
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


def _around(attention: Tensor, tokens: int) -> Tensor:
    """Each bin with its neighbours, which count the less the further they lie."""
    reach = tokens // BIN_TOKENS // 2
    weights = torch.hann_window(2 * reach + 3, periodic=False, device=attention.device)[1:-1]
    return F.conv1d(attention[:, None], weights[None, None], padding=reach)[:, 0]


def _keys(reader: Reader, heads: Heads, memory: Memory) -> Iterator[tuple[Tensor, Tensor]]:
    """For each head, its keys, (cells, head size), and the slot that holds each."""
    if memory.carrier == "embeddings":
        rows = _read(reader, heads, memory.embeddings.split(ROW_SLOTS), as_queries=False)
        yield from ((keys, torch.arange(len(memory), device=keys.device)) for keys in torch.cat(rows, dim=1))
        return
    owners, compressed = memory.full_routes().owners, [x.cache_index for x in reader.architecture.compressed]
    for index, head in heads:
        layer = reader.architecture.attention[index]
        owner = compressed.index(layer.cache_index) * layer.kv_heads + head // layer.group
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
    layers, sink = reader.architecture.attention, reader.layout.sink
    size, depth = max(layer.head_size for layer in layers.values()), 1 + max(index for index, _ in heads)
    lengths, found = list(map(len, rows)), []
    for batch in batches(lengths, BATCH_TOKENS):
        cache, queries = reader.prefill([[sink]] * len(rows[batch])), dict[int, Tensor]()
        positions = len(sink) + reader.tensor(list(chain.from_iterable(map(range, lengths[batch]))))
        packing = Packing(lengths[batch], positions.device)
        forward = Pass(cache, packing, positions, wanted=positions[:0], depth=depth, queries=queries)
        reader.run(forward, torch.cat(list(rows[batch])))
        states = []
        for index, head in heads:
            layer = layers[index]
            if as_queries:
                turned = layer.rotary.by(DISTANCE - positions)(layer.scale * queries[index][:, head].float())
            else:
                keys = cache.layers[layer.cache_index].keys[:, head // layer.group, len(sink) :].to(positions.device)
                turned = layer.rotary.by(-positions)(packing.pack(keys).to(layer.device))
            states.append(turned.to(positions.device))
        found.append(torch.stack([F.pad(x, (0, size - x.shape[1])) for x in states]))
    return list(torch.cat(found, dim=1).split(lengths, dim=1))
