"""One training run of a comparison: its learning curve, its F1, and how alike its slots are."""

import tempfile
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import TrainingArguments, set_seed

from pic_compressor import PicCompressorModel
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.conditions import truncate
from pic_compressor.similarity import pair_cosines, statistics
from pic_compressor.training import Mix, PicTrainer, qa_examples

from .settings import RATIOS, Setting

WARMUP = 0.05


@dataclass
class Arm:
    mask: str = "block"
    pretrains: bool = False
    longer: bool = False  # spends pre-training's steps on more fine-tuning


ARMS = {
    "block": Arm(),
    "global": Arm(mask="global"),
    "pre-trained": Arm(pretrains=True),
    "longer": Arm(longer=True),
}


def train(model: PicCompressorModel, setting: Setting, objective: str, steps: int, seed: int) -> list[dict[str, Any]]:
    """Returns the log. Fine-tuning measures the answers' loss on held-out passages as it goes."""
    held_out = qa_examples(model, setting.held_out, Mix(RATIOS), setting.instruction)
    with tempfile.TemporaryDirectory() as scratch:
        args = TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=setting.batch,
            per_device_eval_batch_size=len(held_out),
            learning_rate=setting.rate,
            warmup_steps=WARMUP,
            adam_beta2=0.99,
            seed=seed,
            eval_strategy="steps" if objective == "qa" else "no",
            eval_on_start=objective == "qa",
            eval_steps=setting.measured_every,
            logging_steps=setting.measured_every,
            prediction_loss_only=True,
            save_strategy="no",
            use_cpu=not torch.accelerator.is_available(),
        )
        examples = setting.examples(model, objective, steps * setting.batch, seed)
        trainer = PicTrainer(model, args, train_dataset=examples, eval_dataset=held_out)
        trainer.train()
    model.eval()
    return trainer.state.log_history


def f1(model: PicCompressorModel, setting: Setting, contexts: list[Any]) -> float:
    questions = [[question.text for question in passage.questions] for passage in setting.test]
    answers = model.ask_many(questions, contexts, instruction=setting.instruction, focus=False)
    return round(float(np.concatenate(answer_scores(setting.test, answers)["f1"]).mean()), 2)


def controls(setting: Setting) -> dict[str, Any]:
    model, texts = setting.untrained("block"), [passage.text for passage in setting.test]
    contexts: dict[str, Any] = {"full_text": texts, "no_context": [None] * len(texts)}
    contexts |= {f"truncation {ratio}": [truncate(model, text, ratio) for text in texts] for ratio in RATIOS}
    sizes = {name: getattr(setting, name) for name in ("steps", "pretraining_steps", "batch")}
    sizes["questions"] = sum(len(passage.questions) for passage in setting.test)
    return {**sizes, "f1": {name: f1(model, setting, own) for name, own in contexts.items()}}


def run(setting: Setting, arm: Arm, seed: int) -> dict[str, Any]:
    set_seed(seed)
    model, start = setting.untrained(arm.mask), time.perf_counter()
    first = train(model, setting, "pretrain", setting.pretraining_steps, seed) if arm.pretrains else []
    log = train(model, setting, "qa", setting.steps + arm.longer * setting.pretraining_steps, seed)
    seconds = time.perf_counter() - start
    memories = {ratio: model.compress([passage.text for passage in setting.test], ratio) for ratio in RATIOS}
    cosines = statistics(torch.cat(list(map(pair_cosines, memories[RATIOS[0]]))))
    return {
        "curve": {entry["step"]: round(entry["eval_loss"], 4) for entry in log if "eval_loss" in entry},
        "pretraining_curve": {entry["step"]: round(entry["loss"], 4) for entry in first if "loss" in entry},
        "f1": {ratio: f1(model, setting, own) for ratio, own in memories.items()},
        "cosines": {name: round(value, 4) for name, value in cosines.items()},
        "seconds": round(seconds),
    }
