"""The five ways to keep history in `memory_size` numbers."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_brillm_cs import BrillmCsConfig


def rademacher(*shape: int) -> Tensor:
    return torch.randint(2, shape) * 2.0 - 1


def hadamard(rows: int, columns: int) -> Tensor:
    """A corner of Sylvester's Hadamard matrix, with a random sign on each column."""
    matrix = torch.ones(1, 1)
    while len(matrix) < max(rows, columns):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix[:rows, :columns] * rademacher(columns)


class Memory(nn.Module):
    """`forward` folds one energy into the state: (B, memory_size), (B, hidden_size), (B,) -> (B, memory_size)."""

    max_length: int | None = None

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def forward(self, state: Tensor, energy: Tensor, position: Tensor) -> Tensor:
        raise NotImplementedError

    def orthogonality(self) -> Tensor | None:
        """The squared Frobenius norm of ΦᵀΦ − I, where Φ is trained."""
        return None


class MeanMemory(Memory):
    """Σ_j softmax(w)_j e_j over the positions so far, as a running mean. A larger state holds several such means."""

    def __init__(self, config: BrillmCsConfig) -> None:
        super().__init__()
        self.max_length = config.max_positions
        self.position_weights = nn.Parameter(
            torch.empty(config.max_positions, config.memory_size // config.hidden_size)
        )

    def reset_parameters(self) -> None:
        # The first mean starts even, as published. Each further one starts with a steeper taste for recent steps.
        positions, means = self.position_weights.shape
        init.copy_(self.position_weights, 1 + torch.outer(torch.arange(positions), 0.25 * torch.arange(means) ** 2))

    def shares(self, length: int) -> Tensor:
        """The share of each mean that the energy at each position takes when it enters: (length, means)."""
        weights = self.position_weights[:length].float()
        return (weights - weights.logcumsumexp(0)).exp()

    def forward(self, state: Tensor, energy: Tensor, position: Tensor) -> Tensor:
        share = self.shares(int(position.max()) + 1)[position].to(state.dtype)  # (B, means)
        return torch.lerp(state.unflatten(1, (share.shape[1], -1)), energy[:, None], share[..., None]).flatten(1)


class DecayingMemory(Memory):
    """s ← λ s + Φe, with the state shared equally between the decays λ."""

    decay: Tensor

    def __init__(self, config: BrillmCsConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("decay", torch.empty(config.sketch_size))

    def reset_parameters(self) -> None:
        decays, size = torch.tensor(self.config.sketch_decays), len(self.decay)
        init.copy_(self.decay, decays[torch.arange(size) * len(decays) // max(size, 1)])

    def row_gains(self) -> Tensor:
        """A slow row sums many energies, so its input is scaled down to keep all rows of about one size."""
        return (1 - self.decay**2).clamp(min=0.05)

    def project(self, energy: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, state: Tensor, energy: Tensor, position: Tensor) -> Tensor:
        return torch.addcmul(self.project(energy), self.decay, state)


class SketchMemory(DecayingMemory):
    """Φ is a fixed matrix of signs. It is a buffer, so it is saved and no optimiser sees it."""

    matrix: Tensor

    def __init__(self, config: BrillmCsConfig) -> None:
        super().__init__(config)
        self.register_buffer("matrix", torch.empty(config.sketch_size, config.hidden_size))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        signs = (hadamard if self.config.sketch_matrix == "hadamard" else rademacher)(*self.matrix.shape)
        init.copy_(self.matrix, signs * self.row_gains()[:, None] / self.config.hidden_size**0.5)

    def project(self, energy: Tensor) -> Tensor:
        return nn.functional.linear(energy, self.matrix)


class HybridMemory(SketchMemory):
    """The last k energies, newest first, then a sketch that takes each energy as it leaves them."""

    def forward(self, state: Tensor, energy: Tensor, position: Tensor) -> Tensor:
        width = self.config.hidden_size
        kept, leaving, sketch = state.split([(self.config.recent_steps - 1) * width, width, len(self.decay)], dim=1)
        return torch.cat([energy, kept, super().forward(sketch, leaving, position)], dim=1)


class LearnedMemory(DecayingMemory):
    """Φ = up · down is trained and of low rank. It starts as rows of a Hadamard matrix."""

    gain: Tensor  # Kept apart from Φ, so that the penalty does not undo it.

    def __init__(self, config: BrillmCsConfig) -> None:
        super().__init__(config)
        self.register_buffer("gain", torch.empty(config.memory_size))
        rank = min(config.sketch_rank, config.hidden_size, config.memory_size)
        self.down = nn.Parameter(torch.empty(rank, config.hidden_size))
        self.up = nn.Parameter(torch.empty(config.memory_size, rank))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        size, rank = self.up.shape
        init.copy_(self.gain, self.row_gains() * (size / rank) ** 0.5)
        init.copy_(self.down, hadamard(*self.down.shape) / self.config.hidden_size**0.5)
        init.copy_(self.up, torch.eye(rank)[torch.arange(size) % rank] * (rank / size) ** 0.5)

    def project(self, energy: Tensor) -> Tensor:
        return energy @ self.down.T @ self.up.T * self.gain

    def orthogonality(self) -> Tensor:
        matrix = self.up @ self.down
        return (matrix.T @ matrix - torch.eye(matrix.shape[1], device=matrix.device)).square().sum()


class ProjectionMemory(Memory):
    """A Johnson-Lindenstrauss projection of the flattened history: s ← s + Φ_i e_i, with fixed signs for each step."""

    signs: Tensor

    def __init__(self, config: BrillmCsConfig) -> None:
        super().__init__()
        self.max_length = config.max_positions
        shape = config.max_positions, config.memory_size, config.hidden_size
        self.register_buffer("signs", torch.empty(shape, dtype=torch.int8))

    def reset_parameters(self) -> None:
        init.copy_(self.signs, rademacher(*self.signs.shape))

    def forward(self, state: Tensor, energy: Tensor, position: Tensor) -> Tensor:
        if bool((position == position[0]).all()):
            projected = energy @ self.signs[position[0]].to(energy.dtype).T
        else:
            projected = torch.einsum("bmd,bd->bm", self.signs[position].to(energy.dtype), energy)
        return state + projected / state.shape[1] ** 0.5


MEMORIES: dict[str, type[Memory]] = {
    "mean": MeanMemory,
    "sketch": SketchMemory,
    "projection": ProjectionMemory,
    "learned": LearnedMemory,
    "hybrid": HybridMemory,
}
