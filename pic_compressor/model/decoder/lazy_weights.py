"""Float32 weights that stay in their file until PyTorch first needs their numbers.

The CPU kernels read them from there into their own form, which is then the only copy in memory.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .weight_files import StoredTensor

LOADED_NUMBERS = 1 << 20  # at a time
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "requires_grad", "grad")
NEED_NO_NUMBERS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.element_size),
}

_loading = threading.Lock()


class LazyWeight(nn.Parameter):
    """Any use but a look at its shape, or at some of its embeddings, turns it into an ordinary parameter, in place."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.embedding and (stored := stored_of(args[1])) and not kwargs.get("max_norm"):
            return _look_up(stored, args[0])
        if function not in NEED_NO_NUMBERS:
            for argument in (*args, *(kwargs or {}).values()):
                for each in argument if isinstance(argument, list | tuple) else [argument]:
                    load(each)
        with torch._C.DisableTorchFunctionSubclass():  # as `Tensor`'s own does, but results stay plain tensors
            return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), _make_lazy(nn.Parameter(requires_grad=False), vars(self)["stored"]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        load(self)
        return self.__reduce_ex__(protocol)


def stored_of(weight: Any) -> StoredTensor | None:
    """Where its numbers are, if it is a weight that has not been loaded."""
    return vars(weight).get("stored") if type(weight) is LazyWeight else None


def has_lazy_weights(model: nn.Module) -> bool:
    return any(map(stored_of, model.parameters()))


def widen_lazily(model: nn.Module, stored: Mapping[str, StoredTensor]) -> None:
    """Make the frozen parameters float32, and those matrices lazy that transformers took from the files unchanged."""
    for name, weight in model.named_parameters():
        source = stored.get(name)
        is_matrix = source is not None and weight.dim() == 2 and list(weight.shape) == source.shape
        if source and is_matrix and weight[:1].equal(source.rows([0])):
            _make_lazy(weight, source)
        else:
            weight.data = weight.data.to(torch.float32, copy=True)  # no view keeps the files mapped


def _make_lazy(weight: nn.Parameter, stored: StoredTensor) -> nn.Parameter:
    weight.data = torch.tensor(torch.nan, dtype=torch.float32).expand(stored.shape)
    vars(weight)["stored"] = stored
    weight.__class__ = LazyWeight
    return weight


def load(weight: Any) -> None:
    """Make a lazy weight an ordinary one."""
    with _loading:
        if stored := stored_of(weight):
            with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
                numbers, count = weight.new_empty(stored.shape), max(LOADED_NUMBERS // stored.shape[1], 1)
                for target, rows in zip(numbers.split(count), read_rows(weight, count), strict=True):
                    target.copy_(rows)
                weight.data = numbers
            weight.__class__ = nn.Parameter
            del weight.stored


def read_rows(weight: Tensor, count: int) -> Iterator[Tensor]:
    """Any matrix, `count` rows at a time. A lazy one stays so, and its rows have its file's dtype."""
    if not (stored := stored_of(weight)):
        return iter(weight.split(count))
    height = stored.shape[0]
    return (stored.rows([first], min(count, height - first)) for first in range(0, height, count))


def _look_up(stored: StoredTensor, ids: Tensor) -> Tensor:
    numbers = ids.flatten().tolist()
    if numbers and not 0 <= min(numbers) <= max(numbers) < stored.shape[0]:
        raise IndexError(f"A token's id is out of range: the decoder has {stored.shape[0]:,} embeddings.")
    if not numbers:
        return ids.new_empty(*ids.shape, stored.shape[1], dtype=torch.float32)
    return stored.rows(numbers).float().view(*ids.shape, -1)


def skip_lazy_products(twin: nn.Module) -> None:
    """For a mirror that is run only to see its structure: projections that are not loaded just repeat their inputs."""
    for module in twin.modules():
        if type(module) is nn.Linear and stored_of(module.weight):
            module.forward = partial(_repeat, module.out_features)  # type: ignore[method-assign]


def _repeat(outputs: int, inputs: Tensor) -> Tensor:
    return inputs.tile(-(-outputs // inputs.shape[-1]))[..., :outputs].contiguous()
