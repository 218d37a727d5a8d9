"""How fast a run goes: in tokens of context a second, and as a share of what the device can multiply."""

import math
import time
from functools import cached_property
from typing import Any

import torch

from ..model.decoder.branches import IGNORE
from ..model.decoder.mirror import features, projections
from ..model.decoder.products import project

CPU_SIDE, ACCELERATOR_SIDE, TRIES = 1024, 8192, 5


def product_limit(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in one large matrix product, at best. A multiplication and an addition count as two."""
    side = CPU_SIDE if device.type == "cpu" else ACCELERATOR_SIDE
    matrix, times = torch.linspace(-1, 1, side**2, device=device).view(side, side).to(dtype), []
    for _ in range(TRIES):
        start = time.perf_counter()
        project(matrix, matrix)[0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


class Throughput:
    """Of one process. Only products with the frozen weights count as work: no attention, adapter or recomputation."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.readers = model, dtype, {model.reader, model.compressor.reader}
        self.restart()

    @cached_property
    def limit(self) -> float:
        return product_limit(self.model.device, self.dtype)

    def restart(self) -> None:
        self.tokens, self.logits, self.start = 0, 0, time.perf_counter()
        for reader in self.readers:
            reader.layer_passes = 0

    def add(self, batch: dict[str, Any]) -> None:
        if "context" in batch:
            self.tokens += sum(len(self.model.source_layout.ids(text)) for row in batch["context"] for text in row)
            labels = (batch["labels"] != IGNORE).sum(dim=1).tolist()
            self.logits += sum(count * (2 + taught) for count, taught in zip(labels, batch["distill"], strict=True))

    def rates(self) -> dict[str, float]:
        """Since the last `restart`."""
        seconds, sizes = time.perf_counter() - self.start, self.model.reader.config
        weights = self.logits * sizes.vocab_size * sizes.hidden_size
        for reader in self.readers:
            sizes_of_projections = (features(module) or (0, 0) for _, module in projections(reader.decoder.layers))
            weights += reader.layer_passes * sum(map(math.prod, sizes_of_projections)) // reader.architecture.depth
        share = 2 * weights / seconds / self.limit
        return {"tokens_per_second": round(self.tokens / seconds, 1), "share_of_limit": round(share, 3)}
