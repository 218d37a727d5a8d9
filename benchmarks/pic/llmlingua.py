"""LLMLingua-2 as a peer: its token classifier scores each word, and the best words are kept, in order."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

MODEL = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"
KEEP = 1  # the classifier's label for a word to preserve


class LlmLingua:
    """Shortens a text to the tokens that a memory at `ratio` has slots, as the decoder's `tokenize` counts them."""

    def __init__(
        self, tokenize: Callable[[str], list[int]], ratio: float, dtype: Any = torch.float32, device: Any = "cpu"
    ) -> None:
        self.tokenize, self.ratio = tokenize, ratio
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.classifier = AutoModelForTokenClassification.from_pretrained(MODEL, dtype=dtype, device_map=device)

    @torch.no_grad()
    def keep_scores(self, chunks: list[list[int]]) -> Iterator[list[float]]:
        """Chunks of one length run together, so that none is padded."""
        size = 4 if self.classifier.device.type == "cpu" else 64
        for _, group in groupby(chunks, key=len):
            for batch in torch.tensor(list(group), device=self.classifier.device).split(size):
                yield from self.classifier(batch).logits.softmax(dim=-1)[..., KEEP].tolist()

    def word_scores(self, text: str) -> dict[tuple[int, int], float]:
        """The mean probability of each word's pieces, by the word's characters."""
        chunks = self.tokenizer(text, truncation=True, max_length=512, return_overflowing_tokens=True)
        pieces = defaultdict(list)
        for chunk, scores in zip(chunks.encodings, self.keep_scores(chunks["input_ids"]), strict=True):
            for word, span, score in zip(chunk.word_ids, chunk.offsets, scores, strict=True):
                if word is not None:
                    pieces[word].append((span, score))
        return {(own[0][0][0], own[-1][0][1]): fmean(score for _, score in own) for own in pieces.values()}

    def __call__(self, text: str) -> str:
        scores, budget = self.word_scores(text), math.ceil(len(self.tokenize(text)) / self.ratio)
        best = sorted(scores, key=scores.__getitem__, reverse=True)
        # The fewest words that reach the budget, so the peer's last word may run over.
        count = bisect_left(range(len(best)), budget, key=lambda n: len(self.tokenize(spell(text, best[:n]))))
        return spell(text, best[:count])


def spell(text: str, spans: list[tuple[int, int]]) -> str:
    """The words in order; those that touch in the text, such as 3.5, still touch."""
    ends = {end for _, end in spans}
    return "".join(" " * (start not in ends) + text[start:end] for start, end in sorted(spans)).strip()
