"""The `selected` form of kv memory: the cells that matter are kept, in whichever heads read them.

A cell is one token's key and value in one head of one layer. A few heads look facts up and copy them, and need nearly
every token; most need almost none. So a segment's cells all compete for its slots, each of which holds as many cells
as one token has.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..attention.architecture import AttentionLayer
from ..attention.transfers import send, sort_into_runs
from ..configuration_pic import PicCompressorConfig
from ..decoder.passes import Observer
from ..decoder.reader import Reader
from ..inputs.segments import Segment
from ..memory.memory import Memory, Routes, same_decoder
from ..memory.shrinking import Corrector
from .base import SHALLOW_LAYERS, Writer, count_layers
from .batch import RMS_EPSILON, SegmentBatch, unit_rms
from .draft import Written
from .gates import candidate_slots, choose
from .oracle import Oracle
from .segment_states import SegmentStates
from .value_fit import ValueFit

FEATURES = 5
EVEN_STRENGTH = 1.5  # even heads lose more, and are corrected further


class SelectedWriter(Writer):
    def __init__(self, config: PicCompressorConfig, source: Reader, target: Reader) -> None:
        super().__init__(config, source, target, count_layers(config, source, SHALLOW_LAYERS))
        layers = source.architecture.compressed
        heads = layers[0].kv_heads, layers[0].head_size
        sizes = source.config.hidden_size, len(layers), *heads, 2 * config.correction_rank
        self.selector = Selector(*sizes)
        self.picture_selector = Selector(*sizes) if source.layout.vision else None

    @property
    def is_soft(self) -> bool:
        """In training a memory holds candidates under gates, and not only the cells that are kept."""
        return self.training and torch.is_grad_enabled()

    def width(self, segment: Segment) -> int:
        return candidate_slots(len(segment.ids), segment.slots) if self.is_soft else segment.slots

    def corrector(self, memory: Memory) -> Corrector | None:
        """Corrections belong to one decoder's heads, so another decoder's memory shrinks without them."""
        return self.selector.correct_further if same_decoder(memory.fingerprint, self.target.fingerprint) else None

    def forward(self, batch: SegmentBatch) -> Written:
        selector: Any = self.selector if batch.picture is None else self.picture_selector
        compressed, sliding = self.reader.architecture.compressed, self.reader.architecture.sliding
        token_codes: list[Tensor] = []
        layers, heads = selector.head_score.shape
        cache = self.read_segments(batch, observe=selector.token_encoder(compressed, token_codes))
        states = SegmentStates(cache, batch, self.sink_width)
        fits_values = batch.even and self.config.fit_values and batch.picture is None and not self.is_soft
        value_fit = ValueFit(self.reader, batch, cache) if fits_values else None
        codes = torch.stack(token_codes) + selector.memory_codes(batch, self.read_memory_tokens(batch, cache))
        scores = self.exact_scores(batch) if batch.is_exact else selector.scores(batch, codes[..., :heads])
        kept, gates = choose(batch, scores, self.is_soft)
        count = layers * heads * sum(map(self.width, batch.segments))
        tokens, owners = kept.nonzero_static(size=count).unbind(1)  # in the text's order

        rows = batch.segment_of_token
        ratios = torch.tensor([len(segment.ids) / segment.slots for segment in batch.segments], dtype=scores.dtype)
        ratios = send(ratios, rows.device)[rows]
        strengths = strength(ratios) * (EVEN_STRENGTH if batch.even else 1)
        cells = selector.cells(states, compressed, codes[..., heads:], strengths, tokens, owners)
        in_segment = (batch.offsets + 0.5) / ratios - 0.5
        if value_fit:
            cells = cells + value_fit.changes(cells, owners, in_segment[tokens])
        recent = torch.stack([states.take_all(layer) for layer in sliding]) if sliding else None

        def deal(numbers: Tensor) -> Tensor:
            """Cells fill the (layers, heads, slots) pool in turn. Only `routes` says which head each belongs to."""
            return numbers.unflatten(0, (-1, layers, heads)).movedim(0, 2)

        places = (batch.first_slots[rows] + in_segment)[tokens]
        kept_gates = None if gates is None else deal(gates[tokens, owners])
        routes = Routes(deal(owners).short(), deal(places), deal(scores.detach()[tokens, owners]).half(), kept_gates)
        return Written(deal(cells).permute(0, 3, 1, 2, 4), routes, recent, states.recurrent)

    def exact_scores(self, batch: SegmentBatch) -> Tensor:
        """(tokens, layers × heads), from the oracle. Each segment's are centred, as the selector's are."""
        if batch.picture is not None:
            raise ValueError('method="exact" has the decoder repeat a text, so it takes no image.')
        oracle = Oracle(self.reader)
        if max(batch.tokens.lengths) > oracle.longest:
            raise ValueError(f'method="exact" reads a segment twice, so segment_size can be at most {oracle.longest}.')
        worths = [oracle(segment.ids.tolist())[1] for segment in batch.segments]
        return torch.cat([(worth - worth.mean()).transpose(0, 1).flatten(1) for worth in worths])


def token_features(batch: SegmentBatch) -> Tensor:
    """(tokens, FEATURES): the salience of a token and of its neighbours, and its nearness to the segment's ends."""
    salience = (batch.salience - 5) / 4
    padded = F.pad(batch.tokens.pad(salience), (1, 1))
    before, after = batch.tokens.pack(padded[:, :-2]), batch.tokens.pack(padded[:, 2:])
    to_end = batch.segment_lengths[batch.slot_of_token] - 1 - batch.offsets
    return torch.stack([salience, before, after, (-to_end / 4).exp(), (-batch.offsets / 2).exp()], dim=1)


