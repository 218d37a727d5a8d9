"""The compressor's LoRA layers, which never write to the weights that they share with the decoder."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

OWN = "pic"
PROJECTIONS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}


class OwnAdapter(nn.Linear):
    """A projection of the base under the checkpoint's own PEFT LoRA layer. Only the two factors are submodules.

    So the base's weights are in no checkpoint of ours, and a user's PEFT calls cannot switch this adapter off.
    """

    def __init__(self, projection: nn.Linear, rank: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = projection.in_features, projection.out_features
        self.__dict__.update(projection=projection, layer=projection, weight=projection.weight, bias=projection.bias)
        self.factors = nn.ModuleList()
        if rank:
            self.set_rank(rank)

    def set_rank(self, rank: int) -> None:
        """Start afresh, as a zero of this rank. The factors are float32 whatever the base is."""
        layer = lora.Linear(self.__dict__["projection"], OWN, LoraConfig(), r=rank, lora_alpha=rank)
        self.factors = nn.ModuleList([layer.lora_A[OWN], layer.lora_B[OWN]]).float()
        self.__dict__["layer"] = layer

    def forward(self, input: Tensor) -> Tensor:
        return self.__dict__["layer"](input)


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


def add_adapters(tree: Any, rank: int, targets: Sequence[str]) -> None:
    """Wrap every projection of `tree`; those not in `targets` get no adapter of their own."""
    if unknown := set(targets).difference(*PROJECTIONS.values()):
        raise ValueError(f"lora_targets names no projection of the base: {', '.join(sorted(unknown))}.")
    for layer in tree.layers:
        for part, names in PROJECTIONS.items():
            parent = getattr(layer, part)
            for name in names:
                setattr(parent, name, CompressorLinear(getattr(parent, name), rank if name in targets else 0))


def match_ranks(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give each adapter the rank that it has in `weights`, where merging has raised it."""
    for name, module in model.named_modules():
        if isinstance(module, OwnAdapter) and (down := weights.get(f"{name}.factors.0.weight")) is not None:
            module.set_rank(len(down))
