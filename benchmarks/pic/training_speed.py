"""Paragraphs a second through `PicTrainer` at its defaults. Run as a file, it times whichever release it finds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

STEPS, WARM_STEPS, BATCH = 8, 1, 2


def measure(data: str) -> float:
    import torch
    from transformers import TrainerCallback, TrainingArguments

    import pic_compressor
    from pic_compressor import PicCompressorConfig, PicCompressorModel, training
    from pic_compressor.data import load_passages

    shipped = PicCompressorModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)
    model = PicCompressorModel(PicCompressorConfig(), decoder=shipped.decoder)
    training.copy_prompt(model, shipped)
    model.compressor.rarity.copy_(shipped.compressor.rarity)
    passages = load_passages(data)
    passages = passages[:: len(passages) // (BATCH * (STEPS + WARM_STEPS))]
    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": not torch.accelerator.is_available()}
        args = TrainingArguments(folder, max_steps=STEPS + WARM_STEPS, per_device_train_batch_size=BATCH, **quiet)
        examples = training.qa_examples(model, passages, training.Mix())
        training.PicTrainer(model, args, train_dataset=examples, callbacks=[Clock()]).train()
    return STEPS * BATCH / (times[-1] - times[WARM_STEPS - 1])


def compare(data: str, revision: str, rounds: int = 2) -> dict[str, Any]:
    """This checkout and an earlier commit, in turn, on the same paragraphs."""
    from .earlier import ROOT, checkout  # here, as a file that is run has no package

    rates: dict[str, Any] = {"now": [], "before": [], "before_commit": revision, "paragraphs": STEPS * BATCH}
    with checkout(revision) as before:
        for name, path in [("before", before), ("now", str(ROOT))] * rounds:
            command, environment = [sys.executable, "-P", __file__, data], {**os.environ, "PYTHONPATH": path}
            printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            rates[name].append(json.loads(printed.splitlines()[-1]))
    return rates


if __name__ == "__main__":
    print(round(measure(sys.argv[1]), 3))
