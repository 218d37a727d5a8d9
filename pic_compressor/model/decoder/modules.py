"""Runs any decoder through its own modules, with PIC's attention and cache in place of transformers'.

The tokens of all rows go through the modules as one sequence, so none is padding. Only attention and recurrent modules
mix tokens, and those are given each row's own.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel

from ..attention.architecture import Architecture, AttentionLayer, RecurrentLayer
from ..attention.cache import Factors
from ..attention.recurrent import Recurrence
from .cached_attention import Attention
from .mirror import find_layers, has_hooks, mirror, projections
from .passes import Adapter, Pass
from .products import project
from .quirks import quirks_of

Forward = Callable[..., Any]


@dataclass
class _Call:
    """One thread's pass, while it is within the modules."""

    decoder: "Decoder"
    forward: Pass
    attention: Attention
    recurrence: Recurrence | None
    checkpoints: bool
    depth: int
    index: int = 0  # of the layer that is running
    layer_input: Any = None
    layer_output: Any = None

    @property
    def is_last_to_cache(self) -> bool:
        return self.index == self.depth - 1 and not self.forward.needs_states

    def observe(self, inputs: Tensor) -> None:
        if self.forward.observe:
            states = (x.flatten(0, -2).to(self.decoder.device) for x in (self.layer_input, inputs))
            self.forward.observe(self.index, *states)


