"""The small models that compare a question with a text: a sentence embedder, and a cross-encoder that ranks."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import regex
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

BATCH_TOKENS = 2048
ENGLISH = regex.compile(r"\b(the|of|and|to|is|what|how|which|when|where|who|with)\b", regex.IGNORECASE)
WIDTH = 384  # of every embedder's vectors


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str
    window: int  # the most tokens that it was trained on


# Their vectors are part of the store's format: another revision needs another name.
EMBEDDERS = {
    "english": Checkpoint("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", 256),
    "multilingual": Checkpoint(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "e8f8c211226b894fcb81acc59f3b34ba3efd5f42", 128
    ),
}
RANKER = Checkpoint("cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a", 512)


def is_latin(text: str) -> bool:
    """Whether the English models can read it. To them, all texts in another script look alike."""
    return len(regex.findall(r"\p{Latin}", text)) >= 3 * len(regex.findall(r"[^\p{Latin}\P{L}]", text))


def is_english(question: str, texts: Sequence[str]) -> bool:
    together = " ".join([question, *texts])
    return is_latin(question) and is_latin(together) and bool(ENGLISH.search(together))


class Encoder:
    def __init__(self, checkpoint: Checkpoint, auto_class: Any, device: torch.device) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(checkpoint.name, revision=checkpoint.revision)
            self.model = auto_class.from_pretrained(checkpoint.name, revision=checkpoint.revision).to(device).eval()
        except OSError as error:
            raise OSError(
                f"Searching by meaning needs {checkpoint.name}, which could not be loaded. To search by words alone, "
                f'give the store embedder="none", or `index --embedder none`. The cause: {error}'
            ) from error
        self.window = checkpoint.window
        self._lock = threading.Lock()  # a call changes the tokenizer's settings

    def _read(self, *texts: list[str]) -> Iterator[tuple[list[int], Any, torch.Tensor]]:
        """Batches of windows: the text that each is of, the model's output, and the mask. No token is left out."""
        with self._lock:
            options = {"max_length": self.window, "return_overflowing_tokens": True}
            windows = self.tokenizer(*texts, truncation="only_second" if len(texts) > 1 else True, **options)
        owners = windows.pop("overflow_to_sample_mapping")
        order = sorted(range(len(owners)), key=lambda at: -len(windows["input_ids"][at]))
        while order:
            longest = len(windows["input_ids"][order[0]])
            alike = order[: max(1, BATCH_TOKENS // longest)]
            batch = [at for at in alike if len(windows["input_ids"][at]) >= 0.9 * longest]  # padding is wasted work
            order = order[len(batch) :]
            rows = {name: [values[at] for at in batch] for name, values in windows.items()}
            inputs = self.tokenizer.pad(rows, return_tensors="pt", verbose=False).to(self.model.device)
            with torch.inference_mode():
                output = self.model(**inputs)
            yield [owners[at] for at in batch], output, inputs["attention_mask"]


class Embedder(Encoder):
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, width): the direction of the mean of each text's last states."""
        sums = np.zeros((len(texts), WIDTH), np.float32)
        for owners, output, mask in self._read(list(texts)):
            np.add.at(sums, owners, (output.last_hidden_state * mask[..., None]).sum(dim=1).float().cpu().numpy())
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class Ranker(Encoder):
    def __call__(self, question: str, texts: Sequence[str]) -> np.ndarray:
        """(texts,): the logit that each text, in its best window, answers `question`."""
        with self._lock:
            offsets = self.tokenizer(question, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # Of a long message it reads the end, where the request usually is.
        start, _ = (offsets["offset_mapping"] or [(0, 0)])[-self.window // 4 :][0]
        logits = np.full(len(texts), -np.inf, np.float32)
        for owners, output, _ in self._read([question[start:]] * len(texts), list(texts)):
            np.maximum.at(logits, owners, output.logits[:, 0].float().cpu().numpy())
        return logits


@cache
def load_embedder(name: str, device: torch.device) -> Embedder:
    return Embedder(EMBEDDERS[name], AutoModel, device)


@cache
def load_ranker(device: torch.device) -> Ranker:
    return Ranker(RANKER, AutoModelForSequenceClassification, device)
