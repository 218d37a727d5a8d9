"""An adapter's low-rank terms as the kernels read them, in float32."""

import ctypes
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...model.attention.cache import Factors
from .packed import FUSED, address
from .records import Weights
from .vectors import LANES

PRODUCTS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")


class PackedFactors:
    """For each of a layer's four products, its terms' down matrices and their up matrices, each joined, in panels."""

    @torch.no_grad()
    def __init__(self, adapter: Factors, w: Weights, depth: int) -> None:
        self.adapter = dict(adapter)  # while its tensors live, no others can have their identity
        self.rank = max(len(down) for down, _ in adapter.values())
        self.addresses = np.zeros((depth, len(PRODUCTS), 2), np.int64)
        self.matrices: list[Tensor] = []
        layers: dict[int, dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)
        for path, (down, up) in adapter.items():
            *_, index, _, name = path.split(".")
            spare = self.rank - len(down)
            layers[int(index)][name] = (F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))) if spare else (down, up)
        outputs = [w.heads * w.size, w.kv_heads * w.size, w.kv_heads * w.size], [0], [w.inner, w.inner], [0]
        for layer, factors in layers.items():
            for number, product in enumerate(PRODUCTS):
                if sides := self._join(factors, product, outputs[number], w.hidden):
                    self.matrices += map(_in_panels, sides)
                    self.addresses[layer, number] = list(map(address, self.matrices[-2:]))

    def _join(self, factors: Factors, product: str, outputs: list[int], inputs: int) -> tuple[Tensor, Tensor] | None:
        """A fused projection's terms share its down matrix. A term that is not adapted is zero."""
        if product in factors:
            return factors[product][0].repeat(len(outputs), 1), factors[product][1]
        terms = FUSED.get(product, ())
        if not any(term in factors for term in terms):
            return None
        pairs = [
            factors.get(term) or (torch.zeros(self.rank, inputs), torch.zeros(count, self.rank))
            for term, count in zip(terms, outputs, strict=True)
        ]
        return torch.cat([down for down, _ in pairs]), torch.cat([up for _, up in pairs])


def identity(adapter: Factors) -> Hashable:
    """It changes when the factors do. Edits through `.data` move no version, but show in the first number."""
    tensors = [tensor for pair in adapter.values() for tensor in pair]
    versions = tuple(0 if tensor.is_inference() else tensor._version for tensor in tensors)
    pointers = tuple(tensor.data_ptr() for tensor in tensors)
    return tuple(adapter), versions, pointers, tuple(ctypes.string_at(pointer, 4) for pointer in pointers)


def _in_panels(matrix: Tensor) -> Tensor:
    return F.pad(matrix.float(), (0, 0, 0, -len(matrix) % LANES)).view(-1, LANES, matrix.shape[1]).mT.contiguous()
