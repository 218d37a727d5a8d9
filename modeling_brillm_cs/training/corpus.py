"""Token streams: encoding documents, holding some out, and cutting the rest into training windows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from _brillm_pic.sources import TABLE_SUFFIXES, TEXT_SUFFIXES
from _brillm_pic.walking import walk

from ..sources import read_documents

CHARACTERS_PER_BATCH = 500_000
MAX_HELD_OUT = 160_000
MAX_EVALUATION_CHARACTERS = 20_000_000
MAX_BYTES_PER_CHARACTER = 8  # JSON spells a Chinese character in six.
PIECE_START = re.compile("[ \u4e00-\u9fa5]|(?<!\n)\n")  # No token reaches across these places.


def read_at_most(characters: int, source: str, column: str, split: str) -> list[str]:
    """`read_documents`, for a job whose time or memory allows only so much text."""
    too_much = f"{source} is too large: this takes at most {characters:,} characters. Give it a sample of the text."
    path = Path(source).expanduser()
    files = [path]
    if source and path.is_dir():
        files = [file for file in walk(path).files if file.suffix.lower() in (*TEXT_SUFFIXES, *TABLE_SUFFIXES)]
    if sum(file.stat().st_size for file in files if file.is_file()) > characters * MAX_BYTES_PER_CHARACTER:
        raise ValueError(too_much)
    texts = read_documents(source, column, split)
    if sum(map(len, texts)) > characters:
        raise ValueError(too_much)
    return texts


def _parts(text: str) -> Iterator[str]:
    """The tokenizer takes about a hundred bytes a character, so it gets a long text in parts."""
    start = 0
    while cut := PIECE_START.search(text, start + CHARACTERS_PER_BATCH):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[Tensor]:
    """Each text's ids, after the end token that stands between documents.

    Args:
        tokenizer: From `train_tokenizer`, or a checkpoint's.
        texts: One string a document.

    Example:
        >>> documents = encode(tokenizer, ["One text.", "Another."])
    """
    documents = [[torch.tensor([tokenizer.eos_token_id], dtype=torch.int32)] for _ in texts]
    parts = [(document, part) for document, text in zip(documents, texts, strict=True) for part in _parts(text)]
    start = size = 0
    for end, (_, part) in enumerate(tqdm(parts, desc="Tokenizing", unit="text", delay=2), 1):
        size += len(part)
        if size >= CHARACTERS_PER_BATCH or end == len(parts):
            owners, batch = zip(*parts[start:end], strict=True)
            for document, encoding in zip(owners, tokenizer.backend_tokenizer.encode_batch_fast(batch), strict=True):
                document.append(torch.tensor(encoding.ids, dtype=torch.int32))
            start, size = end, 0
    return [torch.cat(document) for document in documents]


def hold_out(documents: Sequence[Tensor], share: float) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The training stream, and two held-out halves: one to fit gates on, one to measure on.

    Documents are shuffled in a fixed order, whatever the run's seed. The cuts are by tokens, so one long text works.

    Args:
        documents: From `encode`.
        share: Of the tokens, up to 160,000, for the two halves together.

    Example:
        >>> stream, gate_documents, test_documents = hold_out(encode(tokenizer, texts), share=0.03)
    """
    order = torch.randperm(len(documents), generator=torch.Generator().manual_seed(0))
    stream = torch.cat([documents[index] for index in order.tolist()])
    half = min(round(len(stream) * share), MAX_HELD_OUT) // 2
    if half < 3 or 2 * half >= len(stream):
        raise ValueError(
            f"The corpus has {len(stream):,} tokens, too few to hold out a share of {share:g} and train on the rest."
        )
    training, gates, test = stream.split([len(stream) - 2 * half, half, half])

    def as_documents(part: Tensor) -> list[Tensor]:
        return [piece for piece in part.tensor_split(torch.nonzero(part == stream[0])[:, 0]) if len(piece) > 1]

    return training, as_documents(gates), as_documents(test)


class Windows(Dataset):
    """Windows of `length` predictions. Neighbours share a token, and the last ends with the stream, so none is lost.

    Example:
        >>> Trainer(model, args, train_dataset=Windows(stream, length=256))
    """

    def __init__(self, stream: Tensor, length: int) -> None:
        self.stream, self.length = stream, min(length, len(stream) - 1)

    def __len__(self) -> int:
        return -(-(len(self.stream) - 1) // self.length)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if index >= len(self):
            raise IndexError(index)
        start = min(index * self.length, len(self.stream) - 1 - self.length)
        window = self.stream[start : start + self.length + 1].long()
        return {"input_ids": window, "labels": window}
