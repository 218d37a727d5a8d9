"""A second tree of modules over a model's own weights. PIC changes and runs it, and leaves the model as it was."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class UnsupportedDecoder(ValueError):
    """PIC would compute something else than the decoder does."""


def mirror(model: PreTrainedModel, attention: str, with_hooks: bool) -> PreTrainedModel:
    """A copy in eval mode, whose weights take no gradients, and which uses the registered `attention`.

    Hooks are called with the model's own modules, by which their owners may know them.
    """
    configs: dict[int, Any] = {}

    def mirrored(module: nn.Module) -> Any:
        twin = object.__new__(type(module))
        fields = {name: _rebound(value, module, twin) for name, value in vars(module).items()}
        for name, value in fields.items():
            if isinstance(value, PreTrainedConfig):
                fields[name] = copy.deepcopy(value, configs)
                fields[name]._attn_implementation = attention
            elif "hooks" in name and isinstance(value, dict):
                fields[name] = value.copy()
        for table in HOOK_TABLES:
            hooks = fields[table].items() if with_hooks else ()
            fields[table] = OrderedDict((key, partial(_call_hook, hook, module)) for key, hook in hooks)
        fields["_parameters"] = {name: _frozen(tensor) for name, tensor in module._parameters.items()}
        fields["_buffers"] = {  # rotary embeddings write to theirs
            name: tensor.clone() if "inv_freq" in name and tensor is not None else tensor
            for name, tensor in module._buffers.items()
        }
        fields["_modules"] = {name: None if x is None else mirrored(x) for name, x in module._modules.items()}
        vars(twin).update(fields, training=False, _compiled_call_impl=None)
        return twin

    return mirrored(model)


def _frozen(parameter: Tensor | None) -> Tensor | None:
    """A quantised parameter is kept as it is, as its class holds its scales."""
    if parameter is not None and (type(parameter) is nn.Parameter or parameter.requires_grad):
        return parameter.detach()
    return parameter


def _rebound(value: Any, module: nn.Module, twin: nn.Module) -> Any:
    """Accelerate puts functions that are bound to a module in place of its `forward`."""
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, twin)
    if isinstance(value, partial) and value.args and value.args[0] is module:
        return partial(value.func, twin, *value.args[1:], **value.keywords)
    return value


def _call_hook(hook: Callable[..., Any], module: nn.Module, twin: nn.Module, *arguments: Any) -> Any:
    return hook(module, *arguments)


def refuse_memory(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A decoder passes over arguments that it does not know, and would answer as if there were no memory."""
    if kwargs.get("memory") is not None:
        raise ValueError("A plain decoder cannot read a memory. Call the PIC model, not its .decoder.")


def has_hooks(model: nn.Module) -> bool:
    """Other than `refuse_memory`, and those that transformers leaves behind once it is asked for hidden states."""
    hooks = (hook for x in model.modules() for hook in (*x._forward_pre_hooks.values(), *x._forward_hooks.values()))
    return any(x is not refuse_memory and not getattr(x, "__module__", "").startswith("transformers.") for x in hooks)


def find_layers(model: PreTrainedModel) -> tuple[str, str]:
    """The paths of the model that turns text's embeddings into last states, and of its list of layers."""
    depth = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    paths = {module: path for path, module in model.named_modules()}
    for body in model.get_decoder().modules():
        lists = [child for child in body.children() if isinstance(child, nn.ModuleList) and len(child) == depth]
        if lists and isinstance(body, PreTrainedModel):
            return paths[body], paths[max(lists, key=lambda layers: len(list(layers.modules())))]
    raise UnsupportedDecoder("it has no plain list of decoder layers")


def features(module: nn.Module) -> tuple[int, int] | None:
    """The sizes of a projection's inputs and outputs, also if it is quantised or adapted; None for other modules."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    sizes = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return (sizes[0], sizes[1]) if isinstance(sizes[0], int) and isinstance(sizes[1], int) else None


def projections(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each projection within a module, after its path. Those within an adapted one are left out."""
    for name, child in module.named_children():
        child_path = f"{path}.{name}" if path else name
        if features(child):
            yield child_path, child
        else:
            yield from projections(child, child_path)