@dataclass(frozen=True, eq=False)
class LowRank:
    """An `Adapter` whose terms are nothing but their factors, so that a backend can add them itself."""

    factors: Factors

    def __call__(self, path: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        if path not in self.factors:
            return outputs
        down, up = self.factors[path]
        return outputs + F.linear(F.linear(inputs.to(down.dtype), down), up).to(outputs.dtype)


class _CacheIsFilled(Exception):
    """Leaves the modules once nothing more is needed of them."""


_call: ContextVar[_Call] = ContextVar("call")
_adapter: ContextVar[Adapter | None] = ContextVar("adapter", default=None)
ATTENTION = f"pic_{id(_call):x}"  # each copy of this code that is loaded as remote code registers its own


class Decoder:
    """Mirrors of a model as it is now: one of its text's layers, and one of what turns their last states to logits."""

    def __init__(self, model: PreTrainedModel, architecture: Architecture, with_hooks: bool = True) -> None:
        self.model, self.architecture, self.has_hooks = model, architecture, with_hooks and has_hooks(model)
        body_path, self.layers_path = find_layers(model)
        self.twin = twin = mirror(model, ATTENTION, with_hooks)
        self.body, self.layers = twin.get_submodule(body_path), twin.get_submodule(self.layers_path)
        self.config, self.embed = self.body.config, twin.get_input_embeddings()
        self.device, self.dtype = architecture.device, architecture.dtype
        self.quirks = quirks_of(self.body)
        for path, module in projections(self.layers, self.layers_path):
            module.forward = partial(_project, path, _quickest_forward(module))
        for index, layer in enumerate(self.layers):
            self._connect(index, layer)
        self._head = _head_of(mirror(model, ATTENTION, with_hooks), body_path)

    def _connect(self, index: int, layer: nn.Module) -> None:
        attention, recurrent = self.architecture.attention.get(index), self.architecture.recurrent.get(index)
        layer.forward = partial(_run_layer, index, layer.forward)
        if attention:
            module = self.twin.get_submodule(attention.module)
            module.forward = partial(_run_attention, module.forward)
        if recurrent:
            module = self.twin.get_submodule(recurrent.module)
            module.forward = partial(_run_recurrent, recurrent, module.forward)
        mixers = [f"{mixer.module}." for mixer in (attention, recurrent) if mixer]
        for name, child in layer.named_children():
            path = f"{self.layers_path}.{index}.{name}."
            if any(child.children()) and not any(mixer.startswith(path) for mixer in mixers):
                child.forward = partial(_run_feed_forward, child.forward)

    def run(self, forward: Pass, embeddings: Tensor, attention: Attention, checkpoints: bool = False) -> Tensor:
        """The last states of the wanted tokens, from (tokens, hidden). `checkpoints` saves memory in training."""
        cache, recurrence, depth = forward.cache, None, forward.depth or self.architecture.depth
        if self.architecture.recurrent:
            recurrence = Recurrence(forward.packing.lengths, [row.state for row in cache.rows], forward.restarts)
        inputs = embeddings.to(self.dtype)[None]
        options = {name: value for quirk in self.quirks for name, value in quirk.options(inputs).items()}
        adapter = forward.adapter or (LowRank(cache.adapter) if cache.adapter else None)
        call = _Call(self, forward, attention, recurrence, checkpoints and torch.is_grad_enabled(), depth)
        token = _call.set(call)
        try:
            options |= {"inputs_embeds": inputs, "position_ids": attention.position_ids[None], "use_cache": False}
            output = _with_adapter(adapter, self.body, **options)
            output = output if forward.is_normed else call.layer_output
            states = (output if isinstance(output, Tensor) else output[0]).flatten(0, -2).to(self.device)
        except _CacheIsFilled:
            states = inputs[0]
        finally:
            _call.reset(token)
        for row, state in recurrence.last_states().items() if recurrence else ():
            cache.rows[row] = replace(cache.rows[row], state=state)
        return states if forward.wanted is None else states[forward.wanted]

    def logits(self, states: Tensor) -> Tensor:
        """(tokens, vocabulary), with whatever scale or cap the model gives them."""
        return self._head(inputs_embeds=states[None], use_cache=False, return_dict=True).logits[0].to(states.device)


def _run_layer(index: int, forward: Forward, *args: Any, **options: Any) -> Any:
    call = _call.get()
    if index < call.depth:
        call.index, call.layer_input = index, args[0] if args else options["hidden_states"]
        if index not in call.decoder.architecture.attention:
            call.observe(call.layer_input)
        call.layer_output = forward(*args, **options)
        if call.is_last_to_cache:
            raise _CacheIsFilled
    return call.layer_output


def _run_attention(forward: Forward, *args: Any, **options: Any) -> Any:
    _call.get().observe(args[0] if args else options["hidden_states"])
    return forward(*args, **options)


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """The registered function. It takes (1, heads, tokens, size), and gives (1, tokens, heads, size)."""
    call = _call.get()
    architecture = call.decoder.architecture
    layer = architecture.attention[call.index]
    queries = _as_cached(query.to(value.dtype), layer, layer.heads)
    for quirk in call.decoder.quirks:
        queries = quirk.queries(layer, queries, call.attention.position_ids)
    if call.forward.queries is not None:
        call.forward.queries[layer.index] = queries
    if architecture.cached[layer.cache_index] is layer:
        call.attention.store(layer, *(_as_cached(x.to(value.dtype), layer, layer.kv_heads) for x in (key, value)))
    if call.is_last_to_cache and layer.index not in architecture.recurrent:
        raise _CacheIsFilled
    return call.attention.read(layer, queries)[None, ..., : layer.value_size].contiguous(), None


AttentionInterface.register(ATTENTION, _attend)


def _as_cached(states: Tensor, layer: AttentionLayer, heads: int) -> Tensor:
    """(tokens, heads, head size)"""
    states = states[0].transpose(0, 1)
    if states.shape[1] < heads:
        states = states.repeat_interleave(heads // states.shape[1], dim=1)
    return F.pad(states, (0, layer.head_size - states.shape[2])) if states.shape[2] < layer.head_size else states


def _run_recurrent(layer: RecurrentLayer, forward: Forward, *args: Any, **options: Any) -> Tensor:
    def mixer(rows: Tensor, cache: Any) -> Tensor:
        return forward(rows, *args[1:], **{**options, layer.cache_argument: cache})

    recurrence, hidden = _call.get().recurrence, args[0] if args else options.pop("hidden_states")
    options.pop("position_ids", None)  # they are those of the packed tokens
    assert recurrence is not None
    return recurrence.mix(layer, mixer, hidden[0])[None]


def _run_feed_forward(forward: Forward, *args: Any, **options: Any) -> Any:
    if not _call.get().checkpoints:
        return forward(*args, **options)
    return checkpoint(partial(_with_adapter, _adapter.get(), forward, **options), *args, use_reentrant=False)


def _with_adapter(adapter: Adapter | None, forward: Forward, /, *args: Any, **options: Any) -> Any:
    token = _adapter.set(adapter)
    try:
        return forward(*args, **options)
    finally:
        _adapter.reset(token)


def _project(path: str, forward: Forward, inputs: Tensor, *args: Any, **options: Any) -> Tensor:
    outputs, adapter = forward(inputs, *args, **options), _adapter.get()
    return adapter(path, inputs, outputs) if adapter else outputs


def _quickest_forward(module: Any) -> Forward:
    """A projection that is quantised or adapted, or that accelerate has placed, runs as it is."""
    if type(module) is not nn.Linear or "forward" in vars(module) or type(module.weight) is not Tensor:
        return module.forward
    weight, bias = module.weight, module.bias
    return lambda inputs: project(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])


class _GivenStates:
    """Stands for the output of a model's layers, of which it has nothing but the last states."""

    def __init__(self, *args: Any, inputs_embeds: Tensor, **options: Any) -> None:
        self.last_hidden_state = inputs_embeds

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _head_of(twin: PreTrainedModel, body_path: str) -> PreTrainedModel:
    """The model with its layers cut out, so that `inputs_embeds` are taken for their last states."""
    head, names = twin.get_output_embeddings(), body_path.split(".")
    head.forward = _quickest_forward(head)
    for length in range(1, len(names) + 1):
        module = twin.get_submodule(".".join(names[:length]))
        if not any(inner is head for inner in module.modules()):
            module.forward = _GivenStates
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
    return twin
