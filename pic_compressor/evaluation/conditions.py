"""What the decoder reads in each condition of an evaluation."""

import math
from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

from ..model.modeling_pic import Context, PicCompressorModel

CHUNK_DOCUMENTS = 16


def describe_setting(model: PicCompressorModel, ratio: float) -> dict[str, str | float]:
    """What every result says of how it was measured."""
    return {"carrier": model.config.carrier, "ratio": ratio, "dtype": str(model.dtype).removeprefix("torch.")}


def truncate(model: PicCompressorModel, text: str, ratio: float) -> str:
    """The start of `text`, in as many tokens as its memory has slots."""
    tokens = model.layout.tokenize(text)
    return text[: [*tokens.starts, len(text)][math.ceil(len(tokens.ids) / ratio)]]


def conditions(
    model: PicCompressorModel, texts: Sequence[str], ratio: float
) -> Iterator[tuple[list[int], dict[str, list[Context]]]]:
    """A few documents at a time: their indices, and their contexts in each condition.

    A chunk takes documents from all over the set, so that the other document is seldom from the same article.
    """
    if len(texts) < 2:
        raise ValueError("An evaluation needs at least 2 documents: one control reads another document's memory.")
    chunks = math.ceil(len(texts) / CHUNK_DOCUMENTS)
    for first in tqdm(range(chunks), desc="Evaluating", delay=3):
        indices = list(range(first, len(texts), chunks))
        own, half = [texts[i] for i in indices], len(indices) // 2
        memories = model.compress(own, ratio=ratio)
        yield (
            indices,
            {
                "memory": [*memories],
                "full_text": [*own],
                "truncation": [truncate(model, text, ratio) for text in own],
                "other_memory": [*memories[half:], *memories[:half]],
                "no_context": [None] * len(own),
            },
        )
