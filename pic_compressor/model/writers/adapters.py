"""The compressor's LoRA layers, which never write to the weights that they share with the decoder."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from ..configuration_pic import PicCompressorConfig
from ..decoder.mirror import features, projections
from ..decoder.modules import Decoder, LowRank
from ..decoder.passes import Adapter

OWN = "pic"
# What `lora_targets` may call the projections of decoders that fuse them, or name them otherwise than Llama does.
ALIASES = {
    **dict.fromkeys(("qkv_proj", "c_attn", "query_key_value"), ("q_proj", "k_proj", "v_proj")),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "c_proj": ("o_proj", "down_proj"),
    "out_proj": ("o_proj",),
}


class OwnAdapter(nn.Linear):
    """The checkpoint's own low-rank term, which is added to a projection of the base. It holds only the two factors.

    So the base's weights are in no checkpoint of ours, and a user's PEFT calls cannot switch this adapter off.
    """

    def __init__(self, projection: nn.Module, rank: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = features(projection) or (0, 0)
        # PEFT looks here for the device and dtype of its adapters.
        self.__dict__.update(weight=next(chain(projection.parameters(), projection.buffers())), bias=None)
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
        if not self.factors:
            return input.new_zeros(*input.shape[:-1], self.out_features)
        down, up = self.factors
        return up(down(input.to(next(down.parameters()).dtype)))


class CompressorLinear(lora.Linear):
    """Where a user's adapters go: an empty PEFT layer, which merges them into the checkpoint's own adapter.

    PEFT's usual merge adds to the base weight, which here is the decoder's. Two low-rank terms are also one term of
    their summed rank, so that is how these merge.
    """

    def __init__(self, projection: nn.Module, rank: int) -> None:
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
        term = self.base_layer
        names = [name for name in adapter_names or self.active_adapters if name in self.lora_A]
        if merge and names:
            terms = [(self.lora_A[name].weight, self.lora_B[name].weight * self.scaling[name]) for name in names]
            terms += [tuple(factor.weight for factor in term.factors)] if term.factors else []
            down, up = torch.cat([down.float() for down, _ in terms]), torch.cat([up.float() for _, up in terms], dim=1)
            term.set_rank(len(down))
            term.factors[0].weight.copy_(down)
            term.factors[1].weight.copy_(up)
        self._clear()
        return self


class Adapters(nn.Module):
    """The projections of the base's first layers, under the base's own names, by which PEFT finds them.

    Those not in `targets` get no adapter of the checkpoint's.
    """

    def __init__(self, decoder: Decoder, depth: int, rank: int, targets: Sequence[str]) -> None:
        super().__init__()
        self.layers, self.layers_path = nn.ModuleList(), decoder.layers_path
        unknown = set(targets)
        for layer in decoder.model.get_submodule(self.layers_path)[:depth]:
            parents: dict[str, nn.ModuleDict] = {}
            for path, projection in projections(layer):
                if path.count(".") == 1:  # not those of experts, which see only some of the tokens
                    parent, name = path.split(".")
                    names = {name, *ALIASES.get(name, ())}
                    adapter = CompressorLinear(projection, 0 if names.isdisjoint(targets) else rank)
                    parents.setdefault(parent, nn.ModuleDict())[name] = adapter
                    unknown -= names
            self.layers.append(nn.ModuleDict(parents))
        if depth and (unknown := unknown - set(PicCompressorConfig.lora_targets)):
            raise ValueError(f"lora_targets names no projection of the base: {', '.join(sorted(unknown))}.")

    def adapter(self) -> Adapter:
        """What a pass takes."""
        terms: dict[str, Any] = {
            f"{self.layers_path}.{index}.{parent}.{name}": term
            for index, parents in enumerate(self.layers)
            for parent, siblings in parents.named_children()
            for name, term in siblings.named_children()
            if not isinstance(term, CompressorLinear) or term.r or term.base_layer.factors
        }
        if all(isinstance(term, CompressorLinear) and not term.r for term in terms.values()):  # no user's adapters
            pairs = {path: tuple(term.base_layer.factors) for path, term in terms.items()}
            if all(type(factor) is nn.Linear for pair in pairs.values() for factor in pair):
                return LowRank({path: (down.weight, up.weight) for path, (down, up) in pairs.items()})

        def adapt(path: str, inputs: Tensor, outputs: Tensor) -> Tensor:
            return (outputs + terms[path](inputs)).to(outputs.dtype) if path in terms else outputs

        return adapt


def match_ranks(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give each adapter the rank that it has in `weights`, where merging has raised it."""
    for name, module in model.named_modules():
        if isinstance(module, OwnAdapter) and (down := weights.get(f"{name}.factors.0.weight")) is not None:
            module.set_rank(len(down))
