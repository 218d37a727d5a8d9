"""Notices quickly that a model is no longer what it was."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import itemgetter, methodcaller
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..attention.transfers import fetch
from .lazy_weights import LazyWeight
from .mirror import HOOK_TABLES

REACH = 8  # how far into a row or column a number that is not zero is looked for
MOST_NUMBERS = 1 << 16  # of a flat tensor. Packed weights are flat, and far longer than any vector
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def adapter_settings(modules: list[nn.Module]) -> list[Any]:
    return [
        [(name, getattr(x, "scaling", {}).get(name)) for name in x.active_adapters if not x.disable_adapters]
        for x in modules
        if isinstance(x, BaseTunerLayer)
    ]


def plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor's numbers. A quantised tensor subclass holds them in several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(tensor, name))
    else:
        yield tensor if type(tensor) is LazyWeight else tensor.data


class Snapshot:
    """A model's modules and hooks, where its tensors lie, and a number from every row and column of each.

    An edit through `.data`, such as PEFT's merge, moves no version counter, so only the numbers can show it. A lazy
    weight has none to read, and cannot be edited without ceasing to be one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, modules = model, _modules(model)
        self._fields, self._adapted = list(map(vars, modules)), [x for x in modules if isinstance(x, BaseTunerLayer)]
        tables, forwards = _wiring(self._fields)
        self._wiring, self._storage = ([table.copy() for table in tables], forwards), _storage(self._fields)
        self._settings = adapter_settings(self._adapted)
        self._tensors = list({id(x): x for x in _stored(self._fields)}.values())
        loaded = (plain for x in self._tensors if type(x) is not LazyWeight for plain in plain_tensors(x))
        self._samples = [_sampler(x.view(INTEGERS[x.element_size()])) for x in loaded if x.numel()]
        self._numbers = self._read()

    def compare(self) -> tuple[bool, bool]:
        """Whether the model still has the same weights, and whether it has the same modules and hooks."""
        fields, adapted, has_same_wiring = self._fields, self._adapted, _wiring(self._fields) == self._wiring
        if not has_same_wiring:
            adapted = _modules(self.model)
            fields = list(map(vars, adapted))
        has_same_storage = _storage(fields) == self._storage and adapter_settings(adapted) == self._settings
        return has_same_storage and torch.equal(self._read(), self._numbers), has_same_wiring

    def _read(self) -> Tensor:
        return fetch([sample() for sample in self._samples])


def _modules(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, in a tenth of the time."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def _stored(fields: list[dict[str, Any]]) -> list[Tensor]:
    """The parameters and lasting buffers of the modules that have these `fields`."""
    tensors = list(chain.from_iterable(map(dict.values, map(itemgetter("_parameters"), fields))))
    for module in filter(itemgetter("_buffers"), fields):
        tensors += [x for name, x in module["_buffers"].items() if name not in module["_non_persistent_buffers_set"]]
    return [tensor for tensor in tensors if tensor is not None]


def _storage(fields: list[dict[str, Any]]) -> list[Any]:
    return [
        id(x) if type(x) is LazyWeight else (x.data_ptr(), 0 if x.is_inference() else x._version)
        for x in _stored(fields)
    ]


def _wiring(fields: list[dict[str, Any]]) -> tuple[list[dict[Any, Any]], list[Any]]:
    """The modules' tables of children and of hooks, and any `forward` that was put in place of their own."""
    tables = list(chain.from_iterable(map(itemgetter("_modules", *HOOK_TABLES), fields)))
    return tables, list(map(methodcaller("get", "forward"), fields))


def _sampler(tensor: Tensor) -> Callable[[], Tensor]:
    """It reads the tensor's sampled numbers as they are then."""
    if tensor.dim() == 1 and len(tensor) <= MOST_NUMBERS:
        return lambda: tensor
    if tensor.is_contiguous():  # on a CPU, selecting from a flat view is the quicker by a third
        return partial(tensor.view(-1).index_select, 0, _sampled_places(tensor))
    return partial(tensor.take, _sampled_places(tensor))


def _sampled_places(tensor: Tensor) -> Tensor:
    """The flat index of one number in each row and each column; if it can be, of one that scaling would change."""
    count, device = tensor.numel(), tensor.device
    if sum(size > 1 for size in tensor.shape) < 2:
        return torch.arange(0, count, -(-count // MOST_NUMBERS), device=device)
    matrices = tensor.reshape(-1, *tensor.shape[-2:])
    stack, height, width = matrices.shape
    starts = torch.arange(stack, device=device)[:, None] * height * width
    in_rows = (matrices[:, :, :REACH] != 0).byte().argmax(dim=2) + torch.arange(height, device=device) * width
    in_columns = (matrices[:, :REACH] != 0).byte().argmax(dim=1) * width + torch.arange(width, device=device)
    return (starts + torch.cat([in_rows, in_columns], dim=1)).flatten()
