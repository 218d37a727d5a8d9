"""The graph network: the recurrence along a text, and the scores of the next token.

drive(u, v) = W_0 z + (W_u + W_uv) y + b_0 + b_u + b_uv + t_v + PE
e_i         = GeLU(drive(x_{i-1}, x_i)),    e_0 = GeLU(1/d + start[x_0] + PE_0)
s_i         = memory(s_{i-1}, e_i + node[x_i]),    z_i = readout(s_i),    y_i = narrow(z_i)
score(v)    = log P(v | the last tokens, z_i) + energy_scale · ‖GeLU(drive(x_i, v))‖
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_brillm_cs import BrillmCsConfig
from .edges import EdgeTable, all_strengths, path_maps, product
from .graph import Graph
from .links import NO_ROW
from .memories import MEMORIES
from .phrases import PhraseGate
from .state import BrillmCsState


class Trace(NamedTuple):
    """A pass over (B, T) tokens. On padding, a row repeats its last token's node, length, memory and signal."""

    recent: Tensor  # (B, T, prior_order - 1): the tokens that end with each one, or -1 before the text
    lengths: Tensor
    rows: Tensor  # (B, T, 2): the table's rows on the way into each token
    offsets: Tensor  # the drive's terms that do not depend on z; their gradient is the drive's
    energies: Tensor
    memories: Tensor
    signals: Tensor

    @property
    def nodes(self) -> Tensor:
        return self.recent[..., -1]


class Sinusoids(NamedTuple):
    """A position encoding: sines at even places and cosines at odd ones, of (position - lag) · frequency."""

    frequencies: Tensor
    lag: int

    @classmethod
    def of(cls, config: BrillmCsConfig) -> "Sinusoids":
        """BriLLM's code multiplies by 10000^(i/d), where the usual encoding divides, and it decodes a position late."""
        width, scheme = config.hidden_size, config.position_scheme
        exponents = torch.arange(0, width, 2, device="cpu") / width
        frequencies = 10_000.0 ** (-exponents if scheme == "standard" else exponents)
        return cls(frequencies.repeat_interleave(2)[:width], lag=int(scheme == "brillm_decoding"))

    def at(self, positions: Tensor) -> Tensor:
        angles = (positions[..., None] - self.lag).clamp(min=0) * self.frequencies.to(positions.device)
        is_even = torch.arange(len(self.frequencies), device=positions.device) % 2 == 0
        return torch.where(is_even, angles.sin(), angles.cos())


