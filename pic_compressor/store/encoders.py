"""The small models that compare a question with a text: a sentence embedder, and a cross-encoder that ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.utils import cached_file

from _brillm_pic.progress import working

FILES = ("config.json", "model.safetensors", "tokenizer.json")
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
    truncation = "longest_first"

    def __init__(self, checkpoint: Checkpoint, auto_class: Any, device: torch.device) -> None:
        name, revision = checkpoint.name, checkpoint.revision
        try:
            with working(f"Loading {name}"):
                # From a folder, nothing is asked of the Hub. AutoTokenizer would take longer to load than the model.
                folder, *_ = [Path(cached_file(name, file, revision=revision)).parent for file in FILES]
                self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
                self.model = auto_class.from_pretrained(folder).to(device).eval()
        except OSError as error:
            raise OSError(
                f"Searching by meaning needs {name}, which could not be loaded. To search by words alone, "
                f'give the store embedder="none", or `index --embedder none`. The cause: {error}'
            ) from error
        self.window = checkpoint.window
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.window, strategy=self.truncation)

    def _read(self, texts: Sequence[str | tuple[str, str]]) -> Iterator[tuple[list[int], Any, torch.Tensor]]:
        """Batches of windows: the text that each is of, the model's output, and the mask. No token is left out."""
        encodings = enumerate(self.tokenizer.encode_batch(texts))
        windows = [(owner, window) for owner, first in encodings for window in (first, *first.overflowing)]
        windows.sort(key=lambda owned: -len(owned[1]))
        while windows:
            longest = len(windows[0][1])
            alike = windows[: max(1, BATCH_TOKENS // longest)]
            batch = [(owner, window) for owner, window in alike if len(window) >= 0.9 * longest]  # padding is wasted
            windows = windows[len(batch) :]
            rows = [torch.tensor([window.ids, window.type_ids, window.attention_mask]).T for _, window in batch]
            ids, types, mask = pad_sequence(rows, batch_first=True).to(self.model.device).unbind(dim=2)
            with torch.inference_mode():
                output = self.model(input_ids=ids, token_type_ids=types, attention_mask=mask)
            yield [owner for owner, _ in batch], output, mask


class Embedder(Encoder):
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, width): the direction of the mean of each text's last states."""
        sums = np.zeros((len(texts), WIDTH), np.float32)
        for owners, output, mask in self._read(list(texts)):
            np.add.at(sums, owners, (output.last_hidden_state * mask[..., None]).sum(dim=1).float().cpu().numpy())
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class Ranker(Encoder):
    truncation = "only_second"

    def __call__(self, question: str, texts: Sequence[str]) -> np.ndarray:
        """(texts,): the logit that each text, in its best window, answers `question`."""
        first = self.tokenizer.encode("", question, add_special_tokens=False)
        offsets = [offset for window in (first, *first.overflowing) for offset in window.offsets]
        # Of a long message it reads the end, where the request usually is.
        start, _ = (offsets or [(0, 0)])[-self.window // 4 :][0]
        logits = np.full(len(texts), -np.inf, np.float32)
        for owners, output, _ in self._read([(question[start:], text) for text in texts]):
            np.maximum.at(logits, owners, output.logits[:, 0].float().cpu().numpy())
        return logits


@cache
def load_embedder(name: str, device: torch.device) -> Embedder:
    return Embedder(EMBEDDERS[name], AutoModel, device)


@cache
def load_ranker(device: torch.device) -> Ranker:
    return Ranker(RANKER, AutoModelForSequenceClassification, device)
