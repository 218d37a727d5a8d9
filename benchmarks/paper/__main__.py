"""The paper's plain form under its block mask and under a global one, on a generated language and a toy decoder."""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import TrainingArguments, set_seed

from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.data import Passage
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.training import Mix, PicTrainer, qa_examples

from . import facts

RATIOS = (16, 64)
BATCH, TEST_DOCUMENTS = 16, 100


def train(decoder: Path, mask: str, steps: int, seed: int) -> PicCompressorModel:
    """A seed gives both masks the same start and the same examples."""
    set_seed(seed)
    config = PicCompressorConfig(
        base_model=str(decoder), carrier="embeddings", form="plain", mask=mask, segment_size=384
    )
    model, rng = PicCompressorModel(config), random.Random(f"qa {seed}")
    examples = qa_examples(model, [facts.passage(rng) for _ in range(steps * BATCH)], Mix(RATIOS, seed=seed), "")
    with tempfile.TemporaryDirectory() as scratch:
        args = TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            learning_rate=5e-3,
            warmup_steps=0.05,
            adam_beta2=0.99,
            seed=seed,
            save_strategy="no",
            use_cpu=not torch.accelerator.is_available(),
        )
        PicTrainer(model, args, train_dataset=examples).train()
    return model.eval()


def f1(model: PicCompressorModel, passages: list[Passage], ratio: int | None) -> float:
    """From memories at that ratio, or without one from the texts."""
    texts, questions = [p.text for p in passages], [[question.text for question in p.questions] for p in passages]
    answers = model.ask_many(questions, model.compress(texts, ratio) if ratio else texts, instruction="", focus=False)
    return float(np.mean(answer_scores(passages, answers)["f1"]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--decoder", type=Path, default=Path("runs/small-decoder"), help="where it is kept")
    options, rng = parser.parse_args(), random.Random("held out")
    if not (options.decoder / "model.safetensors").exists():
        facts.train_decoder(options.decoder)
    passages = [facts.passage(rng) for _ in range(TEST_DOCUMENTS)]
    for seed in options.seeds:
        for mask in ("block", "global"):
            model = train(options.decoder, mask, options.steps, seed)
            scores = [f"{f1(model, passages, ratio):.0f} at {ratio}x" for ratio in RATIOS]
            print(
                f"Seed {seed}, {mask} mask: F1 {', '.join(scores)}, and {f1(model, passages, None):.0f} from the text"
            )


if __name__ == "__main__":
    main()
