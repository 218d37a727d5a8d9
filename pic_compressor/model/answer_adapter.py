"""The answer adapter: LoRA that acts on `ask`'s prompt, question and answer, and never on the context before them.

So a text's keys and values, and every stored memory, are the frozen decoder's own. This is PEFT's activated LoRA. The
adapter is never attached to the decoder: a cache carries its factors, so threads can share one model.
"""

import re
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .attention.cache import Factors
from .decoder.mirror import features, find_layers, projections

FOLDER = "answer_adapter"
WEIGHTS_NAME = f"{FOLDER}/adapter_model.safetensors"
ROUTING = re.compile(r"\.(experts|router|gate)(\.|$)")  # of a mixture of experts, which is left as it is
SIDES = {"down": "lora_A", "up": "lora_B"}


class AnswerAdapter(nn.Module):
    """Two factors for each projection in the decoder's layers. Alpha equals the rank. It starts as zero, and frozen."""

    def __init__(self, decoder: nn.Module, rank: int) -> None:
        super().__init__()
        layers_path = find_layers(decoder)[1]
        adapted = {
            path: (sizes, next(chain(module.parameters(), module.buffers())).device)
            for path, module in projections(decoder.get_submodule(layers_path), layers_path)
            if (sizes := features(module)) and not ROUTING.search(path)
        }
        if not adapted:
            raise ValueError(f"{type(decoder).__name__} has no projections that an answer adapter could adapt.")
        self.paths, self.rank = list(adapted), rank
        self.down, self.up = nn.ParameterList(), nn.ParameterList()
        for (inputs, outputs), device in adapted.values():
            self.down.append(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5).to(device))
            self.up.append(torch.zeros(outputs, rank, device=device))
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
