"""Learned salience: how likely each token is to be asked for, judged from the tokens around it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..attention.packing import Packing
from ..inputs.segments import Segment
from .batch import unit_rms

FEATURES = 3
WIDTH = 64
DILATIONS = (1, 2, 4, 8, 1)  # 16 tokens to either side
EMBEDDING_SCALE = 0.3
LEAD_TOKENS = 48
START_LOGIT = -4.0  # about the share of tokens that lie in any one answer
SALIENCE_SHIFT = 8.0  # brings logits into the range that rarity has
BATCH_SEGMENTS = 16


def segment_features(segment: Segment) -> np.ndarray:
    """(tokens, FEATURES): a token's counted salience, whether it is new to the segment, and how near the start."""
    places = np.arange(len(segment.ids))
    is_new = np.isin(places, np.unique(segment.ids, return_index=True)[1])
    return np.stack([(segment.salience - 5) / 4, is_new, np.exp(-places / LEAD_TOKENS)], axis=1)


class Scorer(nn.Module):
    """Dilated convolutions over the base's input embeddings. `fit_salience` trains it, and nothing else does."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(hidden + FEATURES, WIDTH, 1), nn.Conv1d(WIDTH, 1, 1)
        self.mixers = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 3, padding=d, dilation=d) for d in DILATIONS)
        self.requires_grad_(False)

    def forward(self, segments: Sequence[Segment], embed: Callable[[Tensor], Tensor]) -> Tensor:
        """A logit for each token of the segments, packed."""
        like = self.first.weight
        packing = Packing([len(segment.ids) for segment in segments], like.device)
        ids = torch.from_numpy(np.concatenate([segment.ids for segment in segments])).to(like.device)
        features = torch.from_numpy(np.concatenate(list(map(segment_features, segments)))).to(like)
        states = self.first(packing.pad(torch.cat([EMBEDDING_SCALE * unit_rms(embed(ids).to(like)), features], 1)).mT)
        for mixer in self.mixers:
            states = states + mixer(F.gelu(states) * packing.real[:, None])
        return packing.pack(self.last(F.gelu(states))[:, 0]).float() + START_LOGIT

    @torch.no_grad()
    def salience(self, segments: Sequence[Segment], embed: Callable[[Tensor], Tensor]) -> np.ndarray:
        logits = [self(segments[at : at + BATCH_SEGMENTS], embed) for at in range(0, len(segments), BATCH_SEGMENTS)]
        return F.softplus(torch.cat(logits) + SALIENCE_SHIFT).cpu().numpy()
