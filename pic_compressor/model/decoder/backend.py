"""Faster ways to run the decoders that they know. The decoder's own modules take every pass that no backend does."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedConfig

from .modules import Decoder
from .passes import Pass


class Backend(Protocol):
    """Each method gives what `Decoder`'s of that name would, or None to decline. Only on a GPU are there gradients."""

    def run(self, forward: Pass, embeddings: Tensor) -> Tensor | None: ...

    def logits(self, states: Tensor) -> Tensor | None: ...


class UnsuitedBackend(ValueError):
    """Says why a backend cannot run a decoder."""


BackendFactory = Callable[[Decoder, int | None], Backend]  # from a decoder and `weight_bits`; raises `UnsuitedBackend`

BACKENDS: list[BackendFactory] = []  # the installed package adds its own, which do not travel to the Hub
# Each says whether a backend would hold its own copy of such a decoder's weights on a CPU, so that they need no other.
COPIES_WEIGHTS: list[Callable[[PreTrainedConfig], bool]] = []


def choose_backend(decoder: Decoder, weight_bits: int | None) -> Backend | None:
    """The first that suits the decoder. Only a backend can round weights."""
    reasons = []
    for factory in BACKENDS:
        try:
            return factory(decoder, weight_bits)
        except UnsuitedBackend as reason:
            reasons.append(str(reason))
    if weight_bits:
        cause = reasons[0] if reasons else "they come with the installed package, brillm-pic[fast]"
        raise ValueError(f"weight_bits={weight_bits} needs PIC's CPU kernels, and {cause}.")
    return None
