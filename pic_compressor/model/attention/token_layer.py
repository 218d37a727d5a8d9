"""One layer of a cache: the keys and values of each row's own tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

MIN_ROOM = 32  # columns that are allocated ahead; and at least an eighth more, so that growing takes linear time


class TokenLayer(DynamicLayer):
    """`keys` and `values` are (rows, kv heads, columns, head size), or None until something is read.

    They are the first columns of two buffers, which are written in place unless there are gradients. Backends read
    only the buffers, so the views are made when they are asked for.
    """

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []
        self._length = self._capacity = 0  # columns. Buffers that are only held have no capacity

    @cached_property
    def keys(self) -> Any:
        return self._buffers[0].narrow(2, 0, self._length)

    @cached_property
    def values(self) -> Any:
        return self._buffers[1].narrow(2, 0, self._length)

    def get_seq_length(self) -> int:
        return self._length

    def resize(self, length: int) -> None:
        """Stand for that many of the buffers' columns."""
        self._length, self.is_initialized = length, True
        self.__dict__.pop("keys", None)
        self.__dict__.pop("values", None)

    def update(self, key: Tensor, value: Tensor, *args: Any, ahead: int = 0, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Append columns. `ahead` is the number that are known to follow."""
        before = self._length
        if torch.is_grad_enabled():
            held = [self.keys, self.values] if before else [key[:, :, :0], value[:, :, :0]]
            self.hold(*(torch.cat([old.to(new), new], dim=2) for old, new in zip(held, (key, value), strict=True)))
        else:
            self.extend(key, key.shape, ahead)
            self.keys[:, :, before:], self.values[:, :, before:] = key, value
        return self.keys, self.values

    def extend(self, like: Tensor, shape: Sequence[int], ahead: int, clear: bool = False) -> list[Tensor]:
        """Add columns of that shape, for the caller to fill. Returns the buffers behind `keys` and `values`."""
        before, after = self._length, self._length + shape[2]
        if self._capacity < after or self._buffers[0].dtype is not like.dtype:
            capacity = after + ahead + max(MIN_ROOM, after // 8)
            self.move_into([like.new_empty(*shape[:2], capacity, shape[3]) for _ in range(2)])
        self.resize(after)
        if clear:
            self.keys[:, :, before:], self.values[:, :, before:] = 0, 0
        return self._buffers

    def move_into(self, buffers: list[Tensor]) -> list[Tensor]:
        """Copy what has been read to the start of these, and write there from now on."""
        if self._length:
            buffers[0][:, :, : self._length], buffers[1][:, :, : self._length] = self.keys, self.values
        self._buffers, self._capacity = buffers, buffers[0].shape[2]
        self.resize(self._length)
        return buffers

    def is_in(self, buffers: list[Tensor]) -> bool:
        return self._buffers is buffers

    def hold(self, keys: Tensor, values: Tensor) -> None:
        """Stand for these tensors, which are never written to."""
        self._buffers, self._length, self._capacity = [keys, values], keys.shape[2], 0
        self.keys, self.values, self.is_initialized = keys, values, True
