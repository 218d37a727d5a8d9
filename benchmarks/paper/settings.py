"""The two settings in which the paper's claims about training are tested."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import yaml

import pic_compressor
from pic_compressor import PicCompressorConfig, PicCompressorModel, training
from pic_compressor.data import Passage, hold_out_passages, load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.training.examples import Example

from . import facts

RECIPE = Path(__file__).parents[2] / "recipes" / "pic-smollm2-135m-kv.yaml"
RATIOS = (16, 64)  # at which F1 is measured


class Setting(ABC):
    steps: int
    pretraining_steps: int
    batch: int
    rate: float
    measured_every: int
    ratios: Sequence[float]  # of training
    instruction: str | None
    held_out: list[Passage]  # for the learning curve
    test: list[Passage]  # for F1

    @abstractmethod
    def untrained(self, mask: str) -> PicCompressorModel: ...
    @abstractmethod
    def passages(self, count: int, rng: random.Random) -> list[Passage]: ...
    @abstractmethod
    def texts(self, count: int, rng: random.Random) -> list[str]: ...

    def examples(self, model: PicCompressorModel, objective: str, count: int, seed: int) -> list[Example]:
        """No passage comes twice, and a seed gives the same ones to every model."""
        rng, mix = random.Random(f"{objective} {seed}"), training.Mix(self.ratios, seed=seed)
        if objective == "qa":
            return training.qa_examples(model, self.passages(count, rng), mix, self.instruction)[:count]
        return training.pretraining_examples(model, self.texts(count, rng), mix)[:count]


class Shipped(Setting):
    """The default checkpoint's recipe, on single paragraphs and without distillation: a mask acts within a segment."""

    steps, pretraining_steps, batch, measured_every, instruction = 100, 60, 1, 20, None

    def __init__(self, data: str, test_data: str) -> None:
        recipe = yaml.safe_load(RECIPE.read_bytes())
        self.rate, self.ratios = recipe["learning_rate"], recipe["ratios"]
        self.shipped = PicCompressorModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)
        self.train, held_out = hold_out_passages(load_passages(data))
        self.held_out = sample_passages(held_out, 60)
        self.test = sample_passages(load_passages(test_data, "validation"), 300)

    def untrained(self, mask: str) -> PicCompressorModel:
        model = PicCompressorModel(PicCompressorConfig(mask=mask), self.shipped.decoder, self.shipped.tokenizer)
        model.compressor.rarity.copy_(self.shipped.compressor.rarity)
        training.copy_prompt(model, self.shipped)
        return model

    def passages(self, count: int, rng: random.Random) -> list[Passage]:
        return rng.sample(self.train, count)

    def texts(self, count: int, rng: random.Random) -> list[str]:
        return [passage.text for passage in self.passages(count, rng)]


class Plain(Setting):
    """The paper's form, from random weights, for a small decoder that is trained first."""

    steps, pretraining_steps, batch, measured_every, instruction = 600, 300, 16, 30, ""
    rate, ratios = 5e-3, RATIOS

    def __init__(self, folder: Path) -> None:
        if not (folder / "model.safetensors").exists():
            facts.train_decoder(folder)
        self.folder, rng = folder, random.Random("held out")
        self.held_out, self.test = self.passages(48, rng), self.passages(100, rng)

    def untrained(self, mask: str) -> PicCompressorModel:
        config = PicCompressorConfig(
            base_model=str(self.folder), carrier="embeddings", form="plain", mask=mask, segment_size=384
        )
        return PicCompressorModel(config)

    def passages(self, count: int, rng: random.Random) -> list[Passage]:
        return [facts.passage(rng) for _ in range(count)]

    def texts(self, count: int, rng: random.Random) -> list[str]:
        return [facts.told_twice(rng) for _ in range(count)]