def strength(ratios: Tensor) -> Tensor:
    """Corrections grow with the ratio, from nothing where every cell is kept."""
    return ratios.log2() / 2


def sizes(cells: Tensor) -> Tensor:
    """For cells (..., 2, head size): 1 for the key, and the value's root mean square."""
    return F.pad(cells[..., 1, :].square().mean(dim=-1, keepdim=True).sqrt(), (1, 0), value=1.0)[..., None]


class Selector(nn.Module):
    """Scores every cell, keeps each segment's best, and corrects them. With x a layer's normalised input, m the last
    state of the block's memory token, and f the token's features:

        score = b + a·f + centred(w·rms(x) + u·rms(m))
        cell  = state + log4(ratio) · (scale · state + size · (U (D rms(x) + E rms(m)) + shift))

    `size` is a value's root mean square, which differs a hundredfold between layers, and 1 for a key. Centring over
    the segment leaves a head's share to b alone: through w, every step of training would jolt it.
    """

    def __init__(self, hidden: int, layers: int, heads: int, head_size: int, rank: int) -> None:
        super().__init__()
        self.head_score = nn.Parameter(torch.zeros(layers, heads))
        self.feature_score = nn.Parameter(torch.zeros(layers, heads, FEATURES))
        self.shared_score = nn.Parameter(torch.eye(FEATURES)[0].clone())  # untrained, salient tokens are kept
        self.token_score, self.memory_score = (nn.Parameter(torch.zeros(layers, heads, hidden)) for _ in range(2))
        self.token_down, self.memory_down = (
            nn.Parameter(torch.randn(layers, rank, hidden) / (4 * hidden) ** 0.5) for _ in range(2)
        )
        self.up = nn.Parameter(torch.zeros(layers, rank, heads * 2 * head_size))
        self.scale, self.shift = (nn.Parameter(torch.zeros(layers * heads, 2, head_size)) for _ in range(2))

    def token_encoder(self, layers: Sequence[AttentionLayer], codes: list[Tensor]) -> Observer:
        """Adds the input of each of `layers` to `codes` as (tokens, heads + rank), and keeps no whole state."""
        matrices = torch.cat([self.token_score, self.token_down], dim=1).unbind()
        weights = {layer.index: matrix for layer, matrix in zip(layers, matrices, strict=True)}
        has_gradients = torch.is_grad_enabled()

        def encode(layer: int, hidden: Tensor, inputs: Tensor) -> None:
            if layer not in weights:
                return
            inputs = inputs.to(weights[layer].dtype)
            squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / inputs.shape[-1]
            with torch.set_grad_enabled(has_gradients):
                codes.append(F.linear(inputs, weights[layer]) * (squares + RMS_EPSILON).rsqrt())

        return encode

    def memory_codes(self, batch: SegmentBatch, memory_states: Tensor) -> Tensor:
        """(layers, tokens, heads + rank), from the memory token of each token's block."""
        weights = torch.cat([self.memory_score, self.memory_down], dim=1)
        return (unit_rms(memory_states.to(weights.dtype)) @ weights.mT).index_select(1, batch.slot_of_token)

    def scores(self, batch: SegmentBatch, by_states: Tensor) -> Tensor:
        """(tokens, layers × heads), from the codes' part for scores, (layers, tokens, heads)."""
        by_features = token_features(batch) @ (self.feature_score + self.shared_score).float().mT
        rows = batch.tokens.pad(by_states.float().transpose(0, 1).flatten(1))
        centred = batch.tokens.pack(rows - rows.sum(dim=1, keepdim=True) / batch.tokens.real.sum(dim=1)[:, None, None])
        return centred + (by_features + self.head_score[:, None]).transpose(0, 1).flatten(1)

    def cells(
        self,
        held: SegmentStates,
        layers: Sequence[AttentionLayer],
        codes: Tensor,
        strengths: Tensor,
        tokens: Tensor,
        owners: Tensor,
    ) -> Tensor:
        """The cells of `tokens` in the heads `owners`, corrected: (cells, 2, head size)."""
        heads = self.head_score.shape[1]
        order, starts = sort_into_runs(owners, len(layers) * heads)
        counts = starts[::heads].diff().tolist()
        adjustments = torch.stack([self.scale, self.shift], dim=1).split(heads)
        cells = []
        for at, (kept, code, up) in enumerate(zip(order.split(counts), codes.unbind(), self.up.unbind(), strict=True)):
            token, head = tokens[kept], owners[kept] % heads
            states = held.take(layers[at], token, head)
            low_rank = (code @ up).view(-1, *states.shape[1:]).index_select(0, token * heads + head)
            scale, shift = adjustments[at].index_select(0, head).unbind(1)
            change = scale * states + sizes(states) * (low_rank + shift)
            cells.append(states.addcmul(strengths[token, None, None], change))
        return torch.cat(cells).index_select(0, order.argsort())

    def correct_further(self, cells: Tensor, owners: Tensor, factors: Tensor) -> Tensor:
        """Cells (..., 2, head size) whose ratio has grown by `factors`, with the corrections that need no text."""
        states = cells.float()
        scale, shift = (x.to(states)[owners.long()] for x in (self.scale, self.shift))
        return states.addcmul(strength(factors)[..., None, None], scale * states + sizes(states) * shift).to(cells)
