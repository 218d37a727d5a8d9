"""Keeps on disk what the encoders and the reader compute, so that a run can be stopped, or repeated at no cost."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from pic_compressor import Memory, PicCompressorModel
from pic_compressor.model.answer_text import AnswerText
from pic_compressor.store import encoders, index, search
from pic_compressor.store.answers import candidates, ranking, spans


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def weights_digest(model: PicCompressorModel) -> str:
    """It changes with the decoder, its precision, the compressor and the answer adapter."""
    files = sorted(Path(model.name_or_path).rglob("*.safetensors"))
    return digest(model.fingerprint, model.reader.weight_bits, [hashlib.sha256(f.read_bytes()).digest() for f in files])


class Remembered:
    """Stands in for the three calls that take a question's time."""

    def __init__(self, connection: sqlite3.Connection, model: PicCompressorModel) -> None:
        self.connection, self.weights = connection, weights_digest(model)
        connection.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, json TEXT)")

    def each(self, scope: object, items: Sequence[Any], compute: Callable[[list[Any]], list[Any]]) -> list[Any]:
        keys = [digest(scope, item) for item in items]
        query = "SELECT key, json FROM results WHERE key IN (SELECT value FROM json_each(?))"
        known = dict(self.connection.execute(query, [json.dumps(keys)]))
        if missing := {key: item for key, item in zip(keys, items, strict=True) if key not in known}:
            new = dict(zip(missing, map(json.dumps, compute(list(missing.values()))), strict=True))
            self.connection.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", new.items())
            self.connection.commit()
            known |= new
        return [json.loads(known[key]) for key in keys]

    def load_embedder(self, name: str, device: torch.device) -> Callable[[Sequence[str]], np.ndarray]:
        def embed(texts: list[str]) -> list[Any]:
            return encoders.load_embedder(name, device)(texts).tolist()

        return lambda texts: np.array(self.each(name, texts, embed), np.float32)

    def load_ranker(self, device: torch.device) -> Callable[[str, Sequence[str]], np.ndarray]:
        def rank(question: str, texts: Sequence[str]) -> np.ndarray:
            logits = self.each(question, texts, lambda new: encoders.load_ranker(device)(question, new).tolist())
            return np.array(logits, np.float32)

        return rank

    def read_span(
        self, model: PicCompressorModel, question: str, context: Sequence[str | Memory], *arguments: Any
    ) -> AnswerText:
        def read(_: object) -> list[Any]:
            span = spans.read_span(model, question, context, *arguments)
            return [[span, span.is_cut, span.log_probability, span.decline_probability]]

        parts = [part if isinstance(part, str) else (part.spans, part.num_tokens) for part in context]
        return AnswerText(*self.each(self.weights, [(question, parts, arguments)], read)[0])


@contextmanager
def remembering(file: Path, model: PicCompressorModel) -> Iterator[None]:
    with closing(sqlite3.connect(file)) as connection:
        remembered = Remembered(connection, model)
        with (
            patch.object(index, "load_embedder", remembered.load_embedder),
            patch.object(search, "load_ranker", remembered.load_ranker),
            patch.object(ranking, "load_ranker", remembered.load_ranker),
            patch.object(candidates, "read_span", remembered.read_span),
        ):
            yield
