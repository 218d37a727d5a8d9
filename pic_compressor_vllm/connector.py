"""A KV connector that loads a prompt's first positions from the file that the request's `cache_salt` names.

The prompt has placeholders there. A request whose file cannot be loaded fails, and they are never read as text.
"""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index

SALT = re.compile(r"pic-[0-9a-z]+-[0-9a-f]{32}")
FILE_FORMAT = {"format": "pic-prefix", "version": "1"}
READERS = 4

logger = init_logger("vllm.pic")  # vLLM shows only what is logged under its own name


@dataclass
class Load:
    """The positions from `start` to `end` of a request, which go into its `blocks`. There is no `path` for a miss."""

    request_id: str
    path: str | None
    start: int
    end: int
    blocks: list[int] = field(default_factory=list)


@dataclass
class Loads(KVConnectorMetadata):
    loads: list[Load]


class PicConnector(KVConnectorBase_V1):
    """vLLM makes one for its scheduler, which decides what is loaded, and one for each worker, which loads it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        if transfer.kv_load_failure_policy != "fail":
            raise ValueError('PicConnector needs "kv_load_failure_policy": "fail". Placeholders cannot be recomputed.')
        if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
            raise ValueError("PicConnector does not work with context parallelism.")
        if not (folder := transfer.get_from_extra_config("folder", None)):
            raise ValueError('PicConnector needs "kv_connector_extra_config": {"folder": ...}.')
        self._folder, self._block_size = Path(folder).expanduser(), vllm_config.cache_config.block_size
        self._layers = vllm_config.compilation_config.static_forward_context
        # The scheduler's:
        self._matched: dict[str, Load] = {}
        self._due: list[Load] = []
        # A worker's:
        self._caches: dict[str, Tensor] = {}
        self._readers = ThreadPoolExecutor(READERS, "pic-reader")
        self._reading: list[tuple[Load, Future[Tensor]]] = []
        self._failed_blocks: set[int] = set()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        """What the prefix cache lacks of the file. A miss claims one token, as only a failed load ends a request."""
        if not SALT.fullmatch(request.cache_salt or ""):
            return 0, False
        path = self._folder / f"{request.cache_salt}.safetensors"
        length = _count_positions(path)
        # With prompt_logprobs, vLLM would pass the load over, and put the placeholders' own cells in its prefix cache.
        if length is None or length >= request.num_prompt_tokens or _wants_prompt_logprobs(request):
            request.skip_reading_prefix_cache = False
            load = Load(request.request_id, None, num_computed_tokens, num_computed_tokens + 1)
        else:
            load = Load(request.request_id, str(path), num_computed_tokens, length)
        self._matched[request.request_id] = load
        count = max(load.end - load.start, 0)
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            load = self._matched[request.request_id]
            (load.blocks,) = blocks.get_block_ids()
            self._due.append(load)

    def build_connector_meta(self, scheduler_output: Any) -> Loads:
        due, self._due = self._due, []
        return Loads(due)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """The response's `kv_transfer_params` tell the client that a connector has seen the request."""
        load = self._matched.pop(request.request_id, None)
        return False, {"pic_positions": load.end} if load and load.path else None

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self._caches = kv_caches

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Files are read in threads, so that running replies need not wait."""
        self._reading += [(load, self._readers.submit(_read, load)) for load in self._get_connector_metadata().loads]

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Put what has been read into the cache."""
        read = [(load, cells) for load, cells in self._reading if cells.done()]
        self._reading = [entry for entry in self._reading if entry not in read]
        for load, cells in read:
            try:
                self._write(load, cells.result())
            except (OSError, ValueError, IndexError, SafetensorError) as error:
                logger.error("Request %s fails, as its memory cannot be loaded: %s", load.request_id, error)
                self._failed_blocks.update(load.blocks[load.start // self._block_size :])
        return None, {load.request_id for load, _ in read}

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def _write(self, load: Load, cells: Tensor) -> None:
        """Each layer's attention backend writes the cells, as it alone knows the layout and the dtype of its cache."""
        config, positions = self._vllm_config.model_config, torch.arange(load.start, load.end)
        expected = config.get_total_num_hidden_layers(), 2, config.get_total_num_kv_heads(), config.get_head_size()
        if cells.shape != (len(positions), *expected):
            raise ValueError(f"it is another model's, with cells of {tuple(cells.shape[1:])} and not {expected}")
        slots = torch.tensor(load.blocks)[positions // self._block_size] * self._block_size
        slots += positions % self._block_size
        first_head = get_tensor_model_parallel_rank() * cells.shape[3] // get_tensor_model_parallel_world_size()
        for name in self._caches:
            layer = self._layers[name]
            heads = cells[:, extract_layer_index(name), :, first_head : first_head + layer.num_kv_heads]
            device = layer.kv_cache.device
            keys, values = (half.to(device, config.dtype).contiguous() for half in heads.unbind(dim=1))
            layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slots.to(device))

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once all its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Nothing is saved."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""


def _wants_prompt_logprobs(request: Any) -> bool:
    return request.sampling_params is None or bool(request.sampling_params.skip_reading_prefix_cache)


def _count_positions(path: Path) -> int | None:
    try:
        with safe_open(path, "pt") as file:
            is_known = FILE_FORMAT.items() <= (file.metadata() or {}).items()
            return file.get_slice("cells").get_shape()[0] if is_known else None
    except (OSError, SafetensorError):
        return None


def _read(load: Load) -> Tensor:
    """(positions, layers, 2, kv heads, head size)"""
    if load.path is None:
        raise ValueError("its file is missing or of another version, or the request does not fit it")
    with safe_open(load.path, "pt") as file:
        return file.get_slice("cells")[load.start : load.end].clone()
