"""Trains the scorer of learned salience on where answers lie. It needs no pass through the language model."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F
from tqdm.auto import tqdm

from ..data import Passage, Question
from ..model.inputs.segments import Segment, Tokens
from ..model.modeling_pic import PicCompressorModel
from ..model.writers.scorer import BATCH_SEGMENTS

RATE = 4e-3
WEIGHT_DECAY = 0.05
EPOCHS = 2
MIN_STEPS = 100  # a small set is passed over more often
# The decoder reads runs of words far better than single ones, so most of a token's target goes to its neighbours.
SPREAD_SHARE = 2 / 3
SPREAD = np.exp(-(np.arange(-6, 7) ** 2) / 8)
# A cue is a rare token of the question that stands near the answer. The decoder finds the answer by it.
CUE_WEIGHT, CONTEXTUAL_CUE_WEIGHT, CUE_TOKENS, CUE_RARITY = 0.25, 0.1, 12, 4.0
ANSWER_WEIGHT = 3.0  # shared among an answer's tokens, as a long one costs more slots and counts no more


def answer_targets(model: PicCompressorModel, tokens: Tokens, questions: Sequence[Question]) -> np.ndarray:
    """What each token is worth to the questions, from 0 to 1."""
    ids, worth = np.array(tokens.ids), np.zeros(len(tokens.ids))
    is_contextual = model.config.form == "states"  # such a slot brings its neighbours and cues along
    cue_weight = CONTEXTUAL_CUE_WEIGHT if is_contextual else CUE_WEIGHT
    cue_worth = cue_weight * (model.compressor.rarity[tokens.ids] / CUE_RARITY).clamp(max=1).float().cpu().numpy()
    for question in questions:
        if (at := tokens.text.find(answer := question.answers[0])) >= 0:
            first, last = bisect_right(tokens.starts, at) - 1, bisect_left(tokens.starts, at + len(answer))
            worth[first:last] += ANSWER_WEIGHT / (last - first)
            near = slice(max(first - CUE_TOKENS, 0), last + CUE_TOKENS)
            worth[near] += cue_worth[near] * np.isin(ids[near], model.source_layout.ids(" " + question.text))
    spread = np.convolve(np.pad(worth, len(SPREAD) // 2, "reflect"), SPREAD / SPREAD.sum(), "valid")
    share = 0 if is_contextual else SPREAD_SHARE
    return ((share * spread + (1 - share) * worth) / len(questions)).clip(max=1)


def fit_salience(model: PicCompressorModel, passages: Sequence[Passage], seed: int = 0) -> None:
    """Teach a model with `salience="learned"` which tokens are asked for. It comes after `fit_rarity`."""
    if (scorer := model.compressor.scorer) is None:
        raise ValueError("This model counts its salience. To learn it, set salience='learned' in the config.")
    rows: list[tuple[Segment, np.ndarray]] = []
    for passage in tqdm(passages, desc="Finding answers", delay=3, disable=None):
        tokens = model.source_layout.tokenize(passage.text)
        if passage.questions and (targets := answer_targets(model, tokens, passage.questions)).any():
            segments = model.compressor.counted_segments(tokens, len(tokens.ids))
            rows += [(own, targets[own.first_slot : own.first_slot + own.slots]) for own in segments]
    if not rows:
        raise ValueError("Learned salience needs answers that stand word for word in their passages, and none does.")
    rows.sort(key=lambda row: len(row[1]))
    batches = [rows[at : at + BATCH_SEGMENTS] for at in range(0, len(rows), BATCH_SEGMENTS)]
    rng, epochs = random.Random(seed), max(EPOCHS, -(-MIN_STEPS // len(batches)))
    batches = [batch for _ in range(epochs) for batch in rng.sample(batches, len(batches))]

    optimizer = torch.optim.AdamW(scorer.requires_grad_(True).parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=len(batches), pct_start=0.1)
    for batch in tqdm(batches, desc="Learning salience", delay=3, disable=None):
        logits = scorer([segment for segment, _ in batch], model.compressor.reader.embed)
        wanted = torch.from_numpy(np.concatenate([targets for _, targets in batch])).to(logits)
        F.binary_cross_entropy_with_logits(logits, wanted).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    for parameter in scorer.requires_grad_(False).parameters():
        parameter.copy_(parameter.half())  # as a 16-bit checkpoint will hold it, so that saving moves no block's edge
