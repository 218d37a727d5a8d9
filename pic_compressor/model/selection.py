"""The `selected` form of kv memory: the cells that matter are kept, in whichever heads read them.

A cell is one token's key and value in one head of one layer. A few heads look facts up and copy them, and need nearly
every token; most need almost none. So a segment's cells all compete for its slots, each of which holds as many cells
as one token has.
"""

import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import Pass
from .carriers import RMS_EPSILON, SegmentBatch, unit_rms
from .memory import Routes
from .rotation import Rotation

FEATURES = 5
CANDIDATES = 2  # training weighs this many cells for each one that is kept
GATE_TEMPERATURE = 0.6
GATE_STRETCH = 0.1  # a gate reaches 0 and 1, as in the hard concrete distribution
GATE_FLOOR = 1e-3  # bounds the gradient of a gate's logarithm


def candidate_slots(tokens: int, slots: int) -> int:
    return min(tokens, CANDIDATES * slots)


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


def best(scores: Tensor, counts: Tensor) -> Tensor:
    """Marks the `counts[r]` highest scores of each row. The earlier of two equal scores wins."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    is_early = torch.arange(scores.shape[1], device=scores.device) < counts[:, None]
    return torch.zeros_like(is_early).scatter_(1, order, is_early)


def noise(batch: SegmentBatch, heads: int) -> Tensor:
    """Logistic noise, (tokens, heads), seeded by each segment's tokens so that no batch or process changes it."""
    draws = [
        torch.rand(len(segment.ids), heads, generator=torch.Generator().manual_seed(zlib.crc32(segment.ids.tobytes())))
        for segment in batch.segments
    ]
    return torch.cat(draws).logit(eps=1e-4).to(batch.ids.device)


