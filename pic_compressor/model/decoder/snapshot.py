"""Notices, in a few milliseconds, that a model is no longer what it was."""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..attention.transfers import fetch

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
        yield tensor.data


class Snapshot:
    """A model's modules and hooks, where its tensors lie, and a number from every row and column of each.

    An edit through `.data`, such as PEFT's merge, moves no version counter, so only the numbers can show it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, modules = model, _modules(model)
        self._wiring, self._storage = _wiring(modules), _storage(modules)
        tensors = {id(x): x for module in modules for x in _stored(module)}.values()
        bits = [plain.view(INTEGERS[plain.element_size()]) for x in tensors for plain in plain_tensors(x)]
        self._samples = [(tensor, _sampled_places(tensor)) for tensor in bits if tensor.numel()]
        # On a CPU, selecting from a flat view is the quicker by a third.
        self._samples = [(x.view(-1) if x.is_contiguous() else x, places) for x, places in self._samples]
        self._numbers = self._read()

    def compare(self) -> tuple[bool, bool]:
        """Whether the model still has the same weights, and whether it has the same modules and hooks."""
        modules = _modules(self.model)
        has_same_weights = _storage(modules) == self._storage and torch.equal(self._read(), self._numbers)
        return has_same_weights, _wiring(modules) == self._wiring

    def _read(self) -> Tensor:
        return fetch([x.index_select(0, places) if x.dim() == 1 else x.take(places) for x, places in self._samples])


def _modules(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, in a tenth of the time."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def _stored(module: nn.Module) -> list[Tensor]:
    tensors: list[Any] = list(module._parameters.values())
    if module._buffers:
        tensors += [x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set]
    return [tensor for tensor in tensors if tensor is not None]


def _storage(modules: list[nn.Module]) -> tuple[list[Any], list[Any]]:
    tensors = [x for module in modules if module._parameters or module._buffers for x in _stored(module)]
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors], adapter_settings(modules)


def _wiring(modules: list[nn.Module]) -> list[Any]:
    return [
        (module, vars(module).get("forward"), *module._forward_pre_hooks, *module._forward_hooks)
        + (*module._backward_pre_hooks, *module._backward_hooks)
        for module in modules
    ]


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
