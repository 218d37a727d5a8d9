"""Devices that compute on the CPU and keep CUDA's rules: tensors do not mix, and some calls make the host wait.

They are `cpu:1`, `cpu:2` and so on, and plain `cpu` is the host.
"""

import traceback
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import pic_compressor

MODEL = Path(pic_compressor.__file__).with_name("model")
aten = torch.ops.aten
HOST = torch.device("cpu")
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # these take indices from the host
NEED_VALUES = (aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.masked_select, aten.equal, aten._unique2)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        remote = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({tuple(self.shape)}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Rules().__torch_dispatch__(function, types, args, kwargs)


class Rules(TorchDispatchMode):
    """`waits` names the package's function at each point where a CUDA device would hold up the host."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def wait(self):
        own = [frame for frame in traceback.extract_stack() if MODEL in Path(frame.filename).parents]
        self.waits += [frame.name for frame in own if not frame.filename.endswith("transfers.py")][-1:]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), function.overloadpacket
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if isinstance(x, Remote)}
        target = kwargs.get("device") or (args[0].device if kind is aten.copy_ else next(iter(devices), HOST))
        if not devices and (target.type != "cpu" or not target.index):
            return function(*args, **kwargs)
        if kind in (aten._to_copy, aten.copy_):
            source = args[kind is aten.copy_]
            is_blocking = not (kwargs.get("non_blocking") or any(args[2:]))
            if target == HOST or (source.device == HOST and source.dim() and is_blocking):
                self.wait()
        else:
            self.check(function, args, kwargs, tensors, devices)
        if "device" in kwargs:
            kwargs["device"] = HOST
        bare_args, bare_kwargs = tree_map_only(Remote, lambda x: x.held, (args, kwargs))
        result = function(*bare_args, **bare_kwargs)
        if args and isinstance(args[0], Remote) and result is args[0].held and function._schema.is_mutable:
            return args[0]
        return result if target == HOST else tree_map_only(torch.Tensor, lambda x: Remote(x, target), result)

    def check(self, function, args, kwargs, tensors, devices):
        kind, indices = function.overloadpacket, []
        if kind in INDEXING and isinstance(args[0], Remote):
            indices = [index for index in args[1] if index is not None]
        strays = [x for x in tensors if x.device == HOST and x.dim() and not any(x is index for index in indices)]
        if len(devices) > 1 or strays:
            raise RuntimeError(f"{function} mixes devices: {[str(x.device) for x in tensors]}")
        is_unsized = function is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
        if kind in NEED_VALUES or is_unsized or any(x.dtype is torch.bool or x.device == HOST for x in indices):
            self.wait()


class Conversions(TorchFunctionMode):
    """To and from Python's numbers, which PyTorch does without its dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.tolist and isinstance(args[0], Remote):
            return args[0].to(HOST).tolist()
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return function(*args, **{**kwargs, "device": None}).to(kwargs["device"])
        return function(*args, **kwargs)


@contextmanager
def devices():
    before = torch.__future__.get_overwrite_module_params_on_conversion()
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a plain parameter cannot become a `Remote`
    try:
        with Conversions(), Rules() as rules:
            yield rules
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(before)
