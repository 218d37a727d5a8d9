"""The answer adapter: LoRA that acts on `ask`'s prompt, question and answer, and never on the context before them.

So a text's keys and values, and every stored memory, are the frozen decoder's own. This is PEFT's activated LoRA. The
adapter is never attached to the decoder: a cache carries its factors, so threads can share one model.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .decoder.layers import Factors

FOLDER = "answer_adapter"
WEIGHTS_NAME = f"{FOLDER}/adapter_model.safetensors"
SIDES = {"down": "lora_A", "up": "lora_B"}


class AnswerAdapter(nn.Module):
    """Two factors for each projection in the decoder's layers. Alpha equals the rank. It starts as zero, and frozen."""

    def __init__(self, decoder: nn.Module, rank: int) -> None:
        super().__init__()
        projections = {
            path: module
            for path, module in decoder.named_modules()
            if ".layers." in path and path.endswith("_proj") and hasattr(module, "in_features")
        }
        if not projections:
            raise ValueError(f"{type(decoder).__name__} has no projections that an answer adapter could adapt.")
        self.paths, self.rank = list(projections), rank
        self.down, self.up = nn.ParameterList(), nn.ParameterList()
        for projection in projections.values():
            device, bound = next(projection.parameters()).device, projection.in_features**-0.5
            self.down.append(torch.empty(rank, projection.in_features).uniform_(-bound, bound).to(device))
            self.up.append(torch.zeros(projection.out_features, rank, device=device))
        self.requires_grad_(False)

    def factors(self) -> Factors:
        return dict(zip(self.paths, zip(self.down, self.up, strict=True), strict=True))

    def peft_names(self) -> dict[str, str]:
        """For each weight's name in the PIC model, its name in PEFT's file."""
        return {
            f"{FOLDER}.{side}.{number}": f"base_model.model.{path}.{peft_side}.weight"
            for side, peft_side in SIDES.items()
            for number, path in enumerate(self.paths)
        }

    def move_to_file(self, weights: dict[str, Tensor], folder: Path, decoder_name: str, prompt: list[int]) -> None:
        """Take the adapter out of a checkpoint's `weights`, and write it as PEFT does. `prompt` activates it there."""
        config = LoraConfig(
            r=self.rank,
            lora_alpha=self.rank,
            target_modules=sorted({path.rpartition(".")[2] for path in self.paths}),
            task_type="CAUSAL_LM",
            base_model_name_or_path=decoder_name,
            alora_invocation_tokens=prompt,
            inference_mode=True,
        )
        config.target_modules = sorted(config.target_modules)  # PEFT has made it a set, whose order varies
        config.save_pretrained(folder / FOLDER)
        factors = {peft_name: weights.pop(name) for name, peft_name in self.peft_names().items()}
        save_file(factors, folder / WEIGHTS_NAME, {"format": "pt"})

    def read_file(self, find: Callable[[str], str | Path]) -> dict[str, Tensor]:
        """The weights of a checkpoint's adapter, under the PIC model's names. `find` gives a file's local path."""
        names = {peft_name: name for name, peft_name in self.peft_names().items()}
        return {names.get(peft_name, peft_name): tensor for peft_name, tensor in load_file(find(WEIGHTS_NAME)).items()}
