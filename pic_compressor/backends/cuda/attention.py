"""Launches the kernels for the layers of a pass, and tries them against the general path."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ...model.attention.architecture import Architecture, AttentionLayer
from ...model.attention.token_layer import TokenLayer
from ...model.decoder.cached_attention import CachedAttention
from ...model.decoder.passes import Pass
from . import kernels
from .page_table import Addresses, power_of_two

NO_POSITION = -1  # of padding, which sees no cell
STEP, CODED_STEP = 64, 32  # cells that a program loads at a time. More codes would not fit its registers
STEP_BYTES = 16384  # of keys, at most, so that the steps in flight fit any GPU's shared memory
TOLERANCE = 0.1  # of a trial's relative error. Rounding gives under 0.01, and a wrong kernel about 1


def reading_options(layer: AttentionLayer, dtype: torch.dtype, query_rows: int, bits: int) -> dict[str, int]:
    """What `read_page` is compiled for."""
    width = _width(layer)
    step = min(CODED_STEP if bits else STEP, STEP_BYTES // (width * dtype.itemsize))
    sizes = {"KV_HEADS": layer.kv_heads, "GROUP": layer.group, "SIZE": layer.head_size, "WIDTH": width}
    return sizes | {"ROWS": query_rows, "STEP": step, "BITS": bits}


def _width(layer: AttentionLayer) -> int:
    return max(power_of_two(layer.head_size), 32)  # each half is a side of a product, which needs 16


@dataclass(frozen=True)
class PagedAttention:
    """The `Attention` of padded tokens. It finds the cache through `addresses`, and never waits for the device."""

    position_ids: Tensor  # float32
    addresses: Addresses
    query_rows: int
    bits: int

    def store(self, layer: AttentionLayer, keys: Tensor, values: Tensor) -> None:
        buffers, cells = self.addresses.buffers[layer.cache_index], self.addresses.cells
        kernels.store_tokens[(cells.numel(),)](
            keys.contiguous(), values.contiguous(), buffers, cells, layer.head_size, _width(layer)
        )

    def read(self, layer: AttentionLayer, queries: Tensor) -> Tensor:
        pages, ranges = self.addresses.pages[layer.cache_index], self.addresses.ranges[layer.cache_index]
        options, queries = reading_options(layer, queries.dtype, self.query_rows, self.bits), queries.contiguous()
        log_sums = self.position_ids.new_empty(len(pages), self.query_rows)
        partials, outputs = log_sums.new_empty(*log_sums.shape, options["WIDTH"]), torch.empty_like(queries)
        frequencies = layer.rotary.frequencies if len(layer.rotary.frequencies) else log_sums.new_zeros(layer.head_size)
        kernels.read_page[(len(pages),)](
            queries, self.position_ids, pages, frequencies, partials, log_sums, layer.scale, **options
        )
        del options["STEP"], options["BITS"]
        kernels.join_pages[(len(queries), layer.heads)](partials, log_sums, pages, ranges, outputs, **options)
        return outputs


def padded(forward: Pass, packed: Tensor, tokens: int, value: float = 0) -> Tensor:
    """A pass's (tokens, ...) with every row as long as the longest, and then as long as a table's `tokens`."""
    rows = forward.packing.pad(packed, value).flatten(0, 1)
    return F.pad(rows, (*[0, 0] * (rows.dim() - 1), 0, tokens - len(rows)), value=value)


def unpadded(forward: Pass, states: Tensor) -> Tensor:
    rows, width = forward.packing.shape
    return forward.packing.pack(states[: rows * width].unflatten(0, (rows, width)))


def run_trial(attention: PagedAttention, forward: Pass, architecture: Architecture) -> None:
    """Raise unless the kernels read the cache's last layer as the general path does, given random tokens.

    The tokens stay in the pass's own columns, which the pass then writes over.
    """
    layer, tokens = architecture.cached[-1], len(attention.position_ids)
    generator, shape = torch.Generator().manual_seed(0), (len(forward.positions), layer.heads + 2 * layer.kv_heads)
    states = torch.randn(*shape, layer.head_size, generator=generator).to(layer.device, architecture.dtype)
    sizes = [layer.heads, layer.kv_heads, layer.kv_heads]

    queries, keys, values = padded(forward, states, tokens).split(sizes, dim=1)
    attention.store(layer, keys, values)
    found = unpadded(forward, attention.read(layer, queries)).float()

    twin, held = copy.copy(forward), forward.cache.layers[-1]
    twin.cache = copy.copy(forward.cache)
    twin.cache.layers = [*forward.cache.layers[:-1], TokenLayer()]
    twin.cache.layers[-1].hold(held.keys, held.values)
    general, (queries, keys, values) = CachedAttention(twin, architecture), states.split(sizes, dim=1)
    general.store(layer, keys, values)
    expected = general.read(layer, queries).float()
    if not (error := float((found - expected).norm() / expected.norm())) < TOLERANCE:
        raise ArithmeticError(f"in a trial, the attention kernel was off by {error:.0%}")
