"""Teaches a selector which cells to keep, without labels or training: a ridge regression onto the oracle's scores."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..model.configuration_pic import PicCompressorConfig
from ..model.decoder.branches import Tree
from ..model.hub.card import record_stage, round_weights
from ..model.inputs.pixels import is_image
from ..model.inputs.salience import count_rarity
from ..model.inputs.segments import segment_edges
from ..model.inputs.vision import Picture
from ..model.memory.tensor_file import read_tensors, write_tensors
from ..model.modeling_pic import PicCompressorModel
from ..model.writers.oracle import Oracle
from .corrections import fit_scales
from .drawings import draw
from .focus_heads import find_focus_heads
from .samples import OPENINGS, Progress, write_samples

CALIBRATION_VERSION = 3  # raise it when the method changes, so that no stale result is reused
CALIBRATED_SETTINGS: dict[str, Any] = {
    "context_slots": 128,
    "answer_opening": 'The answer is "',
    "system_prompt": "You answer questions from the text that you are given.",
}
VISION_SETTINGS: dict[str, Any] = {"answer_opening": "", "ratio": 8}  # these models are trained to answer briefly
PICTURE_REQUESTS = ("Read out all the text in this image.", "Describe this image in detail.")
DRAWINGS, MAX_PICTURES, REPLY_TOKENS = 6, 16, 112
SAMPLES, SAMPLE_TOKENS = len(OPENINGS), 256
MIN_TOKENS = 16
# Of writing the samples, fitting the scales and finding the heads, beside judging the samples.
WRITING_COST, SCALING_COST, FOCUS_COST = 0.6, 0.6, 0.1
FLOOR_QUANTILE = 0.75  # cells worth less than this are dropped at 4x, and how much less is of no use to learn
HEAD_WEIGHT = 0.7  # of a head's mean worth. Repeating a text leans on fewer heads than answering does
SALIENCE_WEIGHT = 0.3  # questions ask for names and numbers, more than a repeat shows
RIDGES = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)  # for each token


def calibrated_model(
    model_class: type[PicCompressorModel],
    decoder: str | os.PathLike[str] | PreTrainedModel,
    data: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    revision: str | None,
    options: dict[str, Any],
) -> PicCompressorModel:
    """`PicCompressorModel.from_decoder`, whose arguments these are."""
    loaded = decoder if isinstance(decoder, nn.Module) else None
    name = os.fspath(decoder) if loaded is None else getattr(loaded, "name_or_path", "")
    if not name and tokenizer is None:
        raise ValueError("This decoder was not loaded from a folder or the Hub, so give its tokenizer too.")
    given = PicCompressorConfig.take_fields(options)
    settings = CALIBRATED_SETTINGS | given
    config = PicCompressorConfig(base_model=name or type(loaded).__name__, base_revision=revision, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config, loaded, tokenizer, **options)
    model.config.update(VISION_SETTINGS | given if model.layout.vision else {})
    calibrate(model, data)
    return model


def calibrate(model: PicCompressorModel, data: Any = None) -> None:
    """Fit an untrained model's scores on about 8,000 tokens of `data`, or of text that its decoder writes.

    A vision-language model also takes the images among `data`, or else drawn ones.
    """
    if model.config.form != "selected":
        raise ValueError("Calibration chooses among keys and values: it needs carrier='kv' and form='selected'.")
    given = [] if data is None else [data] if isinstance(data, str) or is_image(data) else list(data)
    images = [item for item in given if _is_picture(item)]
    texts = [item for item in given if not _is_picture(item)]
    samples = None if data is None or (images and not texts) else _cut_samples(model, texts)
    if model.layout.vision and not images:
        images = [drawing.image for drawing in draw(DRAWINGS)]
    tokenized = map(model.layout.tokenize, images[:: len(images) // (MAX_PICTURES + 1) + 1])
    pictures = [picture for picture in tokenized if isinstance(picture, Picture)]
    file = _cache_file(model, samples, pictures)
    try:
        fitted, facts = read_tensors(file, "calibration", CALIBRATION_VERSION)
        _apply(model, fitted)
        model.config.focus_heads = json.loads(facts["focus_heads"])
    except (OSError, ValueError):
        fitted, facts = _fit(model, samples)
        fitted |= _fit_pictures(model, pictures)
        with suppress(OSError, ValueError):  # without a cache the next call is only slower
            file.unlink(missing_ok=True)
            write_tensors(file, "calibration", CALIBRATION_VERSION, (fitted, facts))
    source = "text that the decoder wrote" if samples is None else None
    sizes = {"tokens": int(facts["tokens"]), **({"pictures": len(pictures)} if pictures else {})}
    record_stage(model, {"objective": "calibration", "data": source, **sizes})


def _is_picture(item: Any) -> bool:
    return is_image(item) or isinstance(item, Picture)


def _apply(model: PicCompressorModel, fitted: dict[str, Tensor]) -> None:
    model.compressor.load_state_dict(fitted, strict=False)
    round_weights(model)


def _cache_file(model: PicCompressorModel, samples: list[list[int]] | None, pictures: list[Picture]) -> Path:
    data = [samples, [picture.digest for picture in pictures]]
    key = json.dumps([CALIBRATION_VERSION, model.fingerprint, model.layout.sink, model.layout.turn_end, data])
    return cached_assets_path("brillm-pic", subfolder="calibrations") / hashlib.sha256(key.encode()).hexdigest()[:32]


def _cut_samples(model: PicCompressorModel, texts: Sequence[str]) -> list[list[int]]:
    """Pieces from all over the texts. Only as much is tokenised as may be needed."""
    span = 8 * SAMPLE_TOKENS  # characters
    runs = [(text, at) for text in map(_check_text, texts) for at in range(0, len(text), span)]
    pieces = []
    for text, at in runs[:: max(1, len(runs) // (8 * SAMPLES))]:
        tokens = model.layout.tokenize(text[at : at + span])
        edges = segment_edges(tokens, SAMPLE_TOKENS)
        pieces += [
            tokens.ids[start:end] for start, end in zip(edges, edges[1:], strict=False) if end - start >= MIN_TOKENS
        ]
    if not pieces:
        raise ValueError(
            f"data holds no text of {MIN_TOKENS} tokens or more. Give the texts themselves, or leave it out."
        )
    count = min(len(pieces), round(len(pieces) * SAMPLES * SAMPLE_TOKENS / sum(map(len, pieces))))
    return [pieces[number * len(pieces) // count] for number in range(count)]


def _check_text(text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"data takes texts and images, not {type(text).__name__}.")
    return text


def _fit(model: PicCompressorModel, samples: list[list[int]] | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    judged = sum(map(len, samples)) if samples else SAMPLES * SAMPLE_TOKENS
    total = judged * (1 + SCALING_COST + FOCUS_COST + (0 if samples else WRITING_COST))
    shape = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
    with tqdm(total=total, desc=f"Calibrating {model.decoder_name}, once", bar_format=shape, mininterval=1) as bar:
        oracle, regression = Oracle(model.reader), Regression()
        length = min(SAMPLE_TOKENS, oracle.longest)
        samples = samples or write_samples(model, length, Progress(bar, WRITING_COST))
        for ids in samples:
            inputs, worth = oracle(ids[:length])
            regression.add(inputs, worth.logaddexp(worth.flatten().quantile(FLOOR_QUANTILE)))
            bar.update(len(ids))
        fitted = _scores(model, "selector", regression, HEAD_WEIGHT, SALIENCE_WEIGHT)
        _apply(model, fitted := fitted | {"rarity": count_rarity(samples, model.config.vocab_size).half()})
        scales = fit_scales(model, [ids[:length] for ids in samples], bar, SCALING_COST * judged)
        _apply(model, fitted := fitted | {"selector.scale": scales.half()})
        find_focus_heads(model, list(map(model.layout.text, samples)))
        bar.update(total - bar.n)
    return fitted, {"tokens": str(regression.tokens), "focus_heads": json.dumps(model.config.focus_heads)}


def _fit_pictures(model: PicCompressorModel, pictures: list[Picture]) -> dict[str, Tensor]:
    """A picture cannot be repeated, so its cells are judged by the decoder's own description and transcript of it."""
    if not pictures:
        return {}
    oracle, regression, layout = Oracle(model.reader), Regression(), model.layout
    requests = [layout.ids(request) + layout.turn_end for request in PICTURE_REQUESTS]
    for picture in tqdm(pictures, desc="Calibrating on pictures, once"):
        replies = model.continue_trees([layout.context(picture)], [Tree([], requests)], REPLY_TOKENS)
        following = [token for request, reply in zip(requests, replies, strict=True) for token in request + reply]
        regression.add(*oracle.judge(picture.embeddings, following))
    _apply(model, fitted := _scores(model, "picture_selector", regression, 1, 0))
    return fitted


