"""LLMLingua-2 as a peer: its token classifier scores each word, and the best words are kept, in order."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

MODEL = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"
KEEP = 1  # the classifier's label for a word to preserve


class LlmLingua:
    """Shortens a text to the tokens that a memory at `ratio` has slots, as the decoder's `tokenize` counts them."""

    def __init__(self, tokenize: Callable[[str], list[int]], ratio: float) -> None:
        self.tokenize, self.ratio = tokenize, ratio
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.classifier = AutoModelForTokenClassification.from_pretrained(MODEL, dtype=torch.float32)

    @torch.no_grad()
    def word_scores(self, text: str) -> dict[tuple[int, int], float]:
        """The mean probability of each word's pieces, by the word's characters."""
        chunks = self.tokenizer(text, truncation=True, max_length=512, return_overflowing_tokens=True)
        pieces = defaultdict(list)
        for chunk in chunks.encodings:
            scores = self.classifier(torch.tensor([chunk.ids])).logits[0].softmax(dim=-1)[:, KEEP].tolist()
            for word, span, score in zip(chunk.word_ids, chunk.offsets, scores, strict=True):
                if word is not None:
                    pieces[word].append((span, score))
        return {(own[0][0][0], own[-1][0][1]): fmean(score for _, score in own) for own in pieces.values()}

    def __call__(self, text: str) -> str:
        scores, budget = self.word_scores(text), math.ceil(len(self.tokenize(text)) / self.ratio)
        kept: list[tuple[int, int]] = []
        for span in sorted(scores, key=scores.__getitem__, reverse=True):
            if len(self.tokenize(spell(text, kept))) >= budget:  # the peer's last word may run over
                break
            kept.append(span)
        return spell(text, kept)


def spell(text: str, spans: list[tuple[int, int]]) -> str:
    """The words in order; those that touch in the text, such as 3.5, still touch."""
    ends = {end for _, end in spans}
    return "".join(" " * (start not in ends) + text[start:end] for start, end in sorted(spans)).strip()