def log_gates(scores: Tensor, counts: Tensor) -> Tensor:
    """A soft `best`, to be added to attention logits. Raising one score of a row raises the threshold of the rest."""
    ranked = F.pad(scores.detach().sort(dim=1, descending=True).values, (0, 1), value=-torch.inf)
    margin = (scores - ranked.gather(1, counts[:, None]).clamp(min=-1e4)).clamp(min=-1e4) / GATE_TEMPERATURE
    slope = margin.detach().sigmoid() * (-margin.detach()).sigmoid()
    margin = margin - (slope * (margin - margin.detach())).sum(1, True) / slope.sum(1, True).clamp(min=1e-6)
    gates = (margin.sigmoid() * (1 + 2 * GATE_STRETCH) - GATE_STRETCH).clamp(0, 1)
    return torch.where(gates > 0, ((gates + GATE_FLOOR) / (1 + GATE_FLOOR)).log(), -torch.inf)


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

    def token_encoder(self) -> Callable[[int, Tensor], Tensor]:
        """Reduces a layer's input to (tokens, heads + rank) at once, so that no pass keeps whole states."""
        weights = torch.cat([self.token_score, self.token_down], dim=1).unbind()
        has_gradients = torch.is_grad_enabled()

        def encode(layer: int, inputs: Tensor) -> Tensor:
            inputs = inputs.to(weights[layer].dtype)
            squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / inputs.shape[-1]
            with torch.set_grad_enabled(has_gradients):
                return F.linear(inputs, weights[layer]) * (squares + RMS_EPSILON).rsqrt()

        return encode

    def forward(
        self, batch: SegmentBatch, context: Pass, memory_states: Tensor, tree: nn.Module, sink_width: int, soft: bool
    ) -> tuple[Tensor, Routes]:
        """Slots (layers, 2, heads, slots, head size), and their routes.

        With `soft`, there are `candidate_slots` of them, under noisy gates through which the scores learn.
        """
        layers, heads = self.head_score.shape
        weights = torch.cat([self.memory_score, self.memory_down], dim=1)
        from_memory = unit_rms(memory_states.to(weights.dtype)) @ weights.mT
        codes = torch.stack(context.inputs) + from_memory.index_select(1, batch.slot_of_token)
        by_features = token_features(batch) @ (self.feature_score + self.shared_score).float().mT
        lengths, slots = (torch.tensor(p.lengths, device=codes.device) for p in (batch.tokens, batch.slots))
        by_states = batch.tokens.pad(codes[..., :heads].float().transpose(0, 1).flatten(1))
        by_states = batch.tokens.pack(by_states - by_states.sum(dim=1, keepdim=True) / lengths[:, None, None])
        scores = by_states + (by_features + self.head_score[:, None]).transpose(0, 1).flatten(1)

        kept, gates = self._choose(batch, scores, soft)
        tokens, owners = kept.nonzero().unbind(1)  # in the text's order
        segments = torch.repeat_interleave(lengths)
        ratios, turn_back = (lengths / slots)[segments], Rotation(tree, -(sink_width + batch.offsets))
        cells = self._cells(context, codes[..., heads:], turn_back, strength(ratios), tokens, owners)

        def deal(numbers: Tensor) -> Tensor:
            return numbers.unflatten(0, (-1, layers, heads)).movedim(0, 2)

        places = (batch.first_slots[segments] + ((batch.offsets + 0.5) / ratios - 0.5))[tokens]
        own_gates = None if gates is None else deal(gates[kept])
        routes = Routes(deal(owners).short(), deal(places), deal(scores.detach()[kept]).half(), own_gates)
        return deal(cells).permute(0, 3, 1, 2, 4), routes

    def _choose(self, batch: SegmentBatch, scores: Tensor, soft: bool) -> tuple[Tensor, Tensor | None]:
        """Which of (tokens, layers × heads) cells are kept, and their gates."""

        def counts(slots: Sequence[int]) -> Tensor:
            return torch.tensor(slots, device=scores.device) * scores.shape[1]

        def by_token(rows: Tensor) -> Tensor:
            return batch.tokens.pack(rows.unflatten(1, (-1, scores.shape[1])))

        slots = batch.slots.lengths
        rows = batch.tokens.pad(scores + noise(batch, scores.shape[1]) if soft else scores, -torch.inf).flatten(1)
        if not soft:
            return by_token(best(rows.detach(), counts(slots))), None
        candidates = counts(list(map(candidate_slots, batch.tokens.lengths, slots)))
        return by_token(best(rows.detach(), candidates)), by_token(log_gates(rows, counts(slots)))

    def _cells(
        self, context: Pass, codes: Tensor, turn_back: Rotation, strengths: Tensor, tokens: Tensor, owners: Tensor
    ) -> Tensor:
        """The kept cells, corrected: (cells, 2, head size). The context is used up a layer at a time."""
        layers, heads = self.head_score.shape
        order = owners.argsort(stable=True)
        counts = torch.bincount(owners // heads, minlength=layers).tolist()
        adjustments = torch.stack([self.scale, self.shift], dim=1).split(heads)
        cells = []
        for own, code, up, adjustment in zip(
            order.split(counts), codes.unbind(), self.up.unbind(), adjustments, strict=True
        ):
            token, head = tokens[own], owners[own] % heads
            keys, values = (x.pop(0)[token, head].float() for x in (context.keys, context.values))
            states = torch.stack([turn_back.at(token)(keys), values], dim=1)
            low_rank = (code @ up).view(-1, *states.shape[1:]).index_select(0, token * heads + head)
            scale, shift = adjustment.index_select(0, head).unbind(1)
            change = scale * states + sizes(states) * (low_rank + shift)
            cells.append(states.addcmul(strengths[token, None, None], change))
        return torch.cat(cells).index_select(0, order.argsort())

    def correct_further(self, cells: Tensor, owners: Tensor, factors: Tensor) -> Tensor:
        """Cells (..., 2, head size) whose ratio has grown by `factors`, with the corrections that need no text."""
        states = cells.float()
        scale, shift = (x.to(states)[owners.long()] for x in (self.scale, self.shift))
        return states.addcmul(strength(factors)[..., None, None], scale * states + sizes(states) * shift).to(cells)
