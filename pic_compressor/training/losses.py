"""Losses over the vocabulary, a few rows at a time, so that no (tokens, vocabulary) matrix is ever kept."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..model.decoder.reader import Reader

CHUNK_LOGITS = 1 << 24


def token_losses(reader: Reader, hidden: Tensor, targets: Tensor) -> Tensor:
    """For each row of `hidden`: cross-entropy if `targets` are ids, KL(teacher ‖ student) if they are last states."""

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        student = reader.decoder.logits(hidden).float().log_softmax(dim=-1)
        if not targets.is_floating_point():
            return F.nll_loss(student, targets, reduction="none")
        teacher = reader.decoder.logits(targets).float().log_softmax(dim=-1)
        return F.kl_div(student, teacher, reduction="none", log_target=True).sum(dim=-1)

    rows = max(1, CHUNK_LOGITS // reader.config.vocab_size)
    if len(hidden) <= rows:
        return loss(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks])
