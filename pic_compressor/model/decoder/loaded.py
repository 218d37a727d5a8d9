"""All that follows from one state of a model's weights and modules, and is made again when they change."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from ..attention.cache import MemoryCache
from ..attention.placed_cells import PlacedCells
from .backend import Backend, choose_backend
from .lazy_weights import has_lazy_weights
from .mirror import UnsupportedDecoder
from .modules import Decoder
from .probe import probe
from .snapshot import Snapshot
from .trial import run_trial


@dataclass(eq=False)
class Loaded:
    decoder: Decoder
    snapshot: Snapshot
    weight_bits: int | None
    fingerprint: str | None = None  # these two once they are first needed
    sink: MemoryCache | None = None
    placed_cells: PlacedCells = field(default_factory=PlacedCells)
    _backend: list[Backend | None] = field(default_factory=list)

    @classmethod
    def of(cls, model: PreTrainedModel, name: str, weight_bits: int | None, with_trial: bool) -> "Loaded":
        with lasting_tensors(model.device), _naming_decoder(model, name):
            architecture = probe(model)
            if with_trial and not has_lazy_weights(model):  # which only decoders of well-tried families have
                run_trial(model, architecture)
            return cls(Decoder(model, architecture), Snapshot(model), weight_bits)

    @property
    def backend(self) -> Backend | None:
        """It may copy the weights, which training alone would never use, so it is chosen when first asked for."""
        if not self._backend:
            with lasting_tensors(self.decoder.device):
                self._backend[:] = [choose_backend(self.decoder, self.weight_bits)]
        return self._backend[0]


@contextmanager
def lasting_tensors(device: torch.device) -> Iterator[None]:
    """What is computed within serves later calls, whatever the mode of the one that first needed it."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _naming_decoder(model: PreTrainedModel, name: str) -> Iterator[None]:
    refusal = f"PIC cannot run {name}, a {model.config.model_type} model"
    try:
        yield
    except UnsupportedDecoder as error:
        raise UnsupportedDecoder(f"{refusal}: {error}.") from None
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedDecoder(f"{refusal}: on a few trial tokens, its modules raised {error!r}.") from error