def _scores(
    model: PicCompressorModel, selector: str, regression: "Regression", head_weight: float, salience_weight: float
) -> dict[str, Tensor]:
    """The weights by which that selector scores cells."""
    weights, means = regression.solve()
    by_features = torch.zeros_like(model.compressor.get_parameter(f"{selector}.shared_score"))
    by_features[0] = salience_weight
    scores = {"token_score": weights, "head_score": head_weight * (means - means.mean()), "shared_score": by_features}
    return {f"{selector}.{name}": tensor.half() for name, tensor in scores.items()}


class Regression:
    """The normal equations of every layer. Each sample is centred, as the selector centres a segment's scores."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []
        self.tokens = 0

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """(layers, tokens, hidden) and (layers, tokens, heads)"""
        x, y = (rows - rows.mean(dim=1, keepdim=True) for rows in (inputs, targets))
        terms = [x.mT @ x, x.mT @ y, y.square().sum(dim=(1, 2)), targets.sum(dim=1)]
        self.sums = [total.add_(term) for total, term in zip(self.sums, terms, strict=True)] if self.sums else terms
        self.tokens += inputs.shape[1]

    def solve(self) -> tuple[Tensor, Tensor]:
        """Weights (layers, heads, hidden), and each head's mean. Generalised cross-validation picks each ridge."""
        weights, ridges = [], self.tokens * torch.tensor(RIDGES, dtype=torch.float64)[:, None]
        for xx, xy, yy in zip(*self.sums[:3], strict=True):
            spectrum, basis = torch.linalg.eigh(xx.cpu().double())
            along, inverses = basis.T @ xy.cpu().double(), 1 / (spectrum + ridges)
            explained = (along.square().sum(dim=1) * inverses * (2 - spectrum * inverses)).sum(dim=1)
            freedom = (self.tokens - (spectrum * inverses).sum(dim=1)).clamp(min=1)
            best = ((float(yy) - explained) / freedom.square()).argmin()
            weights.append((basis @ (inverses[best, :, None] * along)).T.float())
        return torch.stack(weights), self.sums[3].cpu() / self.tokens
