"""Variable-length flash attention over pages. Each page is one sequence, so that one long head still fills a GPU."""

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

MOST_SEQUENCES = 65535  # the kernel counts them along its grid's second axis


def has_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or torch.version.hip or dtype not in (torch.float16, torch.bfloat16):
        return False
    is_on = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    # Past 192 numbers a head, not every GPU has the shared memory.
    return is_on and torch.cuda.get_device_capability(device) >= (8, 0) and head_size % 8 == 0 and head_size <= 192


def read_pages(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """What (pages, queries, head size) read of each page's first `lengths` cells, and their logits' log-sum-exp.

    A sequence has one head, with a group's query heads folded into its length. So no kernel is asked for grouped
    queries, and the log-sum-exp is in the same order whether it comes as (heads, queries) or as (queries, heads).
    """
    (pages, width, size), cells = queries.shape, keys.shape[1]
    if pages > MOST_SEQUENCES:
        parts = zip(*(x.split(MOST_SEQUENCES) for x in (queries, keys, values, lengths)), strict=True)
        reads, totals = zip(*(read_pages(q, k, v, filled, scale) for q, k, v, filled in parts), strict=True)
        return torch.cat(reads), torch.cat(totals)
    starts = torch.arange(pages + 1, dtype=torch.int32, device=keys.device)
    query, key, value = (x.to(keys.dtype).contiguous().view(-1, 1, size) for x in (queries, keys, values))
    read, total = varlen_attn(
        query,
        key,
        value,
        starts * width,
        starts * cells,
        width,
        cells,
        return_aux=AuxRequest(lse=True),
        scale=scale,
        seqused_k=lengths,
    )
    return read.reshape(pages, width, size), total.reshape(pages, width, 1)
