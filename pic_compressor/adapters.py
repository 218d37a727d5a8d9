"""The compressor's LoRA layers, which never write to the weights that they share with the decoder."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

OWN = "pic"
PROJECTIONS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}


class Borrowed(nn.Linear):
    """Calls a projection of the base, with any adapters it has, without making it a submodule.

    So its weights are in no checkpoint of ours, and PEFT, walking our modules, cannot reach it.
    """

    def __init__(self, projection: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = projection.in_features, projection.out_features
        self.__dict__.update(projection=projection, weight=projection.weight, bias=projection.bias)

    def forward(self, input: Tensor) -> Tensor:
        return self.__dict__["projection"](input)


class CompressorLinear(lora.Linear):
    """A PEFT layer whose own adapter is always on. A user's adapter joins it, and merges into it.

    PEFT's usual merge adds to the base weight, which here is the decoder's. Two low-rank terms are also one term of
    their summed rank, so that is how these merge.
    """

    def __init__(self, projection: nn.Linear, rank: int) -> None:
        super().__init__(Borrowed(projection), OWN, LoraConfig(), r=1, lora_alpha=1)
        self.set_rank(rank)

    def set_rank(self, rank: int) -> None:
        """Start the own adapter afresh, as a zero of this rank. It is float32 whatever the base is."""
        place: dict[str, Any] = {"bias": False, "device": self.weight.device, "dtype": torch.float32}
        self.r[OWN] = self.lora_alpha[OWN] = rank
        if rank:
            self.lora_A[OWN] = nn.Linear(self.in_features, rank, **place)
            self.lora_B[OWN] = nn.Linear(rank, self.out_features, **place)
            nn.init.zeros_(self.lora_B[OWN].weight)
        elif OWN in self.lora_A:
            del self.lora_A[OWN], self.lora_B[OWN]

    @property
    def active_adapters(self) -> list[str]:
        return [name for name in super().active_adapters if name != OWN]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = super().forward(x, *args, **kwargs) if self.active_adapters else self.base_layer(x)
        if not self.r[OWN]:
            return result
        down, up = self.lora_A[OWN], self.lora_B[OWN]
        return result + up(down(x.to(down.weight.dtype))).to(result.dtype)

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
        names = [name for name in (OWN, *(adapter_names or self.active_adapters)) if name in self.lora_A]
        if merge and names:
            down = torch.cat([self.lora_A[name].weight.float() for name in names])
            up = torch.cat([self.lora_B[name].weight.float() * self.scaling[name] for name in names], dim=1)
            self.set_rank(len(down))
            self.lora_A[OWN].weight.copy_(down)
            self.lora_B[OWN].weight.copy_(up)
        self._active_adapter: list[str] = []
        self._disable_adapters = False
        for name in set(self.lora_A) - {OWN}:
            self.delete_adapter(name)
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
        if isinstance(module, CompressorLinear) and (down := weights.get(f"{name}.lora_A.{OWN}.weight")) is not None:
            module.set_rank(len(down))
