"""The compressor's LoRA layers, which never write to the weights that they share with the decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from ..decoder.layers import FUSED, Layer, linear, projections

OWN = "pic"


class OwnAdapter(nn.Linear):
    """A projection of the base, plus the checkpoint's own low-rank term. Only the two factors are submodules.

    So the base's weights are in no checkpoint of ours, and a user's PEFT calls cannot switch this adapter off.
    """

    def __init__(self, projection: nn.Linear, rank: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = projection.in_features, projection.out_features
        self.__dict__.update(project=linear(projection), weight=projection.weight, bias=projection.bias)
        self.factors = nn.ModuleList()
        if rank:
            self.set_rank(rank)

    def set_rank(self, rank: int) -> None:
        """Start afresh, as a zero of this rank. The factors are float32 whatever the base is."""
        shapes = (self.in_features, rank), (rank, self.out_features)
        down, up = (nn.Linear(*shape, False, self.weight.device, torch.float32) for shape in shapes)
        nn.init.zeros_(up.weight)
        self.factors = nn.ModuleList([down, up])

    def forward(self, input: Tensor) -> Tensor:
        output = self.__dict__["project"](input)
        if not self.factors:
            return output
        down, up = self.factors
        return (output + up(down(input.to(next(down.parameters()).dtype)))).to(output.dtype)


class CompressorLinear(lora.Linear):
    """Where a user's adapters go: an empty PEFT layer, which merges them into the checkpoint's own adapter.

    PEFT's usual merge adds to the base weight, which here is the decoder's. Two low-rank terms are also one term of
    their summed rank, so that is how these merge.
    """

    def __init__(self, projection: nn.Linear, rank: int) -> None:
        super().__init__(OwnAdapter(projection, rank), OWN, LoraConfig(), r=1, lora_alpha=1)
        self._clear()

    def _clear(self) -> None:
        self.set_adapter([])
        self.enable_adapters(True)
        for name in list(self.lora_A):
            self.delete_adapter(name)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(x, *args, **kwargs) if self.r else self.base_layer(x)

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: LoraConfig, **kwargs: Any) -> None:
        if self.resolve_lora_variant(config=config) or config.lora_bias:
            raise ValueError("PIC takes plain LoRA: DoRA, lora_bias and other variants cannot be merged into it.")
        if config.init_lora_weights not in (True, False, "gaussian"):
            raise ValueError(f"init_lora_weights={config.init_lora_weights!r} could change the frozen decoder.")
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Adapters stay beside the base until they are unloaded; the outputs are the same."""

    def unmerge(self) -> None:
        """See `merge`."""

    @torch.no_grad()
    def unload_and_optionally_merge_module(
        self, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> "CompressorLinear":
        own = self.base_layer
        names = [name for name in adapter_names or self.active_adapters if name in self.lora_A]
        if merge and names:
            terms = [(self.lora_A[name].weight, self.lora_B[name].weight * self.scaling[name]) for name in names]
            terms += [tuple(factor.weight for factor in own.factors)] if own.factors else []
            down, up = torch.cat([down.float() for down, _ in terms]), torch.cat([up.float() for _, up in terms], dim=1)
            own.set_rank(len(down))
            own.factors[0].weight.copy_(down)
            own.factors[1].weight.copy_(up)
        self._clear()
        return self


class Adapters(nn.Module):
    """The projections of the base's first layers, under the base's own names, by which PEFT finds them.

    Those not in `targets` get no adapter of the checkpoint's.
    """

    def __init__(self, layers: Sequence[nn.Module], rank: int, targets: Sequence[str]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for layer in layers:
            names = {name: {name, *FUSED.get(name, ())} for _, name, _ in projections(layer)}
            if unknown := set(targets).difference(*names.values()):
                raise ValueError(f"lora_targets names no projection of the base: {', '.join(sorted(unknown))}.")
            parents: dict[str, nn.ModuleDict] = {}
            for parent, name, projection in projections(layer):
                own = parents.setdefault(parent, nn.ModuleDict())
                own[name] = CompressorLinear(projection, 0 if names[name].isdisjoint(targets) else rank)
            self.layers.append(nn.ModuleDict(parents))

    def over(self, layers: Sequence[Layer]) -> list[Layer]:
        """The decoder's layers, of which the first take these projections."""
        adapted = list(layers)
        for at, parents in enumerate(self.layers):
            own = {name: module for parent in parents.children() for name, module in parent.named_children()}
            adapted[at] = replace(layers[at], projections=own)
        return adapted


def match_ranks(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give each adapter the rank that it has in `weights`, where merging has raised it."""
    for name, module in model.named_modules():
        if isinstance(module, OwnAdapter) and (down := weights.get(f"{name}.factors.0.weight")) is not None:
            module.set_rank(len(down))
