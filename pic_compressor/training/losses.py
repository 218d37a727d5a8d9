"""Losses over the vocabulary: compiled on a GPU, and elsewhere a few rows at a time, so that no logits are kept."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..backends.cuda.compiling import can_compile, compiled
from ..model.decoder.reader import Reader

CHUNK_LOGITS = 1 << 24


def token_losses(reader: Reader, hidden: Tensor, targets: Tensor) -> Tensor:
    """For each row of `hidden`: cross-entropy if `targets` are ids, KL(teacher ‖ student) if they are last states."""

    is_compiled = can_compile(hidden.device) and not reader.checkpoints

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        targets = reader.decoder.logits(targets) if targets.is_floating_point() else targets
        return (compiled(_losses) if is_compiled else _losses)(reader.decoder.logits(hidden), targets)

    rows = max(1, CHUNK_LOGITS // reader.config.vocab_size)
    if is_compiled or len(hidden) <= rows:
        return loss(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    student = logits.float().log_softmax(dim=-1)
    if not targets.is_floating_point():
        return F.nll_loss(student, targets, reduction="none")
    return F.kl_div(student, targets.float().log_softmax(dim=-1), reduction="none", log_target=True).sum(dim=-1)
