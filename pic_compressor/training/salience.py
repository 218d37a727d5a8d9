"""Trains the scorer of learned salience on where answers lie. It needs no pass through the language model."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F
from tqdm.auto import tqdm

from ..blocks import Segment, Tokens, count_slots
from ..data import Passage, Question
from ..modeling_pic import PicCompressorModel
from ..scorer import BATCH_SEGMENTS

RATE = 4e-3
WEIGHT_DECAY = 0.05
MIN_STEPS = 100  # a small set is passed over several times
SHORT_ANSWER = 4  # tokens; those of longer answers count for less
# The decoder reads runs of words far better than single ones, so most of a token's target goes to its neighbours.
SPREAD_SHARE = 2 / 3
SPREAD = np.exp(-(np.arange(-6, 7) ** 2) / 8)


def answer_tokens(tokens: Tokens, question: Question) -> range:
    """Where the answer first stands in the text; nowhere, if it is not there word for word."""
    if (at := tokens.text.find(answer := question.answers[0])) < 0:
        return range(0)
    return range(bisect_right(tokens.starts, at) - 1, bisect_left(tokens.starts, at + len(answer)))


def answer_targets(tokens: Tokens, passage: Passage) -> np.ndarray:
    """For each token, the share of the questions whose answer lies on it or near it."""
    hits = np.zeros(len(tokens.ids))
    for question in passage.questions:
        if span := answer_tokens(tokens, question):
            hits[span] += min(1, SHORT_ANSWER / len(span)) ** 0.75 / len(passage.questions)
    near = np.convolve(np.pad(hits, len(SPREAD) // 2, "reflect"), SPREAD / SPREAD.sum(), "valid")
    return SPREAD_SHARE * near + (1 - SPREAD_SHARE) * hits


def fit_salience(model: PicCompressorModel, passages: Sequence[Passage], seed: int = 0) -> None:
    """Teach a model with `salience="learned"` which tokens are asked for. It comes after `fit_rarity`."""
    if (scorer := model.compressor.scorer) is None:
        raise ValueError("This model counts its salience. To learn it, set salience='learned' in the config.")
    rows: list[tuple[Segment, np.ndarray]] = []
    for passage in tqdm(passages, desc="Finding answers", delay=3, disable=None):
        tokens = model.source_layout.tokenize(passage.text)
        if (targets := answer_targets(tokens, passage)).any():
            segments = model.counted_segments(tokens, len(tokens.ids))
            rows += [(own, targets[own.first_slot : own.first_slot + own.slots]) for own in segments]
    if not rows:
        raise ValueError("Learned salience needs answers that stand word for word in their passages, and none does.")
    rows.sort(key=lambda row: len(row[1]))
    batches = [rows[at : at + BATCH_SEGMENTS] for at in range(0, len(rows), BATCH_SEGMENTS)]
    batches *= -(-MIN_STEPS // len(batches))
    random.Random(seed).shuffle(batches)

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


def within_reach(model: PicCompressorModel, passages: Sequence[Passage], share: float) -> list[Passage]:
    """The questions of whose answers at least `share` is among the most salient tokens, one for each slot.

    An `embeddings` slot starts as one such token. Copying a token that no slot starts as takes very long to learn, and
    meanwhile its large loss drowns out the rest.
    """
    chosen = []
    for passage in tqdm(passages, desc="Choosing questions", delay=3, disable=None):
        tokens = model.source_layout.tokenize(passage.text)
        slots = count_slots(len(tokens.ids), model.config.ratio, None)
        salience = np.concatenate([segment.salience for segment in model.segments(tokens, slots)])
        is_kept = salience >= np.sort(salience)[-slots]
        spans = ((question, answer_tokens(tokens, question)) for question in passage.questions)
        if questions := [question for question, span in spans if span and is_kept[span].mean() >= share]:
            chosen.append(Passage(passage.text, questions))
    return chosen
