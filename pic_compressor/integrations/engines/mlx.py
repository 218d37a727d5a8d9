"""Writes a prefix as a prompt cache of `mlx_lm`, through its own function."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache, save_prompt_cache

from ...model.hub.saving import check_replaceable, replacing
from .cells import Cells
from .trial import TOP_TOKENS, Trial

KIND = "a prompt cache that PIC wrote"
MARK = "pic-prompt-cache"
HEADER_BYTES = 1 << 18


class Mlx:
    """The model of that name in `mlx_lm`, which is refused unless it predicts as our decoder does."""

    def __init__(self, name: str, trial: Trial) -> None:
        self.name, self._model = name, mlx_lm.load(name)[0]
        self._sample = make_prompt_cache(self._model)  # which shows the shapes and the dtype that the model caches
        self._model(mx.array([trial.prefix[:1]]), cache=self._sample)
        shapes = [(layer.keys.shape[1], layer.keys.shape[3]) for layer in self._sample]
        is_alike = shapes == [(keys.shape[0], keys.shape[2]) for keys in trial.cells.keys]
        if not (is_alike and trial.is_passed(partial(self._predict, trial.cells))):
            raise ValueError(f"In mlx_lm, {name} is another model than the one that reads these memories.")

    def write(self, path: str, cells: Cells) -> None:
        check_destination(path)
        with replacing(path, KIND, _is_ours) as draft:
            named = draft.with_suffix(".safetensors")  # which MLX would add
            metadata = {"format": MARK, "model": self.name, "tokenizer_config": json.dumps({})}
            save_prompt_cache(str(named), self._cache(cells), metadata)
            named.rename(draft)

    def _cache(self, cells: Cells) -> list[Any]:
        cache = make_prompt_cache(self._model)
        for layer, sample, *halves in zip(cache, self._sample, cells.keys, cells.values, strict=True):
            layer.update_and_fetch(*(mx.array(half[None].float().numpy()).astype(sample.keys.dtype) for half in halves))
        return cache

    def _predict(self, cells: Cells, ids: list[int], following: int) -> dict[int, float]:
        logits = self._model(mx.array([ids]), cache=self._cache(cells))[0, -1].astype(mx.float32)
        logprobs = logits - mx.logsumexp(logits)
        top = mx.argsort(-logprobs)[:TOP_TOKENS]
        return dict(zip(top.tolist(), logprobs[top].tolist(), strict=True))


def check_destination(path: str) -> None:
    if not path.endswith(".safetensors"):
        raise ValueError(f"mlx_lm opens a prompt cache only if its name ends in .safetensors, and {path} does not.")
    check_replaceable(path, KIND, _is_ours)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"0.format":"{MARK}"'.encode() in file.read(HEADER_BYTES)
