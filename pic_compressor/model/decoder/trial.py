"""Decides whether PIC can run a decoder: a few tokens must get the logits that the decoder itself gives them."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..attention.architecture import Architecture
from ..attention.cache import MemoryCache, Row
from ..attention.packing import Packing
from .cached_attention import CachedAttention
from .mirror import UnsupportedDecoder, mirror
from .modules import Decoder
from .passes import Pass
from .probe import sample_ids

TOKENS = 7  # in each of two rows
FIRST_PASS = (4, 2)  # of them. The rest are read from the cache, as rows of two lengths again
TOLERANCE, ROUNDED_TOLERANCE = 5e-3, 0.15  # relative: in float32, and in fewer bits


def run_trial(model: PreTrainedModel, architecture: Architecture) -> None:
    decoder = Decoder(model, architecture, with_hooks=False)
    ids = sample_ids(decoder.config.vocab_size, 2 * TOKENS).view(2, TOKENS).to(decoder.device)
    cache = MemoryCache(len(architecture.cached), [Row(), Row()], [], decoder.device)
    _read(decoder, cache, ids, [slice(count) for count in FIRST_PASS])
    later = [slice(count, TOKENS) for count in FIRST_PASS]
    ours = decoder.logits(_read(decoder, cache, ids, later)).float().cpu()
    # SDPA leaves Gemma 2's cap out, and in float16 eager attention overflows on Qwen2's keys.
    is_plain = model._supports_sdpa and not any(x.cap or x.sinks is not None for x in architecture.attention.values())
    twin = mirror(model, "sdpa" if is_plain else "eager", with_hooks=False)
    stock = twin(input_ids=ids, use_cache=False, return_dict=True).logits.float().cpu()
    expected = torch.cat([row[columns] for row, columns in zip(stock, later, strict=True)])
    # In few bits a token may go to another expert, so the middle one counts.
    error = float(((ours - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).median())
    is_rounded = decoder.dtype.itemsize < 4 or getattr(model.config, "quantization_config", None)
    if not error <= (ROUNDED_TOLERANCE if is_rounded else TOLERANCE):
        raise UnsupportedDecoder(
            f"through PIC's attention and cache, its logits differ from its own by {error:.1%}. Its layers mix tokens, "
            "or take their positions, in a way that PIC does not know"
        )


def _read(decoder: Decoder, cache: MemoryCache, ids: Tensor, columns: list[slice]) -> Tensor:
    rows = [row[taken] for row, taken in zip(ids, columns, strict=True)]
    positions = torch.cat([torch.arange(TOKENS)[taken] for taken in columns]).to(decoder.device)
    forward = Pass(cache, Packing(list(map(len, rows)), decoder.device), positions)
    return decoder.run(forward, decoder.embed(torch.cat(rows)), CachedAttention(forward, decoder.architecture))
