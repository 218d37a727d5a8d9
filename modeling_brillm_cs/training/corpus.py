"""Token streams: encoding documents, holding some out, and cutting the rest into training windows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

CHARACTERS_PER_BATCH = 500_000
MAX_HELD_OUT = 160_000


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[Tensor]:
    """Each document's ids, after the end token that stands between documents."""
    documents: list[Tensor] = []
    batch, size = [], 0
    for number, text in enumerate(tqdm(texts, desc="Tokenizing", unit="doc", delay=2), 1):
        batch.append(text)
        size += len(text)
        if size >= CHARACTERS_PER_BATCH or number == len(texts):
            for encoding in tokenizer.backend_tokenizer.encode_batch_fast(batch):
                documents.append(torch.tensor([tokenizer.eos_token_id, *encoding.ids], dtype=torch.int32))
            batch, size = [], 0
    return documents


def hold_out(documents: Sequence[Tensor], share: float) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The training stream, and two held-out halves: one to fit gates on, one to measure on.

    Documents are shuffled in a fixed order, whatever the run's seed. The cuts are by tokens, so one long text works.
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
    """Windows of `length` predictions. Neighbours share a token, and the last ends with the stream, so none is lost."""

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