def recent_tokens(before: Tensor, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The last k unmasked tokens before each column and after the last, (B, T + 1, k), and how many were taken."""
    if mask is None:
        taken = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        return torch.cat([before, tokens], dim=1).unfold(1, before.shape[1], 1), taken
    unmasked_first, taken = tokens.gather(1, (~mask).int().argsort(dim=1, stable=True)), mask.cumsum(1)
    windows = torch.cat([before, unmasked_first], dim=1).unfold(1, before.shape[1], 1)
    return windows.take_along_dim(nn.functional.pad(taken, (1, 0))[..., None], dim=1), taken


class GraphNetwork(nn.Module):
    def __init__(self, config: BrillmCsConfig) -> None:
        super().__init__()
        self.config = config
        size, width = config.vocab_size, config.hidden_size
        signal = config.signal_size or width
        self.layout: tuple = size, width, signal, config.memory, config.memory_size, config.prior_order
        self.layout += (config.count_sketch_bytes,)
        self.sinusoids = Sinusoids.of(config) if config.position_encoding else None
        self.graph = Graph(config)
        self.edges = EdgeTable(config.num_edges + size * config.node_terms, config.edge_rank or signal, width)
        self.narrow = nn.Linear(signal, config.edge_rank, bias=False) if config.edge_rank else nn.Identity()
        self.shared = nn.Linear(signal, width, bias=False)
        self.shared_bias = nn.Parameter(torch.empty(width))
        self.start_bias = nn.Embedding(size, width)
        self.memory = MEMORIES[config.memory](config)
        self.probe = nn.Linear(config.memory_size, width)
        if config.node_terms:
            self.target_bias = nn.Parameter(torch.empty(size, width))
            self.node_vectors = nn.Embedding(size, width)
        if config.readout:
            self.readout = nn.Linear(config.memory_size, 2 * config.signal_size or width)
        if config.readout and not config.signal_limit:
            self.norm = nn.LayerNorm(signal)
        if config.prior_order > 2:
            self.phrase_gate = PhraseGate(config.prior_order - 2, signal)

    def reset_parameters(self) -> None:
        init.normal_(self.shared.weight, std=0.5 * self.shared.in_features**-0.5)
        if self.config.edge_rank:
            init.normal_(self.narrow.weight, std=self.shared.in_features**-0.5)
        for tensor in (self.shared_bias, self.start_bias.weight, self.probe.weight, self.probe.bias):
            init.zeros_(tensor)
        if self.config.node_terms:
            init.normal_(self.target_bias, std=0.02)
            init.normal_(self.node_vectors.weight, std=0.3)
        if self.config.readout:
            init.normal_(self.readout.weight, std=self.config.memory_size**-0.5)
            init.zeros_(self.readout.bias)
        if self.config.readout and not self.config.signal_limit:
            init.ones_(self.norm.weight)
            init.zeros_(self.norm.bias)

    def empty_state(self, rows: int) -> BrillmCsState:
        zeros = self.shared_bias.new_zeros
        length = zeros(rows, dtype=torch.long)
        memory, signal = zeros(rows, self.config.memory_size), zeros(rows, self.shared.in_features)
        recent = length.new_full((rows, self.config.prior_order - 1), -1)
        return BrillmCsState(memory, signal, recent, length, counts=None, layout=self.layout)

    def read(self, memory: Tensor) -> Tensor:
        """The signal z."""
        if not self.config.readout:
            return memory
        signal = self.readout(memory)
        if self.config.signal_size:
            gate, value = signal.chunk(2, dim=-1)
            signal = nn.functional.silu(gate) * value
        limit = self.config.signal_limit
        return (signal.clamp(-limit, limit) if limit else self.norm(signal)).to(memory.dtype)

    def targets(self) -> Tensor:
        """t_v for every node."""
        if self.config.node_terms:
            return self.target_bias
        return self.shared_bias.new_zeros(self.config.vocab_size, self.config.hidden_size)

    def node_rows(self, nodes: Tensor) -> Tensor:
        return nodes + self.config.num_edges if self.config.node_terms else torch.full_like(nodes, NO_ROW)

    def check_length(self, length: int) -> None:
        if self.memory.max_length and length > self.memory.max_length:
            raise ValueError(
                f"The text has reached {length:,} tokens, and the {self.config.memory} memory reads at most "
                f"{self.memory.max_length:,} (max_positions). The sketch, learned and hybrid memories have no limit."
            )

    def forward(self, table: Tensor, tokens: Tensor, mask: Tensor | None, state: BrillmCsState) -> Trace:
        """Let the energy flow along `tokens`, from `state`, which is advanced. This is the only recurrence."""
        config = self.config
        recent, taken = recent_tokens(state.recent, tokens, mask)
        lengths = state.length[:, None] + taken
        self.check_length(int(lengths.max()))

        sources, positions = recent[:, :-1, -1], (lengths - 1).clamp(min=0)
        rows = torch.stack([self.graph.tables()[0].find(sources, tokens), self.node_rows(sources)], dim=-1)
        offsets = self.shared_bias + nn.functional.embedding(tokens, self.targets())
        if int(state.length.min()) == 0:
            first = (sources < 0)[..., None]  # z is still zero there, so only the offset drives the energy
            rows = rows.masked_fill(first, NO_ROW)
            offsets = torch.where(first, 1 / config.hidden_size + self.start_bias(tokens), offsets)
        if self.sinusoids:
            offsets = offsets + self.sinusoids.at(positions).to(offsets.dtype)
        vectors = self.node_vectors(tokens) if config.node_terms else torch.zeros_like(offsets)

        memory, signal, history = state.memory, state.signal, []
        inputs = zip(path_maps(table, rows), offsets.unbind(1), vectors.unbind(1), positions.unbind(1), strict=True)
        for step, (edge_map, offset, vector, position) in enumerate(inputs):
            energy = nn.functional.gelu(self.shared(signal) + edge_map(self.narrow(signal)) + offset)
            written = self.memory(memory, energy + vector, position)
            read = self.read(written)
            if mask is not None:
                active = mask[:, step, None]
                written, read = torch.where(active, written, memory), torch.where(active, read, signal)
            memory, signal = written, read
            history.append((energy, memory, signal))

        state.memory, state.signal = memory, signal
        state.recent, state.length = recent[:, -1].clone(), lengths[:, -1].clone()
        state.columns += tokens.shape[1]
        energies, memories, signals = (torch.stack(series, dim=1) for series in zip(*history, strict=True))
        recent = torch.cat([recent[:, 1:, :-1], recent[:, 1:, -1:].clamp(min=0)], dim=-1)
        return Trace(recent, lengths, rows, offsets, energies, memories, signals)

    def common_drive(self, table: Tensor, nodes: Tensor, lengths: Tensor, signals: Tensor, narrow: Tensor) -> Tensor:
        """The part of drive(u, v) that does not depend on v: (N,), (N,), z and y -> (N, d)."""
        drive = self.shared(signals) + self.shared_bias + product(table, self.node_rows(nodes)[:, None], narrow)
        if self.sinusoids:
            drive = drive + self.sinusoids.at(lengths).to(drive.dtype)
        return drive

    def strengths(self, table: Tensor, nodes: Tensor, lengths: Tensor, signals: Tensor) -> Tensor:
        """The norm of the energy that would flow to each node: (N, V)."""
        narrow = self.narrow(signals)
        drives = self.common_drive(table, nodes, lengths, signals, narrow)
        return all_strengths(table, self.graph.tables()[0], self.targets(), nodes, narrow, drives).float()

    def prior(self, recent: Tensor, signals: Tensor) -> Tensor:
        """P(v) after each row of recent tokens: (N, V)."""
        bigrams = self.graph.tables()[1].after(recent[:, -1])
        if not (phrases := self.graph.phrases()):
            return bigrams
        contexts = phrases.contexts(recent)
        share, worth = self.phrase_gate(*phrases.describe(contexts), signals)
        return phrases.add_to(share * bigrams, contexts, worth)

    def scores(self, table: Tensor, recent: Tensor, lengths: Tensor, signals: Tensor) -> Tensor:
        scores = self.config.energy_scale * self.strengths(table, recent[:, -1], lengths, signals)
        return scores + self.prior(recent, signals).log() if self.config.bigram_prior else scores

    def penalties(self, trace: Trace, mask: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted penalties, and each one's own value, as means over the tokens in `mask`.

        Consistency is the relative squared error of a linear probe that rebuilds the mean of all energies so far from
        the memory. The probe always learns; the memory learns from it in proportion to `consistency_weight`.
        """
        config, weights = self.config, mask / mask.sum().clamp(min=1)
        history = (trace.energies.detach().float() * mask[..., None]).cumsum(1) / mask.cumsum(1).clamp(min=1)[..., None]
        memories = trace.memories.detach()
        if config.consistency_weight:
            memories = torch.lerp(memories, trace.memories, config.consistency_weight)
        errors = (self.probe(memories) - history).square().sum(-1) / (history.square().sum(-1) + 1e-2)
        values = {"l1": (trace.energies.abs().mean(-1) * weights).sum(), "consistency": (errors * weights).sum()}
        consistency = values["consistency"] - (1 - config.consistency_weight) * values["consistency"].detach()
        total = config.l1_weight * values["l1"] + consistency
        if (orthogonality := self.memory.orthogonality()) is not None:
            values["orthogonality"] = orthogonality
            total = total + config.orthogonality_weight * orthogonality
        return total, values
