"""How alike a memory's slots are, which shows whether they have collapsed onto each other."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .model.memory.memory import Memory

ALIKE = 0.8


def slot_vectors(memory: Memory) -> Tensor:
    """(slots, numbers): an embedding, or the values that stand at a slot's place, side by side for all heads.

    Keys are left out, as most of a key is an offset that its head gives to every token.
    """
    if memory.carrier == "embeddings":
        return memory.embeddings.float()
    routes, values = memory.full_routes(), memory.values.float().flatten(0, 2)
    heads = routes.owners[..., 0].numel()
    spots = routes.places.round().clamp(0, len(memory) - 1).long() * heads + routes.owners
    sums = values.new_zeros(len(memory) * heads, values.shape[1]).index_add_(0, spots.flatten(), values)
    return sums.view(len(memory), -1)


def pair_cosines(memory: Memory) -> Tensor:
    vectors = F.normalize(slot_vectors(memory), dim=-1)
    first, second = torch.triu_indices(len(vectors), len(vectors), 1, device=vectors.device)
    return (vectors @ vectors.T)[first, second].cpu()


def statistics(cosines: Tensor) -> dict[str, float]:
    """A mean near 1, or a large share above 0.8, shows that slots have collapsed onto each other."""
    measures = {"mean": cosines, "below_0": (cosines < 0).float(), "above_0.8": (cosines > ALIKE).float()}
    return {name: float(values.mean()) for name, values in measures.items()}
